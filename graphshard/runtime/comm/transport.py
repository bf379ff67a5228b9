"""What the runtime needs of MPI and of torch.distributed."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from graphshard.errors import RunError
from graphshard.runtime.providers import Provider
from graphshard.runtime.values import Value

Tensor: TypeAlias = Any
DEFAULT_TIMEOUT = 1800.0


class StalledError(RunError):
    """A collective ran past the timeout."""


class PeerError(RunError):
    """A collective was cut off, because another rank failed."""


class Group(ABC):
    """Ranks in a given order, of which this one is number `index`.

    All buffers are contiguous vectors. Those that come with lengths are of bytes.
    """

    index: int
    size: int

    @abstractmethod
    def sum(self, total: Tensor) -> None:
        """Add up the members' float32, float64, int32 or int64 vectors, in place."""

    @abstractmethod
    def all_gather(self, source: Tensor, target: Tensor, lengths: Sequence[int]) -> None:
        """Fill `target` with the members' sources, which have `lengths`."""

    @abstractmethod
    def all_to_all(
        self, source: Tensor, sent: Sequence[int], target: Tensor, received: Sequence[int]
    ) -> None:
        """Send the members consecutive runs of `source`, and fill `target` with theirs."""

    @abstractmethod
    def post(self, source: Tensor) -> None:
        """Start sending bytes in host memory to the other members, and do not wait."""

    @abstractmethod
    def take(self, target: Tensor, sender: int) -> None:
        """Fill `target` with the next thing that member `sender` posts."""

    @abstractmethod
    def flush(self) -> None:
        """Wait until all that this rank has posted is on its way, and its buffers are free."""

    def share_bytes(self, own: bytes) -> list[bytes]:
        """Every member's bytes, which must be equally many."""
        found = np.empty((self.size, len(own)), np.uint8)
        self.all_gather(np.frombuffer(own, np.uint8), found.ravel(), [len(own)] * self.size)
        return [row.tobytes() for row in found]

    def share(self, document: object) -> list[Any]:
        """Every member's JSON document."""
        text = json.dumps(document).encode()
        longest = int.from_bytes(max(self.share_bytes(len(text).to_bytes(8))))
        return [json.loads(other) for other in self.share_bytes(text.ljust(longest))]


class DeviceMemory(Protocol):
    """Lets a transport work on values in an accelerator's memory, with no copy."""

    def holds(self, value: Value) -> bool: ...

    def borrow(self, value: Value) -> Tensor: ...

    def hand_over(self, tensors: Sequence[Tensor]) -> list[Value]: ...


class Transport(ABC):
    """Connects all ranks. A process has at most one of each kind."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.timeout = DEFAULT_TIMEOUT
        self.resets = 0
        self._groups: dict[object, Group] = {}

    @property
    @abstractmethod
    def control(self) -> Group:
        """All ranks. An alarm does not cut it off, so that they can meet after one."""

    @property
    @abstractmethod
    def everyone(self) -> Group:
        """All ranks."""

    def group(self, key: object, members: Sequence[int]) -> Group:
        """This rank's part in the partition called `key`. All ranks ask for a new key together."""
        if key not in self._groups:
            # No alarm can end the making of a group, so first see that every rank has come.
            self.everyone.share_bytes(b"!")
            self._groups[key] = self._make_group(members, len(self._groups))
        return self._groups[key]

    @abstractmethod
    def _make_group(self, members: Sequence[int], number: int) -> Group: ...

    @abstractmethod
    def sound_alarm(self) -> None:
        """Make the other ranks' collectives raise PeerError, until `reset`."""

    def reset(self) -> None:
        """Drop all groups with their unfinished collectives. All ranks do so together."""
        self.resets += 1
        self._groups.clear()

    def device_memory(self, provider: Provider) -> DeviceMemory | None:
        """None if this transport needs the provider's values in host memory."""
        return None

    @abstractmethod
    def abort(self) -> None:
        """End this process in such a way that its launcher ends the others."""

    def stalled(self) -> StalledError:
        return StalledError(f"has waited {self.timeout:g} s for the other ranks (see --timeout)")
