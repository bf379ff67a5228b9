"""The small process that mpiexec starts for each rank, and that starts the rank itself.

It relays the rank's output, signals and exit status, and ends the rank with all its children once
the link to the caller is gone. It imports only the standard library.
"""

import ctypes
import io
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO

from graphshard.runtime.wire.link import Link

_MAX_LINE = 1 << 16
_DRAIN_SECONDS = 2  # a daemon that the rank left behind may hold its output open
_PR_SET_PDEATHSIG = 1


def main() -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    link = Link.connect({"rank": rank, "host": os.uname().nodename, "free_port": port})
    order = link.receive()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP:
        signal.signal(number, lambda *_: sys.exit(1))
    child = subprocess.Popen(
        order["command"],
        env=os.environ | order["environment"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        close_fds=False,  # MPI reaches mpiexec through an inherited descriptor
        process_group=0,
        preexec_fn=_die_with_parent,
    )
    try:
        threading.Thread(target=_watch, args=(child, link), daemon=True).start()
        with suppress(OSError):
            while True:
                _signal(child, link.receive())
    finally:
        _signal(child, signal.SIGKILL)
        child.wait()
        if order["folder"]:  # the caller may have been killed before it could do this
            shutil.rmtree(order["folder"], ignore_errors=True)
        _sign_off()


def _watch(child: subprocess.Popen[bytes], link: Link) -> None:
    relays = [
        threading.Thread(target=_relay, args=(name, getattr(child, name), link), daemon=True)
        for name in ("stdout", "stderr")
    ]
    for relay in relays:
        relay.start()
    status = child.wait()
    with suppress(OSError):
        os.killpg(child.pid, signal.SIGKILL)
    for relay in relays:
        relay.join(_DRAIN_SECONDS)
    with suppress(OSError):
        link.send({"status": status})


def _relay(stream: str, pipe: IO[bytes], link: Link) -> None:
    with suppress(OSError), io.TextIOWrapper(pipe, errors="replace") as text:
        while line := text.readline(_MAX_LINE):
            link.send({"stream": stream, "line": line.removesuffix("\n")})


def _signal(child: subprocess.Popen[bytes], number: int) -> None:
    if child.returncode is None:
        with suppress(OSError):
            os.killpg(child.pid, number)


def _sign_off() -> None:
    """MPICH's mpiexec takes two seconds over a rank that ended without finalizing MPI."""
    with suppress(KeyError, OSError), socket.socket(fileno=int(os.environ["PMI_FD"])) as pmi:
        pmi.settimeout(1)
        pmi.sendall(b"cmd=finalize\n")
        pmi.recv(1024)


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__main__":
    main()
