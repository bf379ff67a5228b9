"""Ops that reduce or accumulate along dimensions."""

from collections.abc import Callable

import onnx_ir as ir

from graphshard.autodiff.backward import Backward, BackwardBuilder, definition, gradient
from graphshard.graph.op import Op
from graphshard.graph.shapes.geometry import reduced_dims
from graphshard.sharding.size import product

# The gradient of x, from the result and its gradient with the reduced dimensions kept.
Spread = Callable[[Backward, ir.Value, ir.Value], ir.Value]


def reduction(names: str) -> Callable[[Spread], Spread]:
    def register(spread: Spread) -> Spread:
        @gradient(names)
        def _(op: Backward) -> list[ir.Value]:
            kept = [1 if dim in _dims(op) else size for dim, size in enumerate(op.shape())]
            dx = spread(op, op.b.reshape(op.y, kept), op.b.reshape(op.dy, kept))
            return [op.b.expand(dx, op.shape())]

        return spread

    return register


def _dims(op: Op) -> list[int]:
    return list(range(2, op.rank())) if op.type.startswith("Global") else reduced_dims(op)


reduction("ReduceSum")(lambda op, y, dy: dy)
reduction("ReduceSumSquare")(lambda op, y, dy: op.b.Mul(op.x, op.b.Add(dy, dy)))
reduction("ReduceL1")(lambda op, y, dy: op.b.Mul(op.b.Sign(op.x), dy))
reduction("ReduceLogSum")(lambda op, y, dy: op.b.Div(dy, op.b.Exp(y)))
reduction("ReduceLogSumExp")(lambda op, y, dy: op.b.Mul(op.b.Exp(op.b.Sub(op.x, y)), dy))


@reduction("ReduceMean GlobalAveragePool")
def _mean(op: Backward, y: ir.Value, dy: ir.Value) -> ir.Value:
    wide = op.b.widen(dy)  # the count may not fit float16
    count = op.b.number(product(op.shape()[dim] for dim in _dims(op)), wide)
    return op.b.cast(op.b.Div(wide, count), dy.dtype)


@reduction("ReduceL2")
def _length(op: Backward, y: ir.Value, dy: ir.Value) -> ir.Value:
    b = op.b
    return b.Mul(op.x, b.where(b.Not(b.Equal(y, 0.0)), b.Div(dy, y), 0))


@reduction("ReduceMax ReduceMin GlobalMaxPool")
def _extremum(op: Backward, y: ir.Value, dy: ir.Value) -> ir.Value:
    """Elements that tie share the gradient."""
    b = op.b
    wins = b.Equal(op.x, y)
    return b.where(wins, b.Div(dy, b.sum(b.cast(wins, op.dtype()), _dims(op))), 0)


@reduction("ReduceProd")
def _product(op: Backward, y: ir.Value, dy: ir.Value) -> ir.Value:
    """The product of the other elements, found without dividing by a zero."""
    b, dims = op.b, _dims(op)
    if not dims:
        return dy
    is_zero = b.Equal(op.x, 0.0)
    zeros, nonzero = b.cast(is_zero, op.dtype()), b.where(b.Not(is_zero), op.x, 1)
    others = b.Div(b.Mul(dy, b.ReduceProd(nonzero, dims, keepdims=1)), nonzero)
    return b.where(b.Equal(b.sum(zeros, dims), zeros), others, 0)


@gradient("CumSum")
def _cumulative_sum(op: Backward) -> list[ir.Value]:
    exclusive, reverse = op.attribute("exclusive", 0), op.attribute("reverse", 0)
    return [op.b.CumSum(op.dy, op.input(1), exclusive=exclusive, reverse=1 - reverse)]


@definition("LpNormalization")
def _lp_normalization(b: BackwardBuilder, op: Op) -> list[ir.Value]:
    (length,) = b.node(f"ReduceL{op.attribute('p', 2)}", [op.input(), [op.axis(-1)]])
    return [b.Div(op.input(), b.where(b.Greater(length, 0.0), length, float("inf")))]
