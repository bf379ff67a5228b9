"""Moving a tensor between its shards and the whole, a piece at a time.

A *piece* is a run of the whole tensor's elements, in row-major order. A shard keeps that order, so
what it has of a piece is one run of its own elements too.
"""

import math
from collections.abc import Iterator

from graphshard.runtime.values import Array
from graphshard.sharding import ShardingSpec

PIECE_ELEMENTS = 1 << 20


def pieces_of(size: int) -> list[slice]:
    return [slice(at, min(at + PIECE_ELEMENTS, size)) for at in range(0, size, PIECE_ELEMENTS)]


class ShardWindow:
    """Where one rank's shard lies in the whole tensor. `start` is where a piece starts in it."""

    def __init__(self, spec: ShardingSpec, rank: int) -> None:
        self._view, self._box = spec.window(rank)

    def run(self, piece: Array, start: int) -> slice:
        """Those of the shard's elements that are in the piece."""
        return slice(self._before(start), self._before(start + len(piece)))

    def take(self, piece: Array, start: int, shard: Array) -> None:
        """Copy them from the piece into `shard`."""
        for inside, own in self._pairs(piece, start, shard.reshape(-1)[self.run(piece, start)]):
            own[...] = inside

    def give(self, run: Array, piece: Array, start: int) -> None:
        """Copy them, which are `run`, into the piece."""
        for inside, own in self._pairs(piece, start, run):
            inside[...] = own

    def _pairs(self, piece: Array, start: int, run: Array) -> Iterator[tuple[Array, Array]]:
        for inside in _inside(piece, start, self._view, self._box):
            yield inside, run[: inside.size].reshape(inside.shape)
            run = run[inside.size :]

    def _before(self, index: int) -> int:
        """How many of the shard's elements come before the whole's element `index`."""
        count = 0
        for dim, own in enumerate(self._box):
            row, index = divmod(index, math.prod(self._view[dim + 1 :]))
            inner = math.prod(later.stop - later.start for later in self._box[dim + 1 :])
            count += len(range(own.start, min(row, own.stop))) * inner
            if not own.start <= row < own.stop:
                return count
        return count + index


def _inside(
    piece: Array, start: int, view: tuple[int, ...], box: tuple[slice, ...]
) -> Iterator[Array]:
    """Views of what the piece has of `box`: the rest of a row, whole rows, the start of a row."""
    if not view:
        yield piece
        return
    own, length = box[0], math.prod(view[1:])
    while len(piece):
        row, column = divmod(start, length)
        rows = 0 if column else len(piece) // length
        head = piece[: rows * length or length - column]
        if rows:
            shifted = slice(max(own.start - row, 0), max(own.stop - row, 0))
            yield head.reshape(rows, *view[1:])[shifted, *box[1:]]
        elif own.start <= row < own.stop:
            yield from _inside(head, column, view[1:], box[1:])
        piece, start = piece[len(head) :], start + len(head)
