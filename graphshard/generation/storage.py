"""A rank's part of each slot's cache, and how it becomes the batch that a step reads."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphshard.format.element_types import DTYPES
from graphshard.generation.decoder import CacheTensor, Padding
from graphshard.generation.scheduler import BatchSlot, Copy
from graphshard.lowering.appends import TOKENS
from graphshard.runtime.values import Array, Value, to_host

_SPARE_TOKENS = 64


class CacheShard(NamedTuple):
    """A tensor of the cache as this rank holds it, by its names in the rank's program."""

    cache: CacheTensor
    past: str
    present: str
    shape: tuple[int, ...]  # of one sequence's at the start


class Extent(NamedTuple):
    """How many tokens a cache holds, of the text and of an encoder's source."""

    text: int
    source: int

    def of(self, cache: CacheTensor) -> int | None:
        """None for a tensor that is no row of tokens."""
        return self.text if cache.appends else self.source if cache.of_source else None


class CachePool:
    """Tensors that attention extends in place. A slot is a row of each, and a batch some rows."""

    def __init__(self, shards: Sequence[CacheShard], longest: int) -> None:
        self._shards, self._longest = shards, longest
        self._arrays = [np.zeros((0, *s.shape[1:]), DTYPES[s.cache.element_type]) for s in shards]
        self._rows: list[BatchSlot] = []
        self._height = 0
        #: How many tokens a row has room for.
        self.capacity = 0

    def copy(self, copy: Copy) -> None:
        self._reserve([copy.source, copy.target], 0)
        source, target = map(self._rows.index, (copy.source, copy.target))
        for array in self._arrays:
            array[target, :, : copy.length] = array[source, :, : copy.length]

    def batch(self, slots: Sequence[BatchSlot], total: int) -> dict[str, Array]:
        """Pasts and presents with room for `total` tokens. Rows move, to lie side by side."""
        self._reserve(slots, total)
        rows, count = self._rows, len(slots)
        start = max(
            range(len(rows) - count + 1),
            key=lambda at: sum(s.cached + 1 for n, s in enumerate(slots, at) if rows[n] is s),
        )
        for place, slot in enumerate(slots, start):
            if (found := rows.index(slot)) != place:
                self._swap(place, found)
        views = (array[start : start + count] for array in self._arrays)
        pairs = zip(self._shards, views, strict=True)
        return {name: view for shard, view in pairs for name in (shard.past, shard.present)}

    def _swap(self, one: int, other: int) -> None:
        rows = self._rows
        for array in self._arrays:
            held = array[one, :, : rows[one].cached].copy()
            array[one, :, : rows[other].cached] = array[other, :, : rows[other].cached]
            array[other, :, : rows[one].cached] = held
        rows[one], rows[other] = rows[other], rows[one]

    def _reserve(self, slots: Sequence[BatchSlot], total: int) -> None:
        used = len(self._rows)
        self._rows += [slot for slot in slots if slot not in self._rows]
        if len(self._rows) <= self._height and total <= self.capacity:
            return
        if total > self.capacity:
            self.capacity = min(total + total // 2 + _SPARE_TOKENS, self._longest)
        self._height = 1 << (len(self._rows) - 1).bit_length()
        for at, shard in enumerate(self._shards):
            old, (_, heads, window, width) = self._arrays[at], shard.shape
            new = np.zeros((self._height, heads, window or self.capacity, width), old.dtype)
            new[:used, :, : old.shape[TOKENS]] = old[:used]
            self._arrays[at] = new


class Shelf:
    """Tensors that each step makes anew. They are taken apart only when the batch changes."""

    def __init__(self, shards: Sequence[CacheShard], padding: Padding) -> None:
        self._shards, self._padding = shards, padding
        self._pasts, self._presents = [s.past for s in shards], [s.present for s in shards]
        self._kept: dict[BatchSlot, list[Array]] = {}
        self._slots: Sequence[BatchSlot] = ()
        self._lengths: Sequence[Extent] = ()
        self._latest: list[Value] = []

    def copy(self, copy: Copy) -> None:
        self._take_apart()
        self._kept[copy.target] = self._kept.get(copy.source, [])  # they are never written to

    def batch(self, slots: Sequence[BatchSlot], longest: Extent) -> dict[str, Value]:
        """Pasts, padded to `longest`."""
        self._take_apart()
        return {s.past: self._join(at, slots, longest) for at, s in enumerate(self._shards)}

    def again(self) -> dict[str, Value]:
        """The pasts of the same batch, a step later."""
        return dict(zip(self._pasts, self._latest, strict=True))

    def put(self, slots: Sequence[BatchSlot], width: int, values: Mapping[str, Value]) -> None:
        """Keep the presents of a step that has fed `width` tokens."""
        if self._shards:
            self._slots, self._latest = slots, [values[name] for name in self._presents]
            self._lengths = [Extent(slot.cached + width, len(slot.source)) for slot in slots]

    def _join(self, at: int, slots: Sequence[BatchSlot], longest: Extent) -> Array:
        cache, _, _, shape = self._shards[at]
        rows = {n: self._kept[slot][at] for n, slot in enumerate(slots) if slot.cached}
        extents = [Extent(slot.cached, len(slot.source)) for slot in slots]
        if (length := longest.of(cache)) is not None:
            rows = {n: row[_along(cache, slice(extents[n].of(cache)))] for n, row in rows.items()}
            shape = tuple(length if dim == cache.axis else n for dim, n in enumerate(shape))
        elif rows:
            shape = next(iter(rows.values())).shape
        if len(slots) == 1 and rows and rows[0].shape == shape:
            return np.ascontiguousarray(rows[0])
        whole = np.zeros((len(slots) * shape[0], *shape[1:]), DTYPES[cache.element_type])
        for n, row in rows.items():
            self._unpadded(whole[n : n + 1], cache, extents[n])[...] = row
        return whole

    def _take_apart(self) -> None:
        latest, alone = list(map(to_host, self._latest)), len(self._slots) == 1
        for n, (slot, extent) in enumerate(zip(self._slots, self._lengths, strict=True)):
            rows = (
                self._unpadded(whole if alone else whole[n : n + 1], shard.cache, extent)
                for shard, whole in zip(self._shards, latest, strict=True)
            )
            self._kept[slot] = [row if alone else row.copy() for row in rows]
        self._slots, self._lengths, self._latest = (), (), []

    def _unpadded(self, row: Array, cache: CacheTensor, extent: Extent) -> Array:
        if (length := extent.of(cache)) is None:
            return row
        at_end = self._padding == "left" and not cache.of_source
        return row[_along(cache, slice(-length, None) if at_end else slice(length))]


def _along(cache: CacheTensor, tokens: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * (cache.axis or 0), tokens)
