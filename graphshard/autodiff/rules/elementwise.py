"""Arithmetic and choices, element by element."""

from collections.abc import Callable
from functools import reduce

import onnx_ir as ir

from graphshard.autodiff.backward import Backward, BackwardBuilder, definition, gradient
from graphshard.graph.facts import constant_of
from graphshard.graph.op import Op

# The slope of y = f(x), from x and y.
Slope = Callable[[BackwardBuilder, ir.Value, ir.Value], ir.Value]


def slope(name: str, function: Slope) -> None:
    gradient(name)(lambda op: [op.b.Mul(op.dy, function(op.b, op.x, op.y))])


def run(name: str, function: Slope) -> None:
    """Register the inverse of the slope."""
    gradient(name)(lambda op: [op.b.Div(op.dy, function(op.b, op.x, op.y))])


slope("Abs", lambda b, x, y: b.Sign(x))
slope("Cos", lambda b, x, y: b.Neg(b.Sin(x)))
slope("Cosh", lambda b, x, y: b.Sinh(x))
slope("Exp", lambda b, x, y: y)
slope("Reciprocal", lambda b, x, y: b.Neg(b.Mul(y, y)))
slope("Sin", lambda b, x, y: b.Cos(x))
slope("Sinh", lambda b, x, y: b.Cosh(x))
slope("Tan", lambda b, x, y: b.Add(b.Mul(y, y), 1.0))
run("Acos", lambda b, x, y: b.Neg(b.Sqrt(b.Sub(1.0, b.Mul(x, x)))))
run("Acosh", lambda b, x, y: b.Sqrt(b.Sub(b.Mul(x, x), 1.0)))
run("Asin", lambda b, x, y: b.Sqrt(b.Sub(1.0, b.Mul(x, x))))
run("Asinh", lambda b, x, y: b.Sqrt(b.Add(b.Mul(x, x), 1.0)))
run("Atan", lambda b, x, y: b.Add(b.Mul(x, x), 1.0))
run("Atanh", lambda b, x, y: b.Sub(1.0, b.Mul(x, x)))
run("Log", lambda b, x, y: x)
run("Sqrt", lambda b, x, y: b.Add(y, y))

gradient("Add Sum")(lambda op: [op.dy] * len(op.inputs))
gradient("Cast CastLike Identity")(lambda op: [op.dy])
gradient("Mean")(lambda op: [op.b.scale(op.dy, 1 / len(op.inputs))] * len(op.inputs))
gradient("Mul")(lambda op: [op.b.Mul(op.dy, op.input(1)), op.b.Mul(op.dy, op.input(0))])
gradient("Neg")(lambda op: [op.b.Neg(op.dy)])
gradient("Sub")(lambda op: [op.dy, op.b.Neg(op.dy)])
# Their results are steps, or do not depend on the input's elements.
gradient("Bernoulli Ceil EyeLike Floor Hardmax RandomNormalLike RandomUniformLike Round Sign")(
    lambda op: []
)


@gradient("Div")
def _divide(op: Backward) -> list[ir.Value]:
    dx = op.b.Div(op.dy, op.input(1))
    return [dx, op.b.Neg(op.b.Mul(dx, op.y))]


@gradient("Pow")
def _power(op: Backward) -> list[ir.Value | None]:
    b, x = op.b, op.x
    fixed = None if op.wants(1) else constant_of(op.input(1))
    if fixed is not None and fixed.size == 1:
        power = float(fixed.item())
        lower = x if power == 2 else b.Pow(x, power - 1)
        return [b.Mul(op.dy, b.Mul(lower, power)) if power else None]
    exponent = b.cast(op.input(1), x.dtype)
    by_base = b.Mul(exponent, b.Pow(x, b.Sub(exponent, 1.0)))
    by_exponent = b.Mul(op.y, b.Log(x))
    # At these points the formulas give 0 times infinity, and the slope is 0.
    flat = b.Equal(exponent, 0.0), b.And(b.Equal(x, 0.0), b.GreaterOrEqual(exponent, 0.0))
    slopes = zip(flat, (by_base, by_exponent), strict=True)
    return [b.Mul(op.dy, b.where(b.Not(zero), value, 0)) for zero, value in slopes]


@definition("Mod")
def _remainder(b: BackwardBuilder, op: Op) -> list[ir.Value]:
    times = b.Round(b.Div(b.Sub(op.input(0), op.outputs[0]), op.input(1)))
    return [b.Sub(op.input(0), b.Mul(times, op.input(1)))]


@gradient("Where")
def _where(op: Backward) -> list[ir.Value | None]:
    b, condition = op.b, op.input(0)
    return [None, b.where(condition, op.dy, 0), b.where(b.Not(condition), op.dy, 0)]


@gradient("Max Min")
def _extremum(op: Backward) -> list[ir.Value]:
    """Operands that tie share the gradient."""
    b = op.b
    wins = [b.Equal(operand, op.y) for operand in op.inputs]
    share = b.Div(op.dy, reduce(b.Add, [b.cast(win, op.dtype()) for win in wins]))
    return [b.where(win, share, 0) for win in wins]


@gradient("Clip")
def _clip(op: Backward) -> list[ir.Value | None]:
    b, x = op.b, op.x
    if not op.has(1) and not op.has(2):
        return [op.dy]
    to_low, to_high = None, None
    if op.has(2):
        above = b.Greater(b.Max(x, op.input(1)) if op.has(1) else x, op.input(2))
        to_high = b.where(above, op.dy, 0)
    rest = op.dy if to_high is None else b.where(b.Not(above), op.dy, 0)
    if op.has(1):
        below = b.Less(x, op.input(1))
        to_low, rest = b.where(below, rest, 0), b.where(b.Not(below), rest, 0)
    return [rest, to_low, to_high]


@gradient("Dropout")
def _dropout(op: Backward) -> list[ir.Value]:
    b = op.b
    training = constant_of(op.input(2)) if op.has(2) else False
    if training is not None and not training:
        return [op.dy]
    if not op.has_result(1):
        op.node.resize_outputs(2)
        op.node.outputs[1].name = b.program.name(f"{op.y.name}/mask")
        b.program.inference.infer(op.node)
    ratio = b.cast(op.input(1), op.dtype()) if op.has(1) else b.number(0.5, op.x)
    if training is None:
        ratio = b.where(op.input(2), ratio, 0)
    return [b.where(op.node.outputs[1], b.Div(op.dy, b.Sub(1.0, ratio)), 0)]
