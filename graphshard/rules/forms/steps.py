"""The local form of one step of a reshard."""

from dataclasses import dataclass
from functools import cache

import onnx
import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.rules.collectives import AxisGroup
from graphshard.sharding import ReshardStep, ShardingSpec
from graphshard.sharding.reshard import axis_renaming
from graphshard.sharding.sharing import memoized
from graphshard.sharding.size import Size, product, static
from graphshard.sharding.spec import Coordinates, Factor


@dataclass(frozen=True)
class _Cut:
    """The run of factors that a group's axes cut. A collective sees it as one dimension.

    Factors outside the run make a dimension of their own, so that each member's part is one block.
    """

    spec: ShardingSpec
    axes: tuple[str, ...]

    @property
    def dim(self) -> int:
        return next(split.dim for split in self.spec.splits if split.axis == self.axes[0])

    def _parts(self) -> tuple[list[Factor], list[Factor]]:
        factors = self.spec.factors(self.dim)
        at = next(at for at, factor in enumerate(factors) if self.axes[0] in factor.axes)
        return factors[:at], factors[at:]

    def _uncut(self, factor: Factor) -> Factor:
        return Factor(factor.size, tuple(axis for axis in factor.axes if axis not in self.axes))

    def outside(self, at: Coordinates) -> list[Size]:
        size = product(factor.extent(self.spec.mesh, at)[1] for factor in self._parts()[0])
        return [] if size == 1 else [size]

    def count(self, at: Coordinates) -> Size:
        return self._count(tuple(at.items()))

    @memoized  # each layer asks for every member's
    def _count(self, at: tuple[tuple[str, Size], ...]) -> Size:
        return product(factor.extent(self.spec.mesh, dict(at))[1] for factor in self._parts()[1])

    def total(self, at: Coordinates) -> Size:
        return product(self._uncut(f).extent(self.spec.mesh, at)[1] for f in self._parts()[1])

    def start(self, at: Coordinates) -> Size:
        start: Size = 0
        for factor in self._parts()[1]:
            first, count = self._uncut(factor).extent(self.spec.mesh, at)
            start = start * count + factor.extent(self.spec.mesh, at)[0] - first
        return start

    def span(self, at: Coordinates) -> tuple[Size, Size]:
        return self.start(at), self.start(at) + self.count(at)


@cache
def is_movable(dtype: ir.DataType | None, opset: int) -> bool:
    """Whether a weight can be resharded. The narrowest types need a Cast for that."""
    if dtype is None or dtype == ir.DataType.STRING or _is_wide(dtype):
        return True
    if dtype.is_floating_point() and dtype.bitwidth < 8:
        return False  # onnxruntime has no such Cast on the CPU
    if dtype == ir.DataType.FLOAT8E8M0:
        return False  # onnxruntime fails as it folds a Cast to this
    castable = onnx.defs.get_schema("Cast", opset).type_constraints[0].allowed_type_strs
    return f"tensor({dtype.name.lower()})" in castable


def _is_wide(dtype: ir.DataType) -> bool:
    return dtype.bitwidth >= (16 if dtype.is_floating_point() else 8)


def localize_step(b: Builder, x: ir.Value, step: ReshardStep, carries: str) -> ir.Value:
    assert x.dtype is not None
    if _is_wide(x.dtype):
        return _move(b, x, step, carries)
    # No kernel slices or joins the narrowest types, and float32 holds each of their values.
    moved = _move(b, b.cast(x, ir.DataType.FLOAT), step, carries)
    keeps_infinity = {"saturate": 0} if x.dtype.name.startswith("FLOAT8") else {}
    return b.Cast(moved, to=x.dtype, **keeps_infinity)


def _move(b: Builder, x: ir.Value, step: ReshardStep, carries: str) -> ir.Value:
    group = AxisGroup(b, step.source.mesh, step.axes, carries)
    me, shape = group.me, step.target.local_shape(group.me)
    if step.op == "AllReduce":
        return group.all_reduce(x, step.source.reduction)
    if step.op == "Permute":
        names = axis_renaming(step.source, step.target)
        sources = [
            group.index({old: at[new] for old, new in names.items()}) for at in group.members
        ]
        return group.permute(x, static(sources), shape)

    old, new = _Cut(step.source, step.axes), _Cut(step.target, step.axes)
    view: list[list[Size]] = [[size] for size in step.source.local_shape(me)]
    if step.op in ("AllGather", "AllToAll"):
        view[old.dim] = [*old.outside(me), old.count(me)]
    shifts = step.op == "AllToAll" and old.dim == new.dim
    if step.op != "AllGather" and not shifts:
        view[new.dim] = [*new.outside(me), new.total(me)]
    x = b.reshape(x, [size for sizes in view for size in sizes])

    def place(cut: _Cut) -> int:
        return sum(map(len, view[: cut.dim + 1])) - 1

    if step.op == "Scatter":
        x = group.scatter(x, place(new), new.start(me), new.count(me))
    elif step.op == "ReduceScatter":
        x = group.reduce_scatter(x, place(new), new.count, step.source.reduction)
    elif step.op == "AllGather":
        x = group.all_gather(x, place(old), old.count, old.total(me))
    elif shifts:
        x = group.exchange_ranges(x, place(old), old.span, new.span)
    else:
        x = group.all_to_all(
            x,
            split_dim=place(new),
            send_start=new.start,
            send_count=new.count,
            concat_dim=place(old),
            receive_count=old.count,
            total=old.total(me),
        )
    return b.reshape(x, shape)
