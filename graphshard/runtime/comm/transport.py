"""What the runtime needs of MPI and of torch.distributed. A transport subclasses this and Group."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from graphshard.runtime.comm.errors import PeerError, StalledError
from graphshard.runtime.comm.group import Group, Tensor
from graphshard.runtime.comm.mailbox import open_mailbox
from graphshard.runtime.providers import Provider
from graphshard.runtime.values import Value

DEFAULT_TIMEOUT = 1800.0


class DeviceMemory(Protocol):
    """Lets a transport work on values in an accelerator's memory, with no copy."""

    def holds(self, code: int) -> bool: ...

    def borrow(self, value: Value) -> Tensor: ...

    def hand_over(self, tensors: Sequence[Tensor]) -> list[Value]: ...


class Transport(ABC):
    """Connects all ranks. A process has at most one of each kind."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.timeout = DEFAULT_TIMEOUT
        self.resets = 0
        self._alarming = False
        self._groups: dict[object, Group] = {}
        #: All ranks. An alarm does not cut it off, so that they can meet after one.
        self.control = self._make_group(range(size), "control")
        #: All ranks.
        self.everyone = self._add_group(None, range(size))

    def group(self, key: object, members: Sequence[int]) -> Group:
        """This rank's part in the partition called `key`. All ranks ask for a new key together."""
        if key not in self._groups:
            # No alarm can end the making of a group, so first see that every rank has come.
            self.everyone.share_bytes(b"!")
            self._add_group(key, members)
        return self._groups[key]

    def check(self, waited: float, group: Group | None = None) -> None:
        """Raise if a rank that has `waited` so many seconds in a collective is to give up."""
        if waited > self.timeout:
            raise StalledError(f"has waited {self.timeout:g} s for the other ranks (see --timeout)")
        if group is not self.control and self._hears_alarm():
            raise PeerError("another rank has failed")

    def sound_alarm(self) -> None:
        """Make the other ranks' collectives raise PeerError, until `reset`."""
        self._alarming = True
        self._sound_alarm()

    def reset(self) -> None:
        """Silence the alarm, and finish the collectives that it cut off. All ranks do so."""
        groups = list(self._groups.values())
        reports = self.control.share([self._alarming, *(group.begun for group in groups)])
        alarming, *counts = zip(*reports, strict=True)
        self._silence_alarm([rank for rank in range(self.size) if alarming[rank]])
        self._alarming = False
        self.resets += 1
        own = []
        for group, begun in zip(groups, counts, strict=True):
            lead = group.begun - min(begun[member] for member in group.members)
            own.append(group.records[len(group.records) - lead :])
            if group.mailbox:
                group.mailbox.empty()
        leads = zip(*self.control.share(own), strict=True)
        for group, ahead in zip(groups, leads, strict=True):
            group.catch_up([ahead[member] for member in group.members])
        for group in groups:
            group.flush()
        self.control.share_bytes(b"!")  # or the next alarm could cut off a slow rank's flush
        self.settle()

    def settle(self) -> None:
        """Take note that all ranks have finished their last call."""
        for group in self.control, *self._groups.values():
            group.records.clear()

    def take_leave(self) -> None:
        """This process is exiting. The others may work on for any time, so long as they live."""
        self.timeout = math.inf

    def device_memory(self, provider: Provider) -> DeviceMemory | None:
        """None if this transport needs the provider's values in host memory."""
        return None

    @abstractmethod
    def abort(self) -> None:
        """End this process in such a way that its launcher ends the others."""

    def _add_group(self, key: object, members: Sequence[int]) -> Group:
        group = self._groups[key] = self._make_group(members, str(len(self._groups)))
        group.mailbox = open_mailbox(self.rank, members, self.control.share, self.check)
        return group

    @abstractmethod
    def _make_group(self, members: Sequence[int], partition: str) -> Group: ...

    @abstractmethod
    def _sound_alarm(self) -> None: ...

    @abstractmethod
    def _hears_alarm(self) -> bool: ...

    @abstractmethod
    def _silence_alarm(self, senders: Sequence[int]) -> None: ...
