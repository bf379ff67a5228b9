"""Ops that standardize along dimensions, then scale and shift.

The statistics are computed again, in float32 at least, so the forward node stays as it is.
"""

from collections.abc import Sequence
from functools import reduce

import onnx_ir as ir

from graphshard.autodiff.backward import Backward, BackwardBuilder, definition, gradient
from graphshard.graph.op import NoRule, Op
from graphshard.rules.contrib.layers import spell_out_lookups

_EPSILON, _SKIP_EPSILON = 1e-5, 1e-12


def _standardized(
    op: Backward,
    x: ir.Value,
    dy: ir.Value,
    dims: Sequence[int],
    *,
    centered: bool = True,
    epsilon: float = _EPSILON,
) -> tuple[ir.Value, ir.Value]:
    """`x` standardized over `dims`, and the gradient of `x` if `dy` is the gradient of that."""
    b = op.b
    if centered:
        x = b.Sub(x, b.mean(x, dims))
    variance = b.Add(b.mean(b.Mul(x, x), dims), op.attribute("epsilon", epsilon))
    inverse = b.Reciprocal(b.Sqrt(variance))
    unit = b.Mul(x, inverse)
    dx = b.Sub(dy, b.Mul(unit, b.mean(b.Mul(dy, unit), dims)))
    if centered:
        dx = b.Sub(dx, b.mean(dy, dims))
    return unit, b.Mul(dx, inverse)


@gradient("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer(op: Backward) -> list[ir.Value]:
    if op.has_gradient(1) or op.has_gradient(2):
        raise NoRule("the loss depends on its statistics")
    b, dims = op.b, range(op.axis(-1), op.rank())
    x = b.widen(op.x)
    dy, scale = b.cast(op.dy, x.dtype), b.cast(op.input(1), x.dtype)
    centered = op.type == "LayerNormalization"
    unit, dx = _standardized(op, x, b.Mul(dy, scale), dims, centered=centered)
    return [dx, b.Mul(dy, unit), dy]


@gradient("com.microsoft.SkipLayerNormalization com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_layer(op: Backward) -> list[ir.Value]:
    """Where the node gives the sum that it normalizes, the sum's terms need not be kept."""
    if op.has_gradient(1) or op.has_gradient(2):
        raise NoRule("the loss depends on its statistics")
    b, centered = op.b, op.type == "SkipLayerNormalization"
    terms = map(op.input, filter(op.has, (0, 1, 4 if centered else 3)))
    x = b.widen(op.outputs[3]) if op.has_result(3) else reduce(b.Add, map(b.widen, terms))
    dy = b.cast(op.dy, x.dtype)
    scaled = b.Mul(dy, b.cast(op.input(2), x.dtype))
    unit, dx = _standardized(
        op, x, scaled, [op.rank() - 1], centered=centered, epsilon=_SKIP_EPSILON
    )
    if op.has_gradient(3):
        dx = b.Add(dx, b.cast(op.gradient(3), x.dtype))
    return [dx, dx, b.Mul(dy, unit), *[dy] * centered, dx]


definition("com.microsoft.EmbedLayerNormalization")(spell_out_lookups)


@gradient("InstanceNormalization GroupNormalization")
def _grouped(op: Backward) -> list[ir.Value]:
    b, (batch, channels, *space) = op.b, op.shape()
    if op.shape(1) != (channels,):
        raise NoRule("its scale is not one number a channel")
    groups = op.attribute("num_groups")
    shape = [batch, groups, channels // groups, *space] if groups else op.shape()
    x = b.widen(op.x)
    dy, scale = b.cast(op.dy, x.dtype), b.along(b.cast(op.input(1), x.dtype), 1, op.rank())
    scaled = b.reshape(b.Mul(dy, scale), shape)
    unit, dx = _standardized(op, b.reshape(x, shape), scaled, range(2, len(shape)))
    by_scale = b.Mul(dy, b.reshape(unit, op.shape()))
    return [b.reshape(dx, op.shape()), _by_channel(op, by_scale), _by_channel(op, dy)]


@gradient("BatchNormalization")
def _batch(op: Backward) -> list[ir.Value]:
    if op.has_gradient(1) or op.has_gradient(2):
        raise NoRule("the loss depends on its running statistics")
    b = op.b
    x = b.widen(op.x)
    dy = b.cast(op.dy, x.dtype)
    scale, _, mean, variance = (b.cast(op.input(at), x.dtype) for at in range(1, 5))

    def spread(vector: ir.Value) -> ir.Value:
        return b.along(vector, 1, op.rank())

    d_shift = _by_channel(op, dy)
    if op.attribute("training_mode"):
        unit, dx = _standardized(op, x, dy, [0, *range(2, op.rank())])
        return [b.Mul(dx, spread(scale)), _by_channel(op, b.Mul(dy, unit)), d_shift]
    inverse = b.Reciprocal(b.Sqrt(b.Add(variance, op.attribute("epsilon", _EPSILON))))
    gain = b.Mul(scale, inverse)
    d_scale = b.Mul(_by_channel(op, b.Mul(dy, b.Sub(x, spread(mean)))), inverse)
    d_variance = b.Mul(b.Mul(d_scale, -0.5), b.Mul(gain, inverse))
    return [b.Mul(dy, spread(gain)), d_scale, d_shift, b.Neg(b.Mul(d_shift, gain)), d_variance]


def _by_channel(op: Backward, value: ir.Value) -> ir.Value:
    return op.b.sum(value, [0, *range(2, op.rank())], keep=False)


@definition("MeanVarianceNormalization")
def _mean_variance(b: BackwardBuilder, op: Op) -> list[ir.Value]:
    dims = op.attribute("axes", (0, 2, 3))
    centered = b.Sub(op.input(), b.mean(op.input(), dims))
    return [b.Div(centered, b.Add(b.Sqrt(b.mean(b.Mul(centered, centered), dims)), 1e-9))]
