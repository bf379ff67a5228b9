"""Statistics of dimensions that are split. Ranks exchange a few numbers a row, never the rows."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import is_floating, shape_of
from graphshard.rules.collectives import AxisGroup
from graphshard.rules.labels import Label
from graphshard.rules.local import Local
from graphshard.sharding.size import Size, maximum, product
from graphshard.sharding.spec import Coordinates


def along(b: Builder, vector: ir.Value, dim: int, rank: int) -> ir.Value:
    """`vector` shaped to broadcast along dimension `dim` of a tensor of `rank`."""
    return b.Unsqueeze(vector, list(range(1, rank - dim))) if dim < rank - 1 else vector


def exchange(b: Builder, group: AxisGroup, *statistics: ir.Value) -> list[ir.Value]:
    """Each of some tensors of one type and shape, with a new first dimension for the members.

    Every member fills its own slot of a sum, since sums that are ready together travel together.
    """
    rank = len(shape_of(statistics[0]) or ())
    own = b.Concat(*(b.Unsqueeze(statistic, [0, 1]) for statistic in statistics), axis=0)
    slots = np.arange(group.size).reshape(-1, *[1] * rank)
    filled = group.all_reduce(b.where(b.Equal(slots, group.index()), own, 0))
    return [b.Gather(filled, at) for at in range(len(statistics))]


def extreme(value: ir.Value, reduction: str) -> float:
    """The number of `value`'s type that never wins a "max" or a "min"."""
    assert value.dtype is not None
    if is_floating(value):
        return -np.inf if reduction == "max" else np.inf
    return int(value.dtype.min if reduction == "max" else value.dtype.max)


def without_late_nan(b: Builder, group: AxisGroup, x: ir.Value, reduction: str) -> ir.Value:
    """In onnxruntime a NaN wins a "max" or "min" by coming first, which a shard must not fake."""
    if not is_floating(x):
        return x
    x = b.widen(x)
    late = b.And(b.IsNaN(x), b.Greater(group.index(), 0))
    return b.Where(late, b.number(extreme(x, reduction), x), x)


class Exponentials(NamedTuple):
    """The sum of `exp(x)` is `exp(top) * total`. A rank holds `exp(x - own_top)`."""

    own: ir.Value
    own_top: ir.Value
    top: ir.Value
    total: ir.Value


class Centred(NamedTuple):
    """A rank holds `x - own_mean`. The mean and the variance are those of all ranks' parts."""

    own: ir.Value
    own_mean: ir.Value
    mean: ir.Value
    variance: ir.Value


class Across:
    """Reductions over the `dims` of a shard, completed among the ranks that share those.

    `labels` are their labels, if not their numbers. Each method communicates once, takes a tensor
    of float32 or float64, and keeps the dimensions.
    """

    def __init__(
        self, local: Local, dims: Iterable[int], labels: Sequence[Label] | None = None
    ) -> None:
        self._local, self._b, self._dims = local, local.b, list(dims)
        self._labels = self._dims if labels is None else labels
        self._group = local.group(*self._labels)
        self._count = product(f.size for label in self._labels for f in local.factors(label))

    def reduce(self, op_type: str, x: ir.Value) -> ir.Value:
        """A reduction whose parts add up: ReduceSum, ReduceL1 or ReduceSumSquare."""
        return self._group.all_reduce(self._b.node(op_type, [x, self._dims])[0])

    def mean_square(self, x: ir.Value) -> ir.Value:
        return self._average(self.reduce("ReduceSumSquare", x), self._count)

    def moments(self, x: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Mean and variance."""
        found = self.centre(x)
        return found.mean, found.variance

    def centre(self, x: ir.Value) -> Centred:
        """Each rank centres its own part, so a large mean cancels nothing."""
        b, group = self._b, self._group
        mean = own_mean = self._average(b.ReduceSum(x, self._dims), self._share(group.me))
        centred = b.Sub(x, mean)
        # ReduceSumSquare adds one term at a time, and loses 0.4% of an image's four million.
        squares = b.ReduceSum(b.Mul(centred, centred), self._dims)
        if group.axes:
            means, each_squares = exchange(b, group, mean, squares)
            counts = b.cast(b.value([self._share(member) for member in group.members]), x.dtype)
            counts = along(b, counts, 0, len(shape_of(means) or ()))
            # The first member is never empty, and starting from it keeps a constant row exact.
            first = b.Gather(means, 0)
            shift = self._over_members(b.Mul(counts, b.Sub(means, first)))
            mean = b.Add(first, self._average(shift, self._count))
            gaps = b.Sub(means, mean)
            squares = self._over_members(b.Add(each_squares, b.Mul(b.Mul(counts, gaps), gaps)))
        return Centred(centred, own_mean, mean, self._average(squares, self._count))

    def exponentials(self, x: ir.Value) -> Exponentials:
        b = self._b
        assert x.dtype is not None
        # A finite top lets a shard that is empty or all -inf add 0, and not NaN.
        lowest = b.number(float(np.finfo(x.dtype.numpy()).min), x)
        own_top = b.Max(b.ReduceMax(x, self._dims), lowest)
        own = b.Exp(b.Sub(x, own_top))
        tops, totals = exchange(b, self._group, own_top, b.ReduceSum(own, self._dims))
        top = b.ReduceMax(tops, [0], keepdims=0)
        total = self._over_members(b.Mul(totals, b.Exp(b.Sub(tops, top))))
        return Exponentials(own, own_top, top, total)

    def softmax(self, x: ir.Value) -> ir.Value:
        b, found = self._b, self.exponentials(x)
        return b.Mul(found.own, b.Div(b.Exp(b.Sub(found.own_top, found.top)), found.total))

    def log_softmax(self, x: ir.Value) -> ir.Value:
        b, found = self._b, self.exponentials(x)
        return b.Sub(b.Sub(x, found.top), b.Log(found.total))

    def log_sum_exp(self, x: ir.Value) -> ir.Value:
        b, found = self._b, self.exponentials(x)
        return b.Where(b.IsInf(found.top), found.top, b.Add(found.top, b.Log(found.total)))

    def _share(self, at: Coordinates) -> Size:
        return product(self._local.size(label, at) for label in self._labels)

    def _average(self, total: ir.Value, count: Size) -> ir.Value:
        return self._b.Div(total, self._b.number(maximum(count, 1), total))

    def _over_members(self, x: ir.Value) -> ir.Value:
        return self._b.ReduceSum(x, [0], keepdims=0)
