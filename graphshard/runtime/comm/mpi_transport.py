"""The `mpi` transport. Importing it initializes MPI."""

from __future__ import annotations

import itertools
import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from mpi4py import MPI

from graphshard.runtime.comm.errors import PeerError
from graphshard.runtime.comm.group import Group, Pending, Tensor
from graphshard.runtime.comm.heartbeat import Heartbeat
from graphshard.runtime.comm.transport import Transport

_POLLS_BETWEEN_CHECKS = 64
_EAGERNESS = 0.0002  # seconds of spinning after which a rank lets other processes have its core
_PATIENCE = 0.05  # and after which a rank that is between two calls sleeps
_NAP = 0.001
_PUSH_INTERVAL = 0.0002
_LONGEST_MESSAGE = 1 << 30  # bytes; before MPI 4, and so in Open MPI 5, a count has 31 bits


class MpiTransport(Transport):
    def __init__(self, *, outlives_ranks: bool) -> None:
        """`outlives_ranks` says that the launcher does not end the job when a rank is killed."""
        # Communicators of its own keep graphshard's messages apart from a user's.
        self._alarms = MPI.COMM_WORLD.Dup()
        super().__init__(self._alarms.rank, self._alarms.size)
        _unlink_shared_memory()
        can_watch = self.size > 1 and MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self._heartbeat = Heartbeat() if outlives_ranks and can_watch else None
        self._hears_of_deaths = can_watch or not outlives_ranks

    def take_leave(self) -> None:
        if self._heartbeat:
            self._heartbeat.patience = self.timeout
        if self._hears_of_deaths:
            super().take_leave()

    def abort(self) -> None:
        MPI.COMM_WORLD.Abort(1)

    def _make_group(self, members: Sequence[int], partition: str) -> Group:
        return MpiGroup(self, members, self._alarms.Split(members[0], members.index(self.rank)))

    def _sound_alarm(self) -> None:
        for rank in range(self.size):
            if rank != self.rank:
                self._alarms.Isend(b"", rank).Free()

    def _hears_alarm(self) -> bool:
        return self._alarms.Iprobe()

    def _silence_alarm(self, senders: Sequence[int]) -> None:
        for rank in senders:
            if rank != self.rank:
                self._alarms.Recv(bytearray(), rank)


def _unlink_shared_memory() -> None:
    """MPI removes its files only when it is finalized, which a rank that is killed never does.

    All ranks have mapped them by now.
    """
    with suppress(OSError):
        maps = Path("/proc/self/maps").read_bytes()
        for name in re.findall(rb"/dev/shm/(?:mpich_shm_|sm_segment\.)\S+$", maps, re.MULTILINE):
            Path(name.decode()).unlink(missing_ok=True)


class _Outbox:
    """MPI moves a large message only while its sender calls MPI. So a thread keeps calling."""

    def __init__(self) -> None:
        self._requests = deque[Pending]()
        self._lock = threading.Lock()
        self._pushing = False

    def add(self, request: Pending) -> None:
        with self._lock:
            self._requests.append(request)
            if self._pending() and not self._pushing and MPI.Query_thread() == MPI.THREAD_MULTIPLE:
                self._pushing = True
                threading.Thread(target=self._push, daemon=True).start()

    def pop(self) -> Pending | None:
        with self._lock:
            return self._requests.popleft() if self._requests else None

    def _pending(self) -> bool:
        with suppress(MPI.Exception):  # `flush` will meet it again
            while self._requests and MPI.Request.Testall(self._requests[0][0]):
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
    """A request is a list of MPI's own, followed by their buffers."""

    def __init__(self, transport: MpiTransport, members: Sequence[int], comm: MPI.Comm) -> None:
        super().__init__(members, transport.rank)
        self._transport, self._comm = transport, comm
        self._posted = _Outbox()

    def flush(self) -> None:
        self._unfinished.extend(iter(self._posted.pop, None))
        super().flush()

    def _start_sum(self, total: Tensor) -> Pending:
        return [self._comm.Iallreduce(MPI.IN_PLACE, total)], total

    def _start_all_gather(self, source: Tensor, target: Tensor, lengths: Sequence[int]) -> Pending:
        if len(target) <= _LONGEST_MESSAGE:
            return [self._comm.Iallgatherv(source, [target, lengths])], source, target
        start = sum(lengths[: self.index])
        target[start : start + len(source)] = source
        return [self._comm.Ibcast(*message) for message in _messages(target, lengths)], target

    def _start_all_to_all(
        self, source: Tensor, sent: Sequence[int], target: Tensor, received: Sequence[int]
    ) -> Pending:
        # No member knows whether the others' lengths fit Ialltoallv.
        requests = [self._comm.Irecv(*message) for message in _messages(target, received)]
        requests += [self._comm.Isend(*message) for message in _messages(source, sent)]
        return requests, source, target

    def _start_broadcast(self, buffer: Tensor, sender: int) -> Pending:
        parts = _messages(buffer, [len(buffer)])
        return [self._comm.Ibcast(part, sender) for part, _ in parts], buffer

    def _post(self, request: Pending) -> None:
        self._posted.add(request)

    def _wait(self, request: Pending) -> None:
        start, waited = time.monotonic(), 0.0
        try:
            while True:
                for _ in range(_POLLS_BETWEEN_CHECKS):
                    if MPI.Request.Testall(request[0]):
                        return
                    if waited > _EAGERNESS:
                        os.sched_yield()
                waited = time.monotonic() - start
                self._transport.check(waited, self)
                if waited > _PATIENCE and self is self._transport.control:
                    time.sleep(_NAP)
        except MPI.Exception as error:
            raise PeerError(f"MPI has lost another rank: {error}") from None


def _messages(buffer: Tensor, lengths: Sequence[int]) -> Iterator[tuple[Tensor, int]]:
    """The parts of each member's run of bytes in `buffer`, each with that member."""
    bounds = itertools.pairwise([0, *itertools.accumulate(lengths)])
    for member, (start, stop) in enumerate(bounds):
        for at in range(start, stop, _LONGEST_MESSAGE):
            yield buffer[at : min(at + _LONGEST_MESSAGE, stop)], member
