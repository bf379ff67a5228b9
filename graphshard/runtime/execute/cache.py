"""A kept KV cache that grows in place.

A kept present is the filled start of a longer buffer. A run that only appends to all that is
filled uses that buffer as both past and present, which leaves every earlier start as it was. Any
other run works on a copy.
"""

import weakref
from collections.abc import Collection, Mapping
from functools import partial

import numpy as np

from graphshard.lowering.appends import TOKENS
from graphshard.runtime.execute.executor import Executor
from graphshard.runtime.execute.segment import Buffers
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Array, Value, to_host
from graphshard.sharding.size import evaluate

_SPARE_TOKENS = 64


class Caches:
    def __init__(self, rank: Rank, executor: Executor) -> None:
        self._rank, self._appends = rank, executor.program.appends
        self._conditions = executor.side_graph(executor.program.append_conditions)
        self._filled: dict[int, int] = {}  # tokens, by the buffer's id

    def prepare(
        self, feeds: dict[str, Value], sizes: Mapping[str, int], kept: Collection[str]
    ) -> tuple[Buffers | None, dict[str, Array]]:
        """The buffers with which a run appends in place to what will be `kept`, and those values.

        The other `feeds` lose their gaps, since onnxruntime takes no array that has any.
        """
        arrays, presents = {}, {}
        appends = [a for a in self._appends if a.present in kept and _has_tokens(feeds[a.past])]
        _compact(feeds, feeds.keys() - {append.past for append in appends})
        found = dict(feeds)
        if self._conditions and appends:
            self._conditions.run(found)
        names = {name for append in appends for name in append.conditions}
        numbers = {name: set(to_host(found[name]).flat) for name in names if name in found}
        for append in appends:
            past = feeds[append.past]
            total = past.shape[TOKENS] + evaluate(append.tokens, sizes, 0)
            needed = zip(append.conditions, (total - 1, total, True), strict=False)
            # A padded row would be written earlier, over what a handle holds.
            if all(numbers.get(name) == {number} for name, number in needed):
                arrays[append.past] = arrays[append.present] = buffer = self._claim(past, total)
                presents[append.present] = buffer[:, :, :total]
            else:
                _compact(feeds, [append.past])
        return Buffers(arrays) if arrays else None, presents

    def _claim(self, past: Array, total: int) -> Array:
        """A buffer that starts with `past`, and whose tokens from there to `total` are free."""
        buffer, length = past.base, past.shape[TOKENS]
        is_latest = self._filled.get(id(buffer)) == length
        if buffer is None or not is_latest or buffer.shape[TOKENS] < total:
            batch, heads, _, width = past.shape
            buffer = np.zeros((batch, heads, total + total // 2 + _SPARE_TOKENS, width), past.dtype)
            buffer[:, :, :length] = past
            weakref.finalize(buffer, self._filled.pop, id(buffer))
        else:
            self._rank.undo.append(partial(self._release, weakref.ref(buffer), length))
        self._filled[id(buffer)] = total
        return buffer

    def _release(self, buffer: weakref.ref[Array], length: int) -> None:
        if buffer() is not None:
            self._filled[id(buffer())] = length


def _has_tokens(past: Value) -> bool:
    return isinstance(past, np.ndarray) and past.size > 0


def _compact(feeds: dict[str, Value], names: Collection[str]) -> None:
    for name in names:
        if isinstance(feeds[name], np.ndarray) and not feeds[name].flags.c_contiguous:
            feeds[name] = feeds[name].copy()
