"""Sums and gathers through shared memory, for a group whose ranks are all on one host."""

from __future__ import annotations

import ctypes
import mmap
import os
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from graphshard.errors import RunError
from graphshard.runtime.comm.errors import PeerError
from graphshard.runtime.native import Callback, MailboxState, Outcome, library
from graphshard.runtime.values import Array

Share = Callable[[object], list[Any]]


class Mailbox:
    def __init__(self, index: int, paths: Sequence[str], check: Callable[[float], None]) -> None:
        """`paths` lead to each member's open file. `check` raises if a wait is to end."""
        self._paths, self._check = paths, check
        with Path(paths[index]).open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)
        self._waiting = Callback(self._wait_on, ctypes.c_double)
        boxes = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.state = MailboxState(boxes, index, len(paths), self._waiting.address)

    def sum(self, x: Array, total: Array) -> None:
        self.confirm(library().graphshard_sum(self.state, x.ctypes, total.ctypes, total.size))

    def all_gather(self, source: Array, target: Array, lengths: Sequence[int]) -> None:
        counts = (ctypes.c_size_t * len(lengths))(*lengths)
        self.confirm(library().graphshard_gather(self.state, source.ctypes, target.ctypes, counts))

    def empty(self) -> None:
        library().graphshard_empty(self.state)

    def confirm(self, outcome: int) -> None:
        """Raise whatever has kept a collective from its end."""
        if outcome != Outcome.DONE:
            self._waiting.reraise()
            raise RunError("the ranks came to a collective with tensors of different sizes")

    def _wait_on(self, seconds: float) -> None:
        self._check(seconds)
        if not all(map(os.path.lexists, self._paths)):
            raise PeerError("has lost another rank")
        self.state.may_wait = True


def open_mailbox(
    rank: int, members: Sequence[int], share: Share, check: Callable[[float], None]
) -> Mailbox | None:
    """All ranks call this together, each for its own group. `share` reaches them all.

    The memory is a file without a name, so nothing is left behind, and /dev/shm may be small.
    """
    host, descriptor, offer = os.uname().nodename, None, None
    if rank == members[0] and len(members) > 1:
        with suppress(OSError, AttributeError):
            descriptor = os.memfd_create(f"graphshard-{secrets.token_hex(8)}")
            box = ctypes.c_size_t.in_dll(library(), "graphshard_box_bytes").value
            os.ftruncate(descriptor, len(members) * box)
            offer = host, _path(descriptor), _target(_path(descriptor))
    if (offer := share(offer)[members[0]]) and descriptor is None:
        with suppress(OSError):  # in another container, that process is another, or none
            if offer[0] == host and _target(offer[1]) == offer[2]:
                descriptor = os.open(offer[1], os.O_RDWR)
    shared = share(None if descriptor is None else _path(descriptor))
    if all(paths := [shared[member] for member in members]):
        return Mailbox(members.index(rank), paths, check)
    if descriptor is not None:
        os.close(descriptor)
    return None


def _path(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _target(path: str) -> str:
    return str(Path(path).readlink())
