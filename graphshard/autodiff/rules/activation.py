"""Activation functions. At a kink the slope is the one that torch takes."""

import math

import onnx_ir as ir

from graphshard.autodiff.backward import (
    Backward,
    BackwardBuilder,
    definition,
    gradient,
    is_backward,
)
from graphshard.autodiff.rules.elementwise import run, slope
from graphshard.graph.facts import constant_of
from graphshard.graph.op import Op

_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
_GELU_CUBIC = 0.044715

slope("Erf", lambda b, x, y: b.Mul(b.Exp(b.Neg(b.Mul(x, x))), 2 / math.sqrt(math.pi)))
slope("Sigmoid", lambda b, x, y: b.Mul(y, b.Sub(1.0, y)))
slope("Softplus", lambda b, x, y: b.Sigmoid(x))
slope("Tanh", lambda b, x, y: b.Sub(1.0, b.Mul(y, y)))
run("Softsign", lambda b, x, y: b.Pow(b.Add(b.Abs(x), 1.0), 2.0))
gradient("Relu")(lambda op: [op.b.where(op.b.Greater(op.y, 0.0), op.dy, 0)])
definition("Mish")(lambda b, op: [b.Mul(op.input(), b.Tanh(b.Softplus(op.input())))])


@gradient("LeakyRelu")
def _leaky_relu(op: Backward) -> list[ir.Value]:
    b = op.b
    return [b.where(b.Greater(op.x, 0.0), op.dy, b.scale(op.dy, op.attribute("alpha", 0.01)))]


@definition("PRelu")
def _prelu(b: BackwardBuilder, op: Op) -> list[ir.Value]:
    x = op.input()
    return [b.where(b.Greater(x, 0.0), x, b.Mul(x, op.input(1)))]


@gradient("ThresholdedRelu")
def _thresholded_relu(op: Backward) -> list[ir.Value]:
    return [op.b.where(op.b.Greater(op.x, op.attribute("alpha", 1.0)), op.dy, 0)]


@gradient("Shrink")
def _shrink(op: Backward) -> list[ir.Value]:
    return [op.b.where(op.b.Greater(op.b.Abs(op.x), op.attribute("lambd", 0.5)), op.dy, 0)]


@gradient("Elu Celu Selu")
def _exponential_unit(op: Backward) -> list[ir.Value]:
    b = op.b
    alpha = op.attribute("alpha", _SELU_ALPHA if op.type == "Selu" else 1.0)
    gamma = op.attribute("gamma", _SELU_GAMMA if op.type == "Selu" else 1.0)
    below = b.Add(op.y, alpha * gamma)
    below = b.scale(below, 1 / alpha) if op.type == "Celu" else below
    return [b.Mul(op.dy, b.where(b.LessOrEqual(op.x, 0.0), below, gamma))]


@gradient("HardSigmoid")
def _hard_sigmoid(op: Backward) -> list[ir.Value]:
    b = op.b
    rising = b.And(b.Greater(op.y, 0.0), b.Less(op.y, 1.0))
    return [b.where(rising, b.scale(op.dy, op.attribute("alpha", 0.2)), 0)]


@definition("HardSwish")
def _hard_swish(b: BackwardBuilder, op: Op) -> list[ir.Value]:
    return [b.Mul(op.input(), b.HardSigmoid(op.input(), alpha=1 / 6, beta=0.5))]


@definition("Swish com.microsoft.QuickGelu")
def _swish(b: BackwardBuilder, op: Op) -> list[ir.Value]:
    alpha = op.attribute("alpha", 1.0 if op.type == "Swish" else 1.702)
    return [b.Mul(op.input(), b.Sigmoid(b.scale(op.input(), alpha)))]


@gradient("Gelu com.microsoft.Gelu com.microsoft.BiasGelu com.microsoft.FastGelu")
def _gelu(op: Backward) -> list[ir.Value]:
    """Gelu is x times a distribution function, so its slope is that plus x times the density."""
    b = op.b
    x = b.Add(op.x, op.input(1)) if op.has(1) else op.x
    square = b.Mul(x, x)
    if op.attribute("approximate") == "tanh" or op.type == "FastGelu":
        rate = 2 * math.sqrt(2 / math.pi)
        below = b.Sigmoid(b.Mul(x, b.Add(b.Mul(square, rate * _GELU_CUBIC), rate)))
        inner = b.Add(b.Mul(square, 3 * rate * _GELU_CUBIC), rate)
        spread = b.Mul(b.Mul(op.y, b.Sub(1.0, below)), inner)
    else:
        below = b.Add(b.Mul(b.Erf(b.Mul(x, math.sqrt(0.5))), 0.5), 0.5)
        spread = b.Mul(x, b.Exp(b.Sub(-0.5 * math.log(2 * math.pi), b.Mul(square, 0.5))))
    return [b.Mul(op.dy, b.Add(below, spread))] * 2


@gradient("Softmax")
def _softmax(op: Backward) -> list[ir.Value]:
    b, y = op.b, _guarded(op.y)
    return [b.Mul(y, b.Sub(op.dy, b.sum(b.Mul(op.dy, y), [op.axis(-1)])))]


def _guarded(y: ir.Value) -> ir.Value:
    """`Where(IsNaN(y), 0, y)` if only that reads `y`: a row that is all masked has no gradient."""
    readers = [Op(node) for node in y.consumers() if not is_backward(node)]
    if sorted(reader.type for reader in readers) != ["IsNaN", "Where"]:
        return y
    test, guard = sorted(readers, key=lambda reader: reader.type)
    fill = constant_of(guard.input(1))
    zeroes = fill is not None and not fill.any() and guard.result_shape() == guard.shape(2)
    return guard.outputs[0] if zeroes and guard.input() is test.outputs[0] else y


@gradient("LogSoftmax")
def _log_softmax(op: Backward) -> list[ir.Value]:
    b = op.b
    return [b.Sub(op.dy, b.Mul(b.Exp(op.y), b.sum(op.dy, [op.axis(-1)])))]
