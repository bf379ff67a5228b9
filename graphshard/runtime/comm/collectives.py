"""The communicating ops of docs/format.md, on any transport.

A `Tensor` is a numpy array, or a torch tensor where the transport works in accelerator memory.
The code keeps to what both have.
"""

import itertools
import math
import sys
from collections.abc import Callable, Container, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
import onnx

from graphshard.errors import InputError, RunError
from graphshard.format import ops
from graphshard.runtime.comm.transport import Group, StalledError, Tensor
from graphshard.runtime.execute.scope import Scope
from graphshard.runtime.providers import arena_bytes
from graphshard.runtime.timeline import Label
from graphshard.runtime.values import Value, is_numeric, to_host

Shape = tuple[int, ...]
Counts = Sequence[int]

# On bool, these are "or" and "and". Unlike MPI's and gloo's, maximum and minimum keep NaN.
_FOLDS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_RUN_ELEMENTS = 1 << 19
_SUMMED_BY_TRANSPORTS = {"float32", "float64", "int32", "int64"}


def all_reduce(group: Group, *tensors: Tensor, reduction: str = "sum") -> list[Tensor]:
    flat = _pack(tensors)
    xp, (name, narrow) = _module(flat), _kind(flat.dtype)
    if reduction == "sum" and (narrow or name in _SUMMED_BY_TRANSPORTS):
        is_copy = sum(0 not in tensor.shape for tensor in tensors) > 1
        wide = xp.float32 if narrow else flat.dtype
        total = flat if is_copy and not narrow else _empty(flat, [flat.shape], wide)
        for run in _runs(flat, len(flat)):
            total[run] = flat[run]
            group.sum(total[run])
        total = _cast(total, flat.dtype) if narrow else total
    else:
        (parts,) = all_gather(group, flat[None], [1] * group.size, dim=0)
        total = _fold(parts, reduction)
    if len(tensors) == 1:
        return [total.reshape(tensors[0].shape)]
    return _unpack(total, [tensor.shape for tensor in tensors])


def all_gather(group: Group, x: Tensor, counts: Counts, *, dim: int) -> list[Tensor]:
    _expect(x.shape[dim], counts[group.index])
    shapes = [_resized(x.shape, dim, count) for count in counts]
    flat = _empty(x, shapes)
    if len(flat):
        group.all_gather(_bytes(_pack([x])), _bytes(flat), _lengths(x, shapes))
    return [_join(flat, shapes, dim)]


def reduce_scatter(
    group: Group, x: Tensor, counts: Counts, *, dim: int, reduction: str = "sum"
) -> list[Tensor]:
    _expect(x.shape[dim], sum(counts))
    pieces = _slices(x, dim, [0, *itertools.accumulate(counts[:-1])], counts)
    shape, shares = pieces[group.index].shape, [piece.ravel() for piece in pieces]
    total = _empty(x, [shape])
    for run in _runs(x, max(map(len, shares))):
        sent, length = [share[run] for share in shares], len(total[run])
        parts = _exchange(group, _pack(sent), sent, [(length,)] * group.size)
        total[run] = _fold(parts.reshape(group.size, length), reduction)
    return [total.reshape(shape)]


def all_to_all(
    group: Group,
    x: Tensor,
    send_starts: Counts,
    send_counts: Counts,
    receive_counts: Counts,
    *,
    split_dim: int,
    concat_dim: int,
) -> list[Tensor]:
    pieces = _slices(x, split_dim, send_starts, send_counts)
    own = pieces[group.index].shape
    _expect(own[concat_dim], receive_counts[group.index])
    shapes = [_resized(own, concat_dim, count) for count in receive_counts]
    return [_join(_exchange(group, _pack(pieces), pieces, shapes), shapes, concat_dim)]


def permute(group: Group, x: Tensor, shape: Counts, *, sources: Counts) -> list[Tensor]:
    nothing = x.reshape(-1)[:0]
    pieces = [x if source == group.index else nothing for source in sources]
    shapes = [tuple(shape) if at == sources[group.index] else (0,) for at in range(group.size)]
    return [_exchange(group, _pack(pieces), pieces, shapes).reshape(tuple(shape))]


_OPS: dict[str, Callable[..., list[Tensor]]] = {
    "AllReduce": all_reduce,
    "AllGather": all_gather,
    "ReduceScatter": reduce_scatter,
    "AllToAll": all_to_all,
    "Permute": permute,
}


def axes_of(node: onnx.NodeProto) -> tuple[str, ...]:
    return tuple(axis.decode() for axis in onnx.helper.get_node_attr_value(node, "axes"))


