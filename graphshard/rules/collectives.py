"""Emitting the collectives of docs/format.md, with their counts."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import onnx_ir as ir

from graphshard.format import ops
from graphshard.graph.builder import Builder, Operand
from graphshard.graph.facts import known_shape, shape_of
from graphshard.sharding import Mesh
from graphshard.sharding.size import Shape, Size, clamp
from graphshard.sharding.spec import Coordinates, own_coordinates

# A size on the rank at the given coordinates.
PerRank = Callable[[Coordinates], Size]
# The start and stop of that rank's indices along a dimension.
RangePerRank = Callable[[Coordinates], tuple[Size, Size]]


class AxisGroup:
    """The ranks along some mesh axes. Over no axes, each collective returns its operand."""

    def __init__(self, b: Builder, mesh: Mesh, axes: Sequence[str], carries: str) -> None:
        self.axes = list(axes)
        self.size = mesh.group_size(axes)
        self.me = own_coordinates(mesh)
        self._b, self._mesh, self._carries = b, mesh, carries

    @cached_property
    def members(self) -> list[Coordinates]:
        return [self.me | place for place in self._mesh.positions(self.axes)]

    def index(self, coordinates: Coordinates | None = None) -> Size:
        """A member's number in the group; by default, the running rank's."""
        index: Size = 0
        for axis in self.axes:
            index = index * self._mesh[axis] + (coordinates or self.me)[axis]
        return index

    def scatter(self, x: ir.Value, dim: int, start: Size, count: Size) -> ir.Value:
        shape = _resized(x, {dim: count})
        return self._emit(ops.SCATTER, [x, [start], [start + count]], shape, dim=dim)

    def all_reduce(self, x: ir.Value, reduction: str = "sum") -> ir.Value:
        return self._emit("AllReduce", [x], shape_of(x), reduction=reduction)

    def all_gather(self, x: ir.Value, dim: int, count: PerRank, total: Size) -> ir.Value:
        shape = _resized(x, {dim: total})
        return self._emit("AllGather", [x, self._each(count)], shape, dim=dim)

    def reduce_scatter(self, x: ir.Value, dim: int, count: PerRank, reduction: str) -> ir.Value:
        shape = _resized(x, {dim: count(self.me)})
        operands: list[Operand] = [x, self._each(count)]
        return self._emit("ReduceScatter", operands, shape, dim=dim, reduction=reduction)

    def all_to_all(
        self,
        x: ir.Value,
        *,
        split_dim: int,
        send_start: PerRank,
        send_count: PerRank,
        concat_dim: int,
        receive_count: PerRank,
        total: Size,
    ) -> ir.Value:
        """`total` is the sum of the `receive_count`s."""
        shape = _resized(x, {split_dim: send_count(self.me)} | {concat_dim: total})
        operands = [x, *map(self._each, (send_start, send_count, receive_count))]
        return self._emit("AllToAll", operands, shape, split_dim=split_dim, concat_dim=concat_dim)

    def exchange_ranges(
        self, x: ir.Value, dim: int, held: RangePerRank, wanted: RangePerRank
    ) -> ir.Value:
        """The `wanted` range of a dimension, of which the members hold consecutive ranges."""

        def overlap(holder: Coordinates, taker: Coordinates) -> tuple[Size, Size]:
            first, end = held(holder)
            start, stop = (clamp(bound - first, 0, end - first) for bound in wanted(taker))
            return start, stop - start

        start, stop = wanted(self.me)
        return self.all_to_all(
            x,
            split_dim=dim,
            send_start=lambda member: overlap(self.me, member)[0],
            send_count=lambda member: overlap(self.me, member)[1],
            concat_dim=dim,
            receive_count=lambda member: overlap(member, self.me)[1],
            total=stop - start,
        )

    def permute(self, x: ir.Value, sources: Sequence[int], shape: Shape) -> ir.Value:
        """Member `m` gets the `x` of member `sources[m]`, which has `shape`."""
        return self._emit("Permute", [x, shape], shape, sources=list(sources))

    def _each(self, size: PerRank) -> Operand:
        return [size(member) for member in self.members]

    def _emit(
        self, op_type: str, operands: Sequence[Operand], shape: Shape | None, **attributes: Any
    ) -> ir.Value:
        x = self._b.value(operands[0])
        if not self.axes:
            return x
        attributes["axes"] = self.axes
        like = [(x.dtype, shape)]
        (result,) = self._b.node(op_type, operands, attributes, domain=ops.DOMAIN, like=like)
        self._b.nodes[-1].metadata_props[ops.CARRIES] = self._carries
        return result


def _resized(x: ir.Value, sizes: dict[int, Size]) -> Shape:
    return tuple(sizes.get(dim, size) for dim, size in enumerate(known_shape(x)))
