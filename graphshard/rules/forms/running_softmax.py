"""Softmax-weighted sums of values, taken over one block of keys at a time."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.rules.collectives import AxisGroup
from graphshard.sharding.size import Shape, Size


class Block(Protocol):
    """Some keys and their values, as a rank's queries see them. Tensors are of the wide type."""

    def scores(self, b: Builder) -> ir.Value: ...

    def weigh(self, b: Builder, weights: ir.Value) -> ir.Value: ...


def wide_type(dtype: ir.DataType | None) -> ir.DataType:
    return ir.DataType.DOUBLE if dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT


class RunningSoftmax(NamedTuple):
    """For each query: its largest score so far, the sum of exp(score - peak), and of those times
    the values."""

    peak: ir.Value
    total: ir.Value
    weighted: ir.Value

    @classmethod
    def start(cls, b: Builder, shape: Shape, dtype: ir.DataType) -> RunningSoftmax:
        # A finite peak keeps a block of -inf scores from giving inf - inf.
        lowest, column = float(np.finfo(dtype.numpy()).min), [*shape[:-1], 1]
        return cls(b.full(column, lowest, dtype), b.full(column, 0, dtype), b.full(shape, 0, dtype))

    def absorb(self, b: Builder, block: Block, scores: Size) -> RunningSoftmax:
        """Take in a block, unless the number of its `scores` on this rank is 0."""

        def update(b: Builder) -> RunningSoftmax:
            scores = block.scores(b)
            peak = b.Max(self.peak, b.ReduceMax(scores, [-1]))
            weights, before = b.Exp(b.Sub(scores, peak)), self._rebase(b, peak)
            total = b.Add(before.total, b.ReduceSum(weights, [-1]))
            return RunningSoftmax(peak, total, b.Add(before.weighted, block.weigh(b, weights)))

        if isinstance(scores, int):
            return update(b) if scores else self
        return RunningSoftmax(*b.branch(b.Greater(scores, 0), update, lambda b: self))

    def share(self, b: Builder, group: AxisGroup) -> RunningSoftmax:
        """Agree on the statistics with ranks that saw other keys. `weighted` stays partial."""
        own = self._rebase(b, group.all_reduce(self.peak, "max"))
        return own._replace(total=group.all_reduce(own.total))

    def mean(self, b: Builder) -> ir.Value:
        """The result: NaN for a query whose scores are all -inf, as after a Softmax."""
        return b.Div(self.weighted, self.total)

    def mean_or_zero(self, b: Builder) -> ir.Value:
        """The result, with zeros for a query whose scores are all -inf."""
        unseen = b.Equal(self.total, b.number(0, self.total))
        return b.Div(self.weighted, b.Where(unseen, b.number(1, self.total), self.total))

    def _rebase(self, b: Builder, peak: ir.Value) -> RunningSoftmax:
        decay = b.Exp(b.Sub(self.peak, peak))
        return RunningSoftmax(peak, b.Mul(self.total, decay), b.Mul(self.weighted, decay))