class Collective:
    """A communicating node as a step of a program."""

    required = False

    def __init__(self, scope: Scope, node: onnx.NodeProto, spent: Container[str]) -> None:
        """The step may write over operands that are `spent`."""
        if node.op_type not in _OPS:
            raise InputError(f"this graphshard has no op {node.op_type}: upgrade it")
        self.reads, self.writes = list(node.input), list(node.output)
        self._rank, self._axes, self._op = scope.rank, axes_of(node), _OPS[node.op_type]
        self._attributes = {
            a.name: a.s.decode() if a.type == a.STRING else onnx.helper.get_attribute_value(a)
            for a in node.attribute
            if a.name != "axes"
        }
        # The inputs that follow the data say how much of it there is.
        self._data, self._sizes = self.reads[: len(self.writes)], self.reads[len(self.writes) :]
        carried = ops.metadata(node).get(ops.CARRIES, self.reads[0])
        name = f"{node.op_type} of {carried!r} over {'+'.join(self._axes)}"
        self.label = Label("collective", name, {"op": node.op_type, "axes": self._axes})
        on_device = scope.on_device(self.writes[0])
        self._memory = on_device and scope.rank.transport.device_memory(scope.rank.engine.provider)
        for source, result in zip(self._data, self.writes, strict=True):
            if source in scope.infos and result not in scope.infos:
                code = scope.infos[source].type.tensor_type.elem_type
                scope.infos[result] = onnx.helper.make_tensor_value_info(result, code, None)
        self._in_place = (
            self._op is all_reduce
            and self._attributes.get("reduction", "sum") == "sum"
            and len(self._data) == 1
            and self._data[0] in spent
            and not scope.rank.engine.accelerated
            and scope.infos[self._data[0]].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        )

    def run(self, values: dict[str, Value]) -> None:
        try:
            if self._in_place:
                self._sum_in_place(values)
            else:
                self._run(values)
        except StalledError as error:
            raise StalledError(f"the {self.label.name} {error}") from None

    def _sum_in_place(self, values: dict[str, Value]) -> None:
        """Tensor parallelism's usual collective, in half the time."""
        total = values[self.writes[0]] = values[self.reads[0]]
        flat, group = total.reshape(-1), self._rank.group(self._axes)
        for run in _runs(flat, len(flat)):
            group.sum(flat[run])

    def _run(self, values: dict[str, Value]) -> None:
        data = [values[name] for name in self._data]
        if not is_numeric(data[0]):
            raise InputError(
                f"the {self.label.name} cannot run: only whole-byte numbers cross ranks"
            )
        memory = self._memory if self._memory and self._memory.holds(data[0]) else None
        tensors = map(memory.borrow if memory else to_host, data)
        sizes = [to_host(values[name]).tolist() for name in self._sizes]
        results = self._op(self._rank.group(self._axes), *tensors, *sizes, **self._attributes)
        values.update(zip(self.writes, memory.hand_over(results) if memory else results))  # noqa: B905


def _runs(like: Tensor, length: int) -> list[slice]:
    """The host reduces in runs, so that the temporaries stay small and in its cache."""
    step = _RUN_ELEMENTS if isinstance(like, np.ndarray) else max(length, 1)
    return [slice(start, start + step) for start in range(0, length, step)]


def _exchange(
    group: Group, packed: Tensor, pieces: Sequence[Tensor], shapes: Sequence[Shape]
) -> Tensor:
    """Send each member its piece, and receive pieces of `shapes`, one after the other."""
    flat = _empty(packed, shapes)
    sent = _lengths(packed, [piece.shape for piece in pieces])
    group.all_to_all(_bytes(packed), sent, _bytes(flat), _lengths(packed, shapes))
    return flat


def _fold(parts: Tensor, reduction: str) -> Tensor:
    """Reduce the first dimension in the members' order, so that all get the same bits."""
    xp, (_, narrow) = _module(parts), _kind(parts.dtype)
    with np.errstate(all="ignore"):
        rows = (_cast(row, xp.float32) if narrow else row for row in parts)
        return _cast(reduce(getattr(xp, _FOLDS[reduction]), rows), parts.dtype)


def _pack(pieces: Sequence[Tensor]) -> Tensor:
    """The pieces in one contiguous vector, with no copy where that can be."""
    if len(pieces) > 1:
        pieces = [piece for piece in pieces if 0 not in piece.shape] or pieces[:1]
    first = pieces[0]
    if len(pieces) == 1:
        return first.ravel()
    shapes = [piece.shape for piece in pieces]
    flat = _empty(first, shapes)
    for place, piece in zip(_unpack(flat, shapes), pieces, strict=True):
        place[...] = piece
    return flat


def _unpack(flat: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    bounds = itertools.pairwise([0, *itertools.accumulate(map(math.prod, shapes))])
    return [flat[a:b].reshape(shape) for (a, b), shape in zip(bounds, shapes, strict=True)]


def _join(flat: Tensor, shapes: Sequence[Shape], dim: int) -> Tensor:
    if math.prod(shapes[0][:dim]) == 1:
        return flat.reshape(_resized(shapes[0], dim, sum(shape[dim] for shape in shapes)))
    joined = _module(flat).concatenate(_unpack(flat, shapes), axis=dim)
    return joined.ravel().reshape(joined.shape)  # concatenate may choose another memory order


def _slices(x: Tensor, dim: int, starts: Counts, counts: Counts) -> list[Tensor]:
    before = (slice(None),) * (dim % x.ndim)
    return [x[(*before, slice(a, a + n))] for a, n in zip(starts, counts, strict=True)]


def _resized(shape: Shape, dim: int, length: int) -> Shape:
    dim %= len(shape)
    return (*shape[:dim], length, *shape[dim + 1 :])


def _expect(length: int, expected: int) -> None:
    if length != expected:
        raise RunError(f"a collective was given a shard of length {length}, not {expected}")


def _empty(like: Tensor, shapes: Sequence[Shape], dtype: Any = None) -> Tensor:
    length, dtype = sum(map(math.prod, shapes)), like.dtype if dtype is None else dtype
    if isinstance(like, np.ndarray) and length >= _RUN_ELEMENTS:
        return arena_bytes(length * np.dtype(dtype).itemsize).view(dtype)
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
