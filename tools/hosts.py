"""Two hosts, as namespaces of this machine that reach only each other."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

ADDRESSES = ["10.77.0.1", "10.77.0.2"]
NEEDS = "root, util-linux and iproute2"
_NAMESPACES = ["--net", "--mount", "--uts", "--ipc"]


def can_make_hosts() -> bool:
    if os.geteuid() or not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        return False
    return not subprocess.run(["unshare", *_NAMESPACES, "true"], capture_output=True).returncode


class Hosts:
    """Each has a name and a TMPDIR of its own under `root`, and may be held to one of `cores`."""

    def __init__(self, root: Path, cleanup: ExitStack, cores: Sequence[int] = ()) -> None:
        self.root, self.hostfile, self._cores = root, root / "hosts", cores
        self.hostfile.write_text("\n".join(ADDRESSES))
        self.pids: list[str] = []
        for number in 0, 1:
            command = ["unshare", *_NAMESPACES, "sh", "-c", "echo; exec cat"]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            cleanup.enter_context(holder)
            if not (holder.stdout and holder.stdout.readline()):
                raise OSError(f"cannot make a host: it takes {NEEDS}")
            self.pids.append(str(holder.pid))
            self.do(number, "mount", "-t", "sysfs", "sysfs", "/sys")  # MPI finds the wire there
            (scratch := root / f"scratch{number}").mkdir()
            self.do(number, "mount", "--bind", scratch, root / "scratch0")
            self.do(number, "hostname", f"host{number}")
        self.do(0, *f"ip link add wire type veth peer wire netns {self.pids[1]}".split())
        for number, address in enumerate(ADDRESSES):
            self.do(number, "ip", "address", "add", f"{address}/24", "dev", "wire")
            for device in "lo", "wire":
                self.do(number, "ip", "link", "set", device, "up")
        for number in 0, 1:  # a link takes up to a second to run, and until then MPI ignores it
            wait = "until ip link show wire | grep -q 'state UP'; do sleep 0.05; done"
            self.do(number, "timeout", "60", "sh", "-c", wait)
        # It is called as `ssh [-x] HOST COMMAND`. Like a real remote command, it outlives its ssh.
        ssh, there = root / "ssh", " ".join(self.on(1))
        ssh.write_text(
            f'#!/bin/sh\n[ "$1" = -x ] && shift\nshift\nexec setsid -fw {there} sh -c "$*"\n'
        )
        ssh.chmod(0o700)
        self.environment = os.environ | {
            "HYDRA_LAUNCHER": "ssh",
            "HYDRA_LAUNCHER_EXEC": str(ssh),
            "PRTE_MCA_plm_ssh_agent": str(ssh),
            "PYTHONPATH": str(Path(__file__).parents[1]),
            "TMPDIR": str(root / "scratch0"),
            "UCX_TLS": "self,tcp",  # the hosts share memory, but are to use the wire
        }

    def on(self, number: int) -> list[str]:
        held = ["taskset", "--cpu-list", str(self._cores[number])] if self._cores else []
        return ["nsenter", "--target", self.pids[number], *_NAMESPACES, *held]

    def do(self, number: int, *command: str | Path) -> None:
        subprocess.run([*self.on(number), *command], check=True)

    def start(self, *command: str | Path, **pipes: Any) -> subprocess.Popen[str]:
        """A command on the first host."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | pipes
        return subprocess.Popen([*self.on(0), *command], env=self.environment, text=True, **pipes)
