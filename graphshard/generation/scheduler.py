"""Which sequences run in the next step, and where their caches lie. It needs no model.

Every rank has a scheduler, and gives it the same requests and tokens, so all make the same steps.
"""

import itertools
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

UNLIMITED = 1 << 62
CHUNK = 256  # tokens of prompts between two steps of the sequences that are being written


@dataclass(frozen=True)
class Traits:
    """What a model allows, if each sequence is to come out as it would alone and in one piece."""

    has_cache: bool = True
    batches: bool = True  # sequences can share a step
    pads: bool = True  # also those of different lengths
    is_coarse: bool = False  # it rounds so much that where a prompt is cut can change the text
    rewinds_until: int = UNLIMITED  # the longest cache that can be cut back to a prefix
    switches: tuple[int, ...] = ()  # rising lengths, at each of which the cache goes stale
    steady_until: int = UNLIMITED  # beyond this, the length of a run changes all its tokens

    def regime(self, length: int) -> int:
        """The last switch that a text of `length` has reached."""
        passed = bisect_right(self.switches, length)
        return self.switches[passed - 1] if passed else 0


@dataclass(eq=False)
class BatchSlot:
    """The place of one sequence's cache, which outlives its request as a prefix for others."""

    lane: int  # the data-parallel replica that holds it
    request: int | None = None
    tokens: list[int] = field(default_factory=list)
    source: Sequence[int] = (0,)  # what an encoder reads
    prompt_length: int = 0
    cached: int = 0  # how many tokens are in the cache
    reused: int = 0  # how many were there when the request came
    last_step: int = 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.cached


class Copy(NamedTuple):
    source: BatchSlot
    target: BatchSlot
    length: int


class Step(NamedTuple):
    """Make the `copies` in order, and then feed each slot's next `width` tokens."""

    copies: list[Copy]
    slots: list[BatchSlot]
    width: int


class Waiting(NamedTuple):
    request: int
    tokens: list[int]  # whoever chooses the next token appends it to this list
    source: Sequence[int]
    reuses: bool  # whether it may start from a cached prefix


