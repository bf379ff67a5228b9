"""One step of the model on one rank: from the scheduler's slots to this rank's logits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from graphshard.format.manifest import Boundary
from graphshard.generation.decoder import CacheTensor, Decoder
from graphshard.generation.scheduler import BatchSlot, Step
from graphshard.generation.storage import CachePool, CacheShard, Extent, Shelf
from graphshard.lowering.appends import shared_buffers
from graphshard.lowering.logits import FIRST_POSITION
from graphshard.runtime.execute.channel import broadcast
from graphshard.runtime.execute.executor import Executor
from graphshard.runtime.execute.segment import Buffers
from graphshard.runtime.execute.shards import concrete, gather_whole, own_shard
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Array, Value, shape_of, to_host
from graphshard.sharding import ShardingSpec
from graphshard.sharding.size import static, symbols
from graphshard.sharding.spec import Factor

Shapes = dict[str, tuple[int, ...]]
Place = tuple[int, int, ShardingSpec | None]
_WHOLE: Place = 0, 0, None
_EMPTY = Extent(0, 0)
_WINDOW_SLACK = 64  # tokens: a full window is shifted once in so many steps


class Logits(NamedTuple):
    """A rank's block of a step's logits, as [rows, positions, vocabulary]."""

    block: Array
    first_row: int
    first_token: int
    spec: ShardingSpec | None  # of the whole, unless the block is that


class ModelRunner:
    """While the same slots each take one more token, a step reuses nearly all of the last."""

    def __init__(self, rank: Rank, executor: Executor, decoder: Decoder) -> None:
        self._rank, self._executor, self._decoder = rank, executor, decoder
        program = executor.program
        self._inputs, self._outputs = program.inputs, program.outputs
        ends = (*self._inputs.values(), *self._outputs.values())
        splits = [split for end in ends if end.spec for split in end.spec.splits]
        used = {name for split in splits for name in symbols(split.outer) | symbols(split.units)}
        self._symbols = {name: decoder.symbols[name] for name in used}
        self._slack = 0 if rank.engine.accelerated else _WINDOW_SLACK

        # A cache whose rows are split stays split only if all are, alike: each replica is a lane.
        stays = rank.share([cache.past for cache in decoder.caches if not self._stays(cache)])
        moving = {past for pasts in stays for past in pasts}
        row_axes = {cache.past: _row_axes(self._inputs.get(cache.past)) for cache in decoder.caches}
        axes: tuple[str, ...] = ()
        if decoder.traits.batches and not moving and len(set(row_axes.values())) == 1:
            (axes,) = set(row_axes.values())
        self.lanes, self._lane = rank.mesh.group_size(axes), 0
        for axis in axes:
            self._lane = self._lane * rank.mesh[axis] + rank.mesh.coordinates(rank.number)[axis]
        #: All ranks hold these whole, and cut their shards from them at each step.
        self._whole = [c for c in decoder.caches if c.past in moving or row_axes[c.past] != axes]

        shared = {} if rank.engine.accelerated else shared_buffers(program.model.graph)
        own = (c for c in decoder.caches if c not in self._whole and c.stage in (None, rank.stage))
        shards = list(map(self._shard, own))
        pooled = [s for s in shards if shared.get(s.past) == s.present and s.shape[1]]
        wholes = [CacheShard(c, c.past, c.present, self._shape(c, 1)) for c in self._whole]
        self._pool = CachePool(pooled, decoder.context_length)
        self._shelf = Shelf([s for s in shards if s not in pooled] + wholes, decoder.padding)
        self._pools = bool(pooled)
        self._fillers: list[BatchSlot] = []

        #: The slots of the last step's rows. Those without a request only fill up a lane.
        self.rows: list[BatchSlot] = []
        self._own: list[BatchSlot] = []
        self._expected: list[tuple[BatchSlot, int | None, int]] = []
        self._steady: dict[str, Value] = {}
        self._growing: list[tuple[Array, Array]] = []  # a size, and what a step adds to it
        self._checks, self._checks_grow = executor.side_graph(program.sizes.checks), False
        self._buffers: Buffers | None = None
        self._sizes: dict[str, int] = {}
        end = self._outputs.get(decoder.logits)
        self._block = end if end and end.spec and self._is_block(end.spec) else None
        self._place: tuple[tuple[int, ...], Place] = (), _WHOLE  # for logits of this shape

    def run(self, step: Step, every_position: bool) -> Logits | None:
        """Of the last position at least. None on a pipeline stage that has no logits."""
        decoder, width = self._decoder, step.width
        for copy in step.copies:
            if copy.source.lane == self._lane:
                self._pool.copy(copy)
                self._shelf.copy(copy)
        state = [(slot, slot.request, slot.cached) for slot in step.slots]
        goes_on = width == 1 and state == self._expected and not step.copies
        if not goes_on:
            self._arrange(step.slots)
        least = min([slot.cached for slot in step.slots])
        pasts = [least if slot.request is None else slot.cached for slot in self.rows]
        tokens = [s.tokens[s.cached : s.cached + width] or [0] * width for s in self.rows]
        sources = [slot.source for slot in self.rows]
        given, longest = decoder.feed(tokens, pasts, sources), max(pasts)

        if goes_on and not (self._pools and longest == self._pool.capacity):
            for size, growth in self._growing:
                size += growth
            if self._checks and self._checks_grow:
                self._checks.run(dict(self._steady))
            feeds, repeats = self._shelf.again(), True
        else:
            extent = Extent(longest, max(map(len, sources)) if longest else 0)
            feeds = self._shelf.batch(self._own, extent)
            repeats = self._begin(given, feeds, extent, width, every_position)
        for cache in self._whole:
            given[cache.past] = feeds.pop(cache.past)
        for name, whole in given.items():
            self._feed(feeds, name, whole)
        values = self._executor.run(feeds | self._steady, self._buffers)
        self._executor.flush()

        for cache in self._whole:
            present = self._gather(cache.present, values) if self._has(cache.stage) else None
            if cache.stage is not None:
                present = broadcast(self._rank, cache.stage, present)
            values[cache.present] = present
        self._shelf.put(self._own, width, values)
        self._expected = [(s, request, n + 1) for s, request, n in state] if repeats else []
        return self._logits(values) if self._has(decoder.stage) else None

    def whole(self, logits: Logits) -> Array:
        """All ranks that have a block call this together."""
        if logits.spec is None:
            return logits.block
        block = logits.block if len(logits.spec.shape) == 3 else logits.block[:, 0]
        whole = gather_whole(self._rank, logits.spec, block)
        return whole if whole.ndim == 3 else whole[:, None]

    def _arrange(self, slots: Sequence[BatchSlot]) -> None:
        """All lanes get equally many rows."""
        lanes = [[slot for slot in slots if slot.lane == lane] for lane in range(self.lanes)]
        count = max(map(len, lanes))
        self._fillers += [BatchSlot(self._lane) for _ in range(count - len(self._fillers))]
        lanes = [lane + self._fillers[: count - len(lane)] for lane in lanes]
        self.rows, self._own = [slot for lane in lanes for slot in lane], lanes[self._lane]

    def _begin(
        self,
        given: Mapping[str, Array],
        pasts: Mapping[str, Value],
        longest: Extent,
        width: int,
        every_position: bool,
    ) -> bool:
        """Bind what the steps of this batch share. Returns whether the next can use it too."""
        executor, decoder, rows = self._executor, self._decoder, len(self.rows)

        def shapes(given: Mapping[str, Array], longest: Extent) -> Shapes:
            found = {cache.past: self._shape(cache, rows, longest) for cache in decoder.caches}
            found |= {cache.past: shape_of(pasts[cache.past]) for cache in self._whole}
            return found | {name: array.shape for name, array in given.items()}

        now = shapes(given, longest)
        self._sizes = {name: now[source][dim] for name, (source, dim) in self._symbols.items()}
        self._steady = {name: np.array(size) for name, size in executor.sizes(now).items()}
        if FIRST_POSITION in executor.inputs:
            self._steady[FIRST_POSITION] = np.array([0 if every_position else -1], np.int64)
        self._buffers = None
        if self._pools:
            self._buffers = Buffers(
                self._pool.batch(self._own, longest.text + width) | self._steady
            )
        if width > 1 or self._whole or (decoder.has_encoder and not longest.text):
            return False
        longer, sources = longest._replace(text=longest.text + 1), [s.source for s in self.rows]
        later = shapes(decoder.feed([[0]] * rows, [longer.text] * rows, sources), longer)
        sizes = executor.program.sizes
        growths = {n: m(later[m.source]) - self._steady[n] for n, m in sizes.measures.items()}
        growths = {name: growth for name, growth in growths.items() if growth.any()}
        self._growing = [(self._steady[name], growth) for name, growth in growths.items()]
        splits_grow = any(
            now[name][dim] != later[name][dim] for name, dim in self._symbols.values()
        )
        self._checks_grow = any(info.name in growths for info in sizes.checks.input)
        return not splits_grow

    def _feed(self, feeds: dict[str, Value], name: str, whole: Array) -> None:
        taken, end = self._executor.inputs, self._inputs.get(name)
        if name in taken:
            feeds[name] = whole
        if end and end.spec and end.shard in taken:
            feeds[end.shard] = own_shard(end.spec, self._sizes, whole, self._rank.number)

    def _gather(self, name: str, values: Mapping[str, Value]) -> Array:
        end = self._outputs.get(name)
        if not (end and end.spec) or name in self._executor.outputs:
            return to_host(values[name])
        spec = concrete(end.spec, self._sizes, tuple(to_host(values[str(end.shape)]).tolist()))
        return gather_whole(self._rank, spec, to_host(values[str(end.shard)]))

    def _logits(self, values: Mapping[str, Value]) -> Logits:
        decoder, place = self._decoder, _WHOLE
        if self._block:
            block = to_host(values[str(self._block.shard)])
            shape = len(self.rows), *block.shape[1:-1], decoder.vocabulary_size
            if shape != self._place[0]:
                assert self._block.spec
                spec = concrete(self._block.spec, self._sizes, shape)
                starts = (_start(spec, dim, self._rank.number) for dim in (0, len(shape) - 1))
                self._place = shape, (next(starts), next(starts), spec)
            place = self._place[1]
        else:
            block = self._gather(decoder.logits, values)
        return Logits(block if block.ndim == 3 else block[:, None], *place)

    def _is_block(self, spec: ShardingSpec) -> bool:
        """Whether a shard of the logits is a run of the rows and a run of the vocabulary."""
        dims = 0, len(spec.shape) - 1
        return spec.shape[-1] == self._decoder.vocabulary_size and all(
            split.dim in dims and split.outer == 1 for split in spec.splits
        )

    def _stays(self, cache: CacheTensor) -> bool:
        """Whether this rank's present, as it is, can be its next past."""
        past, present = self._inputs.get(cache.past), self._outputs.get(cache.present)
        if cache.travels or not cache.is_foreseen:
            return False
        if not (past and past.spec and present and present.spec):
            return not (past or present)
        if cache.past in self._executor.inputs or _layout(past.spec) != _layout(present.spec):
            return False
        return all(
            split.outer == 1
            if split.dim == 0
            else split.dim != cache.axis and not symbols(split.outer * split.units)
            for split in past.spec.splits
        )

    def _shape(self, cache: CacheTensor, rows: int, extent: Extent = _EMPTY) -> tuple[int, ...]:
        shape = [rows * cache.shape[0], *cache.shape[1:]]
        if cache.axis is not None:
            shape[cache.axis] = (
                cache.window + self._slack if cache.window else extent.of(cache) or 0
            )
        return tuple(shape)

    def _shard(self, cache: CacheTensor) -> CacheShard:
        past, present = self._inputs.get(cache.past), self._outputs.get(cache.present)
        if not (past and past.spec and present):
            return CacheShard(cache, cache.past, cache.present, self._shape(cache, 1))
        splits = frozenset(split for split in past.spec.splits if split.dim)
        spec = replace(past.spec, shape=self._shape(cache, 1), splits=splits)
        shape = static(spec.local_shape(self._rank.number))
        return CacheShard(cache, str(past.shard), str(present.shard), shape)

    def _has(self, stage: int | None) -> bool:
        return stage in (None, self._rank.stage)


def _start(spec: ShardingSpec, dim: int, rank: int) -> int:
    """Where a rank's run of a dimension begins."""
    first, *rest = spec.factors(dim) or [Factor(1)]
    start, _ = first.extent(spec.mesh, spec.mesh.coordinates(rank))
    return math.prod(static([start, *(factor.size for factor in rest)]))


def _row_axes(end: Boundary | None) -> tuple[str, ...]:
    return tuple(axis for f in end.spec.factors(0) for axis in f.axes) if end and end.spec else ()


def _layout(spec: ShardingSpec) -> set[object]:
    """Each input may have a symbol of its own for the number of rows."""
    return {split if split.dim else split._replace(units=0) for split in spec.splits}
