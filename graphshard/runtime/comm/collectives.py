"""The communicating ops of docs/format.md, on any transport.

A `Tensor` is a numpy array, or a torch tensor where the transport works in accelerator memory.
The code keeps to what both have.
"""

import itertools
import math
import sys
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np

from graphshard.errors import RunError
from graphshard.runtime.comm.group import Group, Tensor
from graphshard.runtime.providers import arena_bytes

Shape = tuple[int, ...]
Counts = Sequence[int]
# Gives the memory for an op's results, from their shapes and a tensor of their type.
Allocate = Callable[[Tensor, Sequence[Shape]], list[Tensor]]

# On bool, these are "or" and "and". Unlike MPI's and gloo's, maximum and minimum keep NaN.
_FOLDS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_RUN_ELEMENTS = 1 << 19
_SUMMED_BY_TRANSPORTS = {"float32", "float64", "int32", "int64"}


def _allocate(like: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    return [_empty(like, [shape]).reshape(shape) for shape in shapes]


def all_reduce(
    group: Group, *tensors: Tensor, reduction: str = "sum", allocate: Allocate = _allocate
) -> list[Tensor]:
    """A result may have its operand's memory. Small tensors travel together."""
    totals = allocate(tensors[0], [tensor.shape for tensor in tensors])
    small = []
    for x, total in zip(tensors, totals, strict=True):
        if len(tensors) > 1 and math.prod(x.shape) < _RUN_ELEMENTS:
            small.append((x, total))
        else:
            _reduce(group, x.ravel(), total.reshape(-1), reduction)
    if small:
        shapes = [x.shape for x, _ in small]
        flat = _empty(tensors[0], shapes)
        _reduce(group, _pack([x for x, _ in small], flat), flat, reduction)
        for (_, total), part in zip(small, _unpack(flat, shapes), strict=True):
            total[...] = part
    return totals


def all_gather(
    group: Group, x: Tensor, counts: Counts, *, dim: int, allocate: Allocate = _allocate
) -> list[Tensor]:
    _expect(x.shape[dim], counts[group.index])
    shapes = [_resized(x.shape, dim, count) for count in counts]

    def receive(flat: Tensor) -> None:
        if len(flat):
            group.all_gather(_bytes(x.ravel()), _bytes(flat), _lengths(x, shapes))

    return _join(x, shapes, dim, receive, allocate)


def reduce_scatter(
    group: Group,
    x: Tensor,
    counts: Counts,
    *,
    dim: int,
    reduction: str = "sum",
    allocate: Allocate = _allocate,
) -> list[Tensor]:
    _expect(x.shape[dim], sum(counts))
    pieces = _slices(x, dim, _starts(counts), counts)
    (result,) = allocate(x, [pieces[group.index].shape])
    shares, total = [piece.ravel() for piece in pieces], result.reshape(-1)
    for run in _runs(x, max(map(len, shares))):
        shapes = [(len(total[run]),)] * group.size
        _exchange(group, [share[run] for share in shares], parts := _empty(x, shapes), shapes)
        total[run] = _fold(parts.reshape(group.size, *shapes[0]), reduction)
    return [result]


def all_to_all(
    group: Group,
    x: Tensor,
    send_starts: Counts,
    send_counts: Counts,
    receive_counts: Counts,
    *,
    split_dim: int,
    concat_dim: int,
    allocate: Allocate = _allocate,
) -> list[Tensor]:
    pieces = _slices(x, split_dim, send_starts, send_counts)
    own = pieces[group.index].shape
    _expect(own[concat_dim], receive_counts[group.index])
    shapes = [_resized(own, concat_dim, count) for count in receive_counts]
    if split_dim != concat_dim:
        return _join(
            x, shapes, concat_dim, lambda to: _exchange(group, pieces, to, shapes), allocate
        )
    # In a halo exchange a rank keeps nearly all, which goes to its place without buffers.
    (whole,) = allocate(x, [_resized(own, concat_dim, sum(receive_counts))])
    places = _slices(whole, concat_dim, _starts(receive_counts), receive_counts)
    places[group.index][...] = pieces[group.index]
    pieces[group.index] = places[group.index] = _slices(x, split_dim, [0], [0])[0]
    shapes[group.index] = _resized(own, concat_dim, 0)
    _exchange(group, pieces, flat := _empty(x, shapes), shapes)
    for place, piece in zip(places, _unpack(flat, shapes), strict=True):
        if math.prod(piece.shape):
            place[...] = piece
    return [whole]


def permute(
    group: Group, x: Tensor, shape: Counts, *, sources: Counts, allocate: Allocate = _allocate
) -> list[Tensor]:
    nothing = x.reshape(-1)[:0]
    pieces = [x if source == group.index else nothing for source in sources]
    shapes = [tuple(shape) if at == sources[group.index] else (0,) for at in range(group.size)]
    (result,) = allocate(x, [tuple(shape)])
    _exchange(group, pieces, result.reshape(-1), shapes)
    return [result]


OPS: dict[str, Callable[..., list[Tensor]]] = {
    "AllReduce": all_reduce,
    "AllGather": all_gather,
    "ReduceScatter": reduce_scatter,
    "AllToAll": all_to_all,
    "Permute": permute,
}


def _reduce(group: Group, flat: Tensor, total: Tensor, reduction: str) -> None:
    name, narrow = _kind(flat.dtype)
    for run in _runs(flat, len(flat)):
        if reduction != "sum" or not (narrow or name in _SUMMED_BY_TRANSPORTS):
            (parts,) = all_gather(group, flat[None, run], [1] * group.size, dim=0)
            total[run] = _fold(parts, reduction)
        elif narrow:
            wide = _cast(flat[run], _module(flat).float32)
            group.sum(wide, wide)
            total[run] = _cast(wide, flat.dtype)
        else:
            group.sum(flat[run], total[run])


def _runs(like: Tensor, length: int) -> list[slice]:
    """The host reduces in runs, so that the temporaries stay small and in its cache."""
    step = _RUN_ELEMENTS if isinstance(like, np.ndarray) else max(length, 1)
    return [slice(start, start + step) for start in range(0, length, step)]


def _exchange(
    group: Group, pieces: Sequence[Tensor], flat: Tensor, shapes: Sequence[Shape]
) -> None:
    """Send each member its piece, and fill `flat` with pieces of `shapes`, one after the other."""
    own = [piece.shape for piece in pieces]
    filled = [piece for piece in pieces if 0 not in piece.shape]
    packed = filled[0].ravel() if len(filled) == 1 else _pack(pieces, _empty(flat, own))
    group.all_to_all(_bytes(packed), _lengths(flat, own), _bytes(flat), _lengths(flat, shapes))


def _fold(parts: Tensor, reduction: str) -> Tensor:
    """Reduce the first dimension in the members' order, so that all get the same bits."""
    xp, (_, narrow) = _module(parts), _kind(parts.dtype)
    with np.errstate(all="ignore"):
        rows = (_cast(row, xp.float32) if narrow else row for row in parts)
        return _cast(reduce(getattr(xp, _FOLDS[reduction]), rows), parts.dtype)


def _pack(pieces: Sequence[Tensor], flat: Tensor) -> Tensor:
    for place, piece in zip(_unpack(flat, [each.shape for each in pieces]), pieces, strict=True):
        place[...] = piece
    return flat


def _unpack(flat: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    bounds = itertools.pairwise([0, *itertools.accumulate(map(math.prod, shapes))])
    return [flat[a:b].reshape(shape) for (a, b), shape in zip(bounds, shapes, strict=True)]


def _join(
    like: Tensor,
    shapes: Sequence[Shape],
    dim: int,
    receive: Callable[[Tensor], None],
    allocate: Allocate,
) -> list[Tensor]:
    """Pieces of `shapes` along `dim`. `receive` puts them in a vector, one after the other."""
    counts = [shape[dim] for shape in shapes]
    (whole,) = allocate(like, [_resized(shapes[0], dim, sum(counts))])
    if math.prod(shapes[0][:dim]) == 1:
        receive(whole.reshape(-1))
        return [whole]
    receive(flat := _empty(like, shapes))
    places = _slices(whole, dim, _starts(counts), counts)
    for place, piece in zip(places, _unpack(flat, shapes), strict=True):
        place[...] = piece
    return [whole]


def _starts(counts: Counts) -> Counts:
    return [0, *itertools.accumulate(counts[:-1])]


def _slices(x: Tensor, dim: int, starts: Counts, counts: Counts) -> list[Tensor]:
    before = (slice(None),) * (dim % x.ndim)
    return [x[(*before, slice(a, a + n))] for a, n in zip(starts, counts, strict=True)]


def _resized(shape: Shape, dim: int, length: int) -> Shape:
    dim %= len(shape)
    return (*shape[:dim], length, *shape[dim + 1 :])


def _expect(length: int, expected: int) -> None:
    if length != expected:
        raise RunError(f"a collective was given a shard of length {length}, not {expected}")


def _empty(like: Tensor, shapes: Sequence[Shape]) -> Tensor:
    length, dtype = sum(map(math.prod, shapes)), like.dtype
    if isinstance(like, np.ndarray) and length >= _RUN_ELEMENTS:
        return arena_bytes(length * dtype.itemsize).view(dtype)
    return _module(like).empty(length, dtype=dtype, device=like.device)


def _lengths(like: Tensor, shapes: Sequence[Shape]) -> list[int]:
    return [math.prod(shape) * like.itemsize for shape in shapes]


def _bytes(flat: Tensor) -> Tensor:
    xp = _module(flat)
    return flat.view(xp.uint8) if len(flat) else xp.empty(0, dtype=xp.uint8, device=flat.device)


def _cast(x: Tensor, dtype: Any) -> Tensor:
    with np.errstate(all="ignore"):
        return _module(x).asarray(x, dtype=dtype)


def _module(x: Tensor) -> Any:
    return np if isinstance(x, np.ndarray) else sys.modules["torch"]


@cache
def _kind(dtype: Any) -> tuple[str, bool]:
    """A type's name, and whether it is a float so narrow that it is reduced as float32."""
    name = str(dtype).removeprefix("torch.")
    return name, "float" in name and dtype.itemsize < 4
