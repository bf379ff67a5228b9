"""The `mpi` transport. Importing it initializes MPI."""

from __future__ import annotations

import os
import re
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mpi4py import MPI

from graphshard.runtime.comm.transport import Group, PeerError, Tensor, Transport

_POLLS_BETWEEN_CHECKS = 64
_EAGERNESS = 0.0002  # seconds of spinning after which a rank lets other processes have its core
_PATIENCE = 0.05  # and after which a rank that is between two calls sleeps
_NAP = 0.001
_PUSH_INTERVAL = 0.0002


class MpiTransport(Transport):
    def __init__(self) -> None:
        # Communicators of its own keep graphshard's messages apart from a user's.
        self._control = MPI.COMM_WORLD.Dup()
        super().__init__(self._control.rank, self._control.size)
        self._everyone = MpiGroup(self, self._control.Dup())
        # MPI cannot cancel a collective, so its buffers must stay.
        self._unfinished: list[object] = []
        _unlink_shared_memory()

    @property
    def control(self) -> Group:
        return MpiGroup(self, self._control, control=True)

    @property
    def everyone(self) -> Group:
        return self._everyone

    def _make_group(self, members: Sequence[int], number: int) -> Group:
        return MpiGroup(self, self._everyone.comm.Split(members[0], members.index(self.rank)))

    def sound_alarm(self) -> None:
        for rank in range(self.size):
            if rank != self.rank:
                self._everyone.comm.Isend(b"", rank).Free()

    def reset(self) -> None:
        while self._everyone.comm.Iprobe():
            self._everyone.comm.Recv(bytearray())
        for group in self._groups.values():
            assert isinstance(group, MpiGroup)
            group.abandon()
        # Freed communicators lend their ids to new ones, which would then get stray messages.
        super().reset()
        self._everyone = MpiGroup(self, self._control.Dup())

    def abort(self) -> None:
        MPI.COMM_WORLD.Abort(1)

    def wait(self, request: MPI.Request, *, control: bool) -> None:
        start, waited = time.monotonic(), 0.0
        try:
            while True:
                for _ in range(_POLLS_BETWEEN_CHECKS):
                    if request.Test():
                        return
                    if waited > _EAGERNESS:
                        os.sched_yield()
                waited = time.monotonic() - start
                if waited > self.timeout:
                    raise self.stalled()
                if control and waited > _PATIENCE:
                    time.sleep(_NAP)
                if not control and self._everyone.comm.Iprobe():
                    raise PeerError("another rank has failed")
        except MPI.Exception as error:
            raise PeerError(f"MPI has lost another rank: {error}") from None


def _unlink_shared_memory() -> None:
    """MPICH removes its file only when it is finalized, which a rank that is killed never does.

    All ranks have mapped the file by now.
    """
    with suppress(OSError):
        maps = Path("/proc/self/maps").read_bytes()
        for name in re.findall(rb"/dev/shm/mpich_shm_\w+$", maps, re.MULTILINE):
            Path(name.decode()).unlink(missing_ok=True)


class _Outbox:
    """MPI moves a large message only while its sender calls MPI. So a thread keeps calling."""

    def __init__(self) -> None:
        self._requests = deque[tuple[MPI.Request, Tensor]]()
        self._lock = threading.Lock()
        self._pushing = False

    def add(self, request: MPI.Request, buffer: Tensor) -> None:
        with self._lock:
            self._requests.append((request, buffer))
            if self._pending() and not self._pushing and MPI.Query_thread() == MPI.THREAD_MULTIPLE:
                self._pushing = True
                threading.Thread(target=self._push, daemon=True).start()

    def pop(self) -> tuple[MPI.Request, Tensor] | None:
        with self._lock:
            return self._requests.popleft() if self._requests else None

    def _pending(self) -> bool:
        with suppress(MPI.Exception):  # `flush` will meet it again
            while self._requests and self._requests[0][0].Test():
                self._requests.popleft()
        return bool(self._requests)

    def _push(self) -> None:
        while True:
            time.sleep(_PUSH_INTERVAL)
            with self._lock:
                if not self._pending():
                    self._pushing = False
                    return


class MpiGroup(Group):
    def __init__(self, transport: MpiTransport, comm: MPI.Comm, *, control: bool = False) -> None:
        self.index, self.size = comm.rank, comm.size
        self.comm = comm
        self._transport = transport
        self._control = control
        self._posted = _Outbox()

    def sum(self, total: Tensor) -> None:
        self._finish(self.comm.Iallreduce(MPI.IN_PLACE, total), total)

    def all_gather(self, source: Tensor, target: Tensor, lengths: Sequence[int]) -> None:
        self._finish(self.comm.Iallgatherv(source, [target, lengths]), source, target)

    def all_to_all(
        self, source: Tensor, sent: Sequence[int], target: Tensor, received: Sequence[int]
    ) -> None:
        self._finish(self.comm.Ialltoallv([source, sent], [target, received]), source, target)

    def post(self, source: Tensor) -> None:
        self._posted.add(self.comm.Ibcast(source, self.index), source)

    def take(self, target: Tensor, sender: int) -> None:
        self._finish(self.comm.Ibcast(target, sender), target)

    def flush(self) -> None:
        while posted := self._posted.pop():
            self._finish(*posted)

    def abandon(self) -> None:
        """Stop pushing what was posted."""
        self._transport._unfinished.extend(iter(self._posted.pop, None))

    def _finish(self, request: MPI.Request, *buffers: Tensor) -> None:
        try:
            self._transport.wait(request, control=self._control)
        except BaseException:
            self._transport._unfinished.append((request, buffers))
            raise
