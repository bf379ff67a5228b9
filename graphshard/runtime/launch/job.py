"""One command on many ranks, started through mpiexec and watched until all have ended."""

import os
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from graphshard.errors import RunError
from graphshard.runtime.launch.hosts import LOOPBACK, address_towards, is_this_host, place_ranks
from graphshard.runtime.launch.launcher import STORE_FILE, TRANSPORT, fresh_environment
from graphshard.runtime.launch.mpi import ONE_HOST_SETTINGS, find_mpi
from graphshard.runtime.wire.link import INVITATION, Link, Listener

OnOutput = Callable[[int, str, str], None]  # the rank, "stdout" or "stderr", and a line

_START_SECONDS = 300
_KILL_SECONDS = 5  # how long ranks that were sent SIGKILL get to be gone
_POLL_SECONDS = 0.1
_MAX_SOCKET_FOLDER = 64  # a socket file's path may have about 100 bytes


class Job:
    def __init__(
        self,
        size: int,
        transport: str,
        hostfile: str | None,
        on_output: OnOutput,
        grace: float = 0,
    ) -> None:
        """When a rank fails, the others get SIGTERM, and `grace` seconds later SIGKILL."""
        self.failure: str | None = None  # the first
        self.ended = threading.Event()
        self._size, self._transport = size, transport
        self._hosts = place_ranks(hostfile, size) if hostfile else None
        if self._hosts and all(map(is_this_host, self._hosts)):
            self._hosts = None
        self._on_output, self._grace = on_output, grace
        self._keepers: list[Link] = []
        self._links: list[Link] = []
        self._stopping = False
        self._owner = os.getpid()
        self._cleanup = ExitStack()
        self._watcher = threading.Thread(target=self._watch, name="graphshard job", daemon=True)

    def start(
        self, command: Sequence[str], settings: Mapping[str, str], *, linked: bool = False
    ) -> list[Link]:
        """Run `command`, with `settings` in its environment. If `linked`, each rank connects."""
        try:
            listener = self._start_keepers()
            greeted = self._accept(listener)
            self._keepers = [link for link, _ in greeted]
            shared = {**settings, **self._meeting_place(*greeted[0]), TRANSPORT: self._transport}
            if linked:
                shared[INVITATION] = listener.invitation
            folder = None if self._hosts else str(self._folder)
            hosts = [greeting["host"] for _, greeting in greeted]
            for rank, keeper in enumerate(self._keepers):
                environment = shared | _rank_settings(rank, hosts)
                keeper.send({"command": command, "environment": environment, "folder": folder})
            self._watcher.start()
            links = [link for link, _ in self._accept(listener)] if linked else []
            listener.close()
        except BaseException:
            self.close()
            raise
        return links

    def send_signal(self, number: int) -> None:
        for keeper in self._keepers:
            with suppress(OSError):
                keeper.send(number)

    def stop(self, number: int, grace: float) -> None:
        """Send a signal, and after `grace` seconds end the ranks that are left."""
        self._stopping = True
        self.send_signal(number)
        threading.Thread(target=self._enforce, args=(grace,), daemon=True).start()

    def close(self) -> None:
        """End all ranks now, and wait for that."""
        if os.getpid() != self._owner:
            return
        self._stopping = True
        if self._watcher.ident is None:
            self._tear_down()
        elif self._watcher is threading.current_thread():  # called by the garbage collector
            self.stop(signal.SIGKILL, 0)
        else:
            self._enforce(0)
            self._watcher.join()
            for link in self._links:
                link.socket.close()

    def _enforce(self, grace: float) -> None:
        if not self.ended.wait(grace):
            self.send_signal(signal.SIGKILL)
        if not self.ended.wait(_KILL_SECONDS):
            for keeper in self._keepers:
                keeper.hang_up()

    def _start_keepers(self) -> Listener:
        short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_SOCKET_FOLDER
        self._folder = Path(tempfile.mkdtemp(prefix="graphshard-", dir=None if short else "/tmp"))
        self._cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
        self._log = self._cleanup.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        mpi, environment = find_mpi(), fresh_environment()
        if self._hosts:
            address = address_towards(next(h for h in self._hosts if not is_this_host(h)))
            listener = Listener(address)
            names = {*environment, INVITATION, "PYTHONPATH"}
            command = mpi.command_on(self._hosts, address, sorted(names))
        else:
            listener = Listener(self._folder / "link")
            command = mpi.command(self._size)
            environment = ONE_HOST_SETTINGS | environment
        self._cleanup.callback(listener.close)
        environment |= {INVITATION: listener.invitation, "PYTHONPATH": module_path()}
        keeper = [sys.executable, "-P", "-m", "graphshard.runtime.launch.keeper"]
        self._mpiexec = subprocess.Popen(
            [*command, *keeper],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is the caller's to act on
        )
        self._cleanup.callback(self._end_mpiexec)
        return listener

    def _accept(self, listener: Listener) -> list[tuple[Link, dict[str, Any]]]:
        """A link from each rank, with its greeting."""
        found: dict[int, tuple[Link, dict[str, Any]]] = {}
        deadline = time.monotonic() + _START_SECONDS
        while len(found) < self._size:
            if greeted := listener.accept(_POLL_SECONDS):
                found[greeted[1]["rank"]] = greeted
                self._links.append(greeted[0])
            elif self.failure or self._mpiexec.poll() is not None or time.monotonic() > deadline:
                raise RunError(self.failure or f"the ranks did not start{self._mpiexec_said()}")
        return [found[rank] for rank in range(self._size)]

    def _meeting_place(self, first: Link, greeting: Mapping[str, Any]) -> dict[str, str]:
        """Where torch.distributed meets: a user's own process group, and graphshard's."""
        port = {"MASTER_PORT": str(greeting["free_port"])}
        if self._hosts:
            return port | {"MASTER_ADDR": first.socket.getpeername()[0]}
        return port | {"MASTER_ADDR": LOOPBACK, STORE_FILE: str(self._folder / "store")}

    def _watch(self) -> None:
        try:
            with selectors.DefaultSelector() as running:
                for rank, keeper in enumerate(self._keepers):
                    running.register(keeper, selectors.EVENT_READ, rank)
                while running.get_map():
                    for key, _ in running.select():
                        if not self._hear(key.data):
                            running.unregister(key.fileobj)
        finally:
            self._tear_down()

    def _hear(self, rank: int) -> bool:
        """Take a message from a keeper. Returns whether its rank still runs."""
        try:
            message = self._keepers[rank].receive()
        except OSError:
            self._fail(f"lost contact with rank {rank}{self._mpiexec_said()}")
            return False
        match message:
            case {"stream": stream, "line": line}:
                self._on_output(rank, stream, line)
                return True
            case {"status": status} if status > 0:
                self._fail(f"rank {rank} exited with status {status}")
            case {"status": status} if status < 0:
                self._fail(f"rank {rank} was killed by {signal_name(-status)}{_hint(-status)}")
        return False

    def _fail(self, failure: str) -> None:
        self.failure = self.failure or failure
        if not self._stopping:
            self.stop(signal.SIGTERM, self._grace)

    def _tear_down(self) -> None:
        for link in self._links:
            link.hang_up()
        self._cleanup.close()
        self.ended.set()

    def _end_mpiexec(self) -> None:
        for number in None, signal.SIGTERM, signal.SIGKILL:
            with suppress(subprocess.TimeoutExpired, ProcessLookupError):
                if number:
                    os.killpg(self._mpiexec.pid, number)
                self._mpiexec.wait(1)
                return

    def _mpiexec_said(self) -> str:
        with suppress(ValueError):  # the log is closed
            self._log.seek(0)
            if text := self._log.read(4000).strip():
                return f"; mpiexec said:\n{text}"
        return ""


def module_path() -> str:
    """The PYTHONPATH by which another process finds the modules that this one does."""
    return os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _hint(number: int) -> str:
    causes = ": /dev/shm or a disk may be full, or a weight file was changed while in use"
    return causes if number == signal.SIGBUS else ""


def _rank_settings(rank: int, hosts: Sequence[str]) -> dict[str, str]:
    numbers = {
        "RANK": rank,
        "WORLD_SIZE": len(hosts),
        "LOCAL_RANK": hosts[:rank].count(hosts[rank]),
        "LOCAL_WORLD_SIZE": hosts.count(hosts[rank]),
    }
    return {name: str(number) for name, number in numbers.items()}