class Scheduler:
    def __init__(self, traits: Traits, max_batch: int, lanes: int = 1, chunk: int = CHUNK) -> None:
        self._traits, self._max_batch, self._chunk = traits, max_batch, chunk
        self._slots = [
            BatchSlot(lane) for _ in range(-(-max_batch // lanes)) for lane in range(lanes)
        ]
        self._waiting = deque[Waiting]()
        self._running: list[BatchSlot] = []
        self._steps = 0
        self._read = 0  # tokens of prompts since the last step of single tokens

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    def add(
        self, request: int, tokens: list[int], source: Sequence[int] = (), *, reuses: bool = True
    ) -> None:
        self._waiting.append(Waiting(request, tokens, source, reuses and not source))

    def remove(self, request: int, *, spoiled: bool = False) -> None:
        """Its cache stays as a prefix for others, unless it is `spoiled`."""
        for at, slot in enumerate(self._running):
            if slot.request == request:
                # The last of the lane fills the gap, so that only one cache has to move.
                last = max(n for n, other in enumerate(self._running) if other.lane == slot.lane)
                self._running[at] = self._running[last]
                del self._running[last]
                slot.request, slot.cached = None, 0 if spoiled else slot.cached
                return
        self._waiting = deque(each for each in self._waiting if each.request != request)

    def schedule(self) -> Step:
        """The next step. `advance` follows it."""
        copies: list[Copy] = []
        while self._waiting and len(self._running) < self._max_batch:
            self._admit(self._waiting.popleft(), copies)
        traits = self._traits
        for slot in self._running if traits.switches else ():
            if traits.regime(slot.cached) != traits.regime(len(slot.tokens)):
                slot.cached = 0
        ready = [slot for slot in self._running if len(slot.tokens) - slot.cached == 1]
        if len(ready) < len(self._running) and (self._read < self._chunk or not ready):
            return Step(copies, *self._prompts())
        self._read = 0
        if len(ready) > 1:
            first = min(ready, key=_last_step)
            ready = [slot for slot in ready if self._can_join(slot, first, 1)]
        return Step(copies, ready, 1)

    def advance(self, step: Step) -> None:
        self._steps += 1
        for slot in step.slots:
            slot.last_step = self._steps
            if self._traits.has_cache:
                slot.cached += step.width

    def _prompts(self) -> tuple[list[BatchSlot], int]:
        """Attention takes several tokens behind a past for one row only, so a lane gives one.

        Short prompts of one length, which have no past, go together.
        """
        reading = sorted((slot for slot in self._running if slot.pending > 1), key=_last_step)
        first = reading[0]
        width = max(min(first.pending, self._chunk), self._least(first))
        fitting = [
            slot
            for slot in reading
            if self._least(slot) <= width <= slot.pending and self._can_join(slot, first, width)
        ]
        alike, room = [slot for slot in fitting if len(slot.tokens) == width], 1
        if first in alike and len(alike) > 1:
            fitting, room = alike, max(1, self._chunk // width)
        slots, taken = [], Counter[int]()
        for slot in fitting:
            if taken[slot.lane] < room:
                taken[slot.lane] += 1
                slots.append(slot)
        self._read += width * max(taken.values())
        return slots, width

    def _least(self, slot: BatchSlot) -> int:
        """The fewest tokens in a run that computes them as the whole prompt's would."""
        traits, length = self._traits, len(slot.tokens)
        if length > traits.steady_until or not traits.has_cache:
            return slot.pending
        return traits.regime(length) - slot.cached

    def _can_join(self, slot: BatchSlot, first: BatchSlot, width: int) -> bool:
        traits = self._traits
        if slot is first or not traits.batches:
            return slot is first
        own, other = slot.cached + width, first.cached + width
        return own == other or (
            traits.pads
            and max(own, other) <= traits.steady_until
            and traits.regime(own) == traits.regime(other)
        )

    def _admit(self, new: Waiting, copies: list[Copy]) -> None:
        idle = [slot for slot in self._slots if slot.request is None]
        shared = {
            slot: self._reusable(slot, new.tokens) if new.reuses else 0
            for slot in self._slots
            if any(other.lane == slot.lane for other in idle)
        }

        def worth(slot: BatchSlot) -> tuple[int, int, bool]:
            crowd = sum(other.lane == slot.lane for other in self._running)
            return shared[slot] - self._chunk * crowd, -slot.cached, slot.request is None

        source = target = max(shared, key=worth)
        # A long text is not given up for the few tokens with which another begins too.
        if source.request is not None or 2 * shared[source] <= source.cached:
            target = min((slot for slot in idle if slot.lane == source.lane), key=_last_step)
        if target is not source and shared[source]:
            copies.append(Copy(source, target, shared[source]))
        target.request, target.tokens, target.source = new.request, new.tokens, new.source
        target.cached = target.reused = shared[source]
        target.prompt_length, target.last_step = len(new.tokens), 0
        self._running.append(target)

    def _reusable(self, slot: BatchSlot, tokens: Sequence[int]) -> int:
        """How many of `tokens` the slot has. The last is always fed, for its logits."""
        traits = self._traits
        if max(slot.cached, len(tokens)) > traits.steady_until:
            return 0
        if traits.regime(slot.cached) != traits.regime(len(tokens)):
            return 0
        pairs = zip(range(min(slot.cached, len(tokens) - 1)), slot.tokens, tokens, strict=False)
        count = sum(1 for _ in itertools.takewhile(lambda each: each[1] == each[2], pairs))
        if traits.is_coarse and count < slot.prompt_length:
            count -= count % self._chunk  # cut as without a cache, for the same text each time
        can_rewind = count == slot.cached or slot.cached <= traits.rewinds_until
        return count if can_rewind and count >= traits.regime(len(tokens)) else 0


def _last_step(slot: BatchSlot) -> int:
    return slot.last_step
