"""Some ranks, and the four collectives that a transport gives them."""

import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from graphshard.runtime.comm.mailbox import Mailbox

Tensor: TypeAlias = Any
# A collective under way, which keeps its buffers alive.
Pending: TypeAlias = Any
# A collective's kind, and what another member must know to take part in it.
Record: TypeAlias = Sequence[Any]


class Group(ABC):
    """Ranks in a given order, of which this one is number `index`.

    All buffers are contiguous vectors. Those that come with lengths are of bytes.

    Neither MPI nor gloo can cancel a collective. So a group records those that it begins, and after
    a refused run the members that are behind take part with zeros. Nothing is left or made anew.
    """

    def __init__(self, members: Sequence[int], rank: int) -> None:
        self.members, self.index, self.size = members, members.index(rank), len(members)
        self.mailbox: Mailbox | None = None
        self.begun = 0
        #: The last of those begun: at least all that another member may not have.
        self.records: list[Record] = []
        self._unfinished = deque[Pending]()

    def sum(self, x: Tensor, total: Tensor) -> None:
        """Add up the members' float32, float64, int32 or int64 vectors. `total` may be `x`."""
        if self.mailbox and isinstance(x, np.ndarray) and x.dtype == np.float32:
            self.mailbox.sum(x, total)
        else:
            total[:] = x
            self._run(self._start_sum(total), total, "sum", str(total.dtype), len(total))

    def all_gather(self, source: Tensor, target: Tensor, lengths: Sequence[int]) -> None:
        """Fill `target` with the members' sources, which have `lengths`."""
        if self.mailbox and isinstance(source, np.ndarray):
            self.mailbox.all_gather(source, target, lengths)
        else:
            self._run(self._start_all_gather(source, target, lengths), target, "gather", lengths)

    def all_to_all(
        self, source: Tensor, sent: Sequence[int], target: Tensor, received: Sequence[int]
    ) -> None:
        """Send the members consecutive runs of `source`, and fill `target` with theirs."""
        request = self._start_all_to_all(source, sent, target, received)
        self._run(request, target, "exchange", sent, received)

    def post(self, source: Tensor) -> None:
        """Start sending bytes in host memory to the other members, and do not wait."""
        self._record("broadcast", len(source), self.index)
        self._post(self._start_broadcast(source, self.index))

    def take(self, target: Tensor, sender: int) -> None:
        """Fill `target` with the next thing that member `sender` posts."""
        self._run(self._start_broadcast(target, sender), target, "broadcast", len(target), sender)

    def flush(self) -> None:
        """Wait until all that this rank has begun is done, and its buffers are free."""
        while self._unfinished:
            self._wait(self._unfinished[0])
            self._unfinished.popleft()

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

    def catch_up(self, ahead: Sequence[Sequence[Record]]) -> None:
        """Begin what others have. `ahead` has each member's records from one common place on."""
        for at in range(len(ahead[self.index]), max(map(len, ahead))):
            self._unfinished.append(self._join([r[at] if at < len(r) else None for r in ahead]))
            self.begun += 1

    def _join(self, records: Sequence[Record | None]) -> Pending:
        def zeros(length: int, dtype: str = "uint8") -> Tensor:
            return np.zeros(length, dtype)

        match next(filter(None, records)):
            case "sum", dtype, length:
                return self._start_sum(zeros(length, dtype))
            case "gather", lengths:
                own = zeros(lengths[self.index])
                return self._start_all_gather(own, zeros(sum(lengths)), lengths)
            case "broadcast", length, sender:
                return self._start_broadcast(zeros(length), sender)
        received, sent = ([r[side][self.index] if r else 0 for r in records] for side in (1, 2))
        return self._start_all_to_all(zeros(sum(sent)), sent, zeros(sum(received)), received)

    def _record(self, *record: Any) -> None:
        self.begun += 1
        self.records.append(record)

    def _run(self, request: Pending, target: Tensor, *record: Any) -> None:
        if not isinstance(target, np.ndarray):  # an accelerator's library can abort
            self._wait(request)
            return
        self._record(*record)
        self._unfinished.append(request)
        self._wait(request)
        self._unfinished.pop()

    @abstractmethod
    def _start_sum(self, total: Tensor) -> Pending: ...

    @abstractmethod
    def _start_all_gather(
        self, source: Tensor, target: Tensor, lengths: Sequence[int]
    ) -> Pending: ...

    @abstractmethod
    def _start_all_to_all(
        self, source: Tensor, sent: Sequence[int], target: Tensor, received: Sequence[int]
    ) -> Pending: ...

    @abstractmethod
    def _start_broadcast(self, buffer: Tensor, sender: int) -> Pending: ...

    @abstractmethod
    def _post(self, request: Pending) -> None:
        """Keep the request going until `flush`."""

    @abstractmethod
    def _wait(self, request: Pending) -> None: ...
