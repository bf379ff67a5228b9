"""Ranks that a launcher started. Each runs the user's script, and all make the same calls.

They meet before and after each call, so that an error on one is raised on all.
"""

from __future__ import annotations

import atexit
import fcntl
import hashlib
import os
import sys
import termios
import time
import traceback
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from stat import S_ISFIFO
from typing import Any, NoReturn

from graphshard.errors import GraphshardError, InputError, RunError
from graphshard.runtime.comm.errors import PeerError, StalledError
from graphshard.runtime.comm.transport import DEFAULT_TIMEOUT, Transport
from graphshard.runtime.launch.launcher import Launcher
from graphshard.runtime.options import Options
from graphshard.runtime.rank import Rank, connect
from graphshard.runtime.rpc.failure import Failure, first_cause
from graphshard.sharding import Mesh

OUT_OF_STEP = "every rank must make the same calls, with the same model and inputs"
_EXIT = "exit"
_DELIVERY_SECONDS = 5


class World:
    """A process's meetings with the other ranks. All its Sessions share them."""

    def __init__(self, transport: Transport, *, must_take_leave: bool) -> None:
        self.transport = transport
        self.lost: BaseException | None = None  # why the ranks can meet no more
        self._deserted = False
        self._known: Exception | None = None  # the latest error that all ranks have raised
        self._must_take_leave = must_take_leave
        atexit.register(self._leave)

    def together(self, title: str, fingerprint: str, work: Callable[[], Any]) -> Any:
        """Do `work` on all ranks, or raise the same error on all."""
        if failures := self._meet(f"start `{title}`", fingerprint):
            self._raise_on_all(first_cause(failures, self.transport.size))
        result = failure = None
        try:
            result = work()
        except Exception as error:
            if isinstance(error, StalledError):
                self._lose(RunError(f"rank {self.transport.rank}: {error}"))
            failure = Failure.of(error, self.transport.rank)
            with suppress(RuntimeError):  # if the ranks are cut off, the meeting will tell
                self.transport.sound_alarm()
        except BaseException as interrupt:
            self.lost = interrupt
            raise
        if failures := self._meet(f"end `{title}`", failure=failure):
            self.transport.reset()
            self._raise_on_all(first_cause(failures, self.transport.size))
        return result

    def refuse(self, error: Exception) -> None:
        """Come to the other ranks' next `together` with an error. Raises, unless all have it."""
        if error is self._known:
            return
        failures = self._meet("check the arguments", failure=Failure.of(error, self.transport.rank))
        if len(failures) < self.transport.size or len({f.message for f in failures}) > 1:
            self._raise_on_all(first_cause(failures, self.transport.size))
        self._known = error

    def _raise_on_all(self, error: Exception) -> NoReturn:
        self._known = error
        raise error from None

    def _meet(
        self, aim: str, fingerprint: str = "", failure: Failure | None = None
    ) -> list[Failure]:
        """Every rank's failure. Raises if there is none, but the ranks are not in step."""
        if self.lost:
            raise RunError(f"the ranks have lost each other: {self.lost}")
        control = self.transport.control
        digest = hashlib.blake2b(ascii((aim, fingerprint, failure)).encode(), digest_size=8)
        try:
            if len(set(control.share_bytes(digest.digest()))) == 1 and not failure:
                return []
            reports = control.share([aim, fingerprint, failure])
        except (StalledError, PeerError) as error:
            what = f"the AllGather by which ranks {aim}"
            self._lose(RunError(f"rank {self.transport.rank}: {what} {error}"))
        except BaseException as interrupt:
            self.lost = interrupt
            raise
        aims = [report[0] for report in reports]
        if _EXIT in aims:
            self._deserted = True
            self._lose(RunError(f"rank {aims.index(_EXIT)} has exited while the others go on"))
        failures = [Failure(*report[2]) for report in reports if report[2]]
        if not failures:
            self._raise_on_all(_out_of_step(reports))
        return failures

    def _lose(self, error: RunError) -> NoReturn:
        self.lost = error
        raise error from None

    def _leave(self) -> None:
        """Exit without hanging the others: MPI's finalization waits for every rank."""
        uncaught = getattr(sys, "last_value", None)
        self.transport.take_leave()
        if self._deserted:
            return
        if self.lost or (uncaught and self._must_take_leave):
            if self.lost and not uncaught and self.transport.rank:
                traceback.print_exception(self.lost, limit=0, chain=False)  # rank 0 cannot know
            _deliver_output()
            self.transport.abort()
        elif self._must_take_leave and not sys.modules["mpi4py.MPI"].Is_finalized():
            with suppress(GraphshardError):
                self._meet(_EXIT)


@cache
def world(launcher: Launcher, transport: str) -> World:
    return World(connect(launcher, transport), must_take_leave=transport == "mpi")


class JoinedRanks:
    def __init__(
        self,
        launcher: Launcher,
        factory: Callable[..., object],
        arguments: Sequence[Any],
        mesh: Mesh,
        options: Options,
        fingerprint: str,
    ) -> None:
        def make() -> object:
            if mesh.size != launcher.size:
                raise InputError(
                    f"{launcher.name} started {launcher.size} ranks, but the mesh {mesh} has "
                    f"{mesh.size}: start {mesh.size}, or use another mesh"
                )
            self._rank = Rank(mesh, self._world.transport, options, started=False)
            return factory(self._rank, *arguments)

        self.closed = False
        self._timeout = options.timeout
        self._world = world(launcher, options.transport)
        self._world.transport.timeout = max(options.timeout, DEFAULT_TIMEOUT)  # loading is slow
        described = f"{fingerprint} on the mesh {mesh}".strip()
        self._object = self._world.together("open", described, make)
        self._world.transport.timeout = options.timeout

    def call(self, method: Callable[..., Any], *arguments: object, fingerprint: str = "") -> Any:
        if self.closed:
            raise RunError("the ranks are closed")
        self._world.transport.timeout = self._timeout
        name = method.__name__
        bound = getattr(self._object, name)
        try:
            result = self._world.together(name, fingerprint, lambda: bound(*arguments))
        except GraphshardError:
            if not self._world.lost:
                self._rank.roll_back()
            raise
        self._rank.commit()
        return result

    def tell(self, method: Callable[..., None], *arguments: object) -> None:
        if not self.closed:
            getattr(self._object, method.__name__)(*arguments)

    def close(self) -> None:
        self.closed = True
        self._object = None


def _deliver_output() -> None:
    """mpiexec drops what is still in a rank's pipes when the job is aborted: the reason, too."""
    deadline, unread = time.monotonic() + _DELIVERY_SECONDS, array("i", [0])
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError):
            stream.flush()
            while S_ISFIFO(os.fstat(stream.fileno()).st_mode) and time.monotonic() < deadline:
                fcntl.ioctl(stream, termios.FIONREAD, unread)
                if not unread[0]:
                    break
                time.sleep(0.01)


def _out_of_step(reports: Sequence[Sequence[Any]]) -> InputError:
    def describe(rank: int) -> str:
        aim, fingerprint, _ = reports[rank]
        return f"rank {rank} came to {aim}" + (f" with {fingerprint}" if fingerprint else "")

    other = next(rank for rank, report in enumerate(reports) if report != reports[0])
    return InputError(f"{OUT_OF_STEP}, but {describe(0)}, and {describe(other)}")
