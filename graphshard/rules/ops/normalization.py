"""Ops that scale a tensor by statistics of some of its dimensions."""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.op import NoRule, Op
from graphshard.graph.program import replace_value
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.forms.statistics import Across, Centred, along
from graphshard.rules.labels import Dim, broadcasting, dims
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import Size, maximum, minimum, product
from graphshard.sharding.spec import Coordinates


@rule("Softmax LogSoftmax")
def _softmax(op: Op) -> Rule:
    labels, axis = dims(op.rank()), op.axis(-1)

    def normalize(local: Local) -> ir.Value:
        if not local.axes(axis):
            return local.same()[0]
        across, x = Across(local, [axis]), local.b.widen(local.input())
        y = across.softmax(x) if op.type == "Softmax" else across.log_softmax(x)
        return local.b.cast(y, op.dtype())

    return Rule([labels], [labels], crossed=[axis], local=normalize)


@rule("LayerNormalization RMSNormalization")
def _layer_normalization(op: Op) -> Rule:
    labels, spanned = dims(op.rank()), range(op.axis(-1), op.rank())
    if max(map(len, op.shapes())) > op.rank():
        raise NoRule("its scale or bias has more dimensions than its input")

    def normalize(local: Local) -> Sequence[ir.Value | None]:
        if not local.axes(*spanned):
            return local.same()
        b, across, x = local.b, Across(local, spanned), local.b.widen(local.input())
        if op.type == "RMSNormalization":
            scale = _inverse_deviation(b, op, across.mean_square(x))
            return _as_results(b, op, _affine(b, b.Mul(x, scale), *local.inputs[1:]))
        mean, variance = across.moments(x)
        scale = _inverse_deviation(b, op, variance)
        y = _affine(b, b.Mul(b.Sub(x, mean), scale), *local.inputs[1:])
        return _as_results(b, op, y, mean, scale)

    statistics = dims(op.rank(), dict.fromkeys(spanned))
    operands = broadcasting(op, labels)
    return Rule(operands, [labels, statistics, statistics], crossed=spanned, local=normalize)


@size_rule("BatchNormalization InstanceNormalization")
def _channel_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    for vector in op.shapes()[1:] if op.rank() > 1 else ():
        symbols.equate(op.shape()[1], product(vector))
    return [op.shape(), op.shape(1), op.shape(1)]


def spell_out_batch_statistics(b: Builder, op: Op) -> ir.Value | None:
    """A BatchNormalization in training mode as means, which any split keeps global.

    Even unsplit its kernel will not do: it overwrites the running statistics that it is given.
    """
    if not op.attribute("training_mode"):
        return None
    spanned, x = [0, *range(2, op.rank())], b.widen(op.input())
    mean = b.ReduceMean(x, spanned)
    centred = b.Sub(x, mean)
    variance = b.ReduceMean(b.Mul(centred, centred), spanned)
    for at, (result, new) in enumerate(zip(op.outputs[1:], (mean, variance), strict=False), 3):
        if result.name:
            running = _moving_average(b, op, op.input(at), b.Squeeze(new, spanned))
            replace_value(result, b.cast(running, result.dtype))
    return _scale_channels(b, op, centred, variance, op.input(1), op.input(2))


@rule("BatchNormalization")
def _batch_normalization(op: Op) -> Rule:
    if op.attribute("training_mode"):
        raise NoRule("it is in training mode")
    return Rule([dims(op.rank()), *[[1]] * 4], [dims(op.rank())])


@rule("InstanceNormalization")
def _instance_normalization(op: Op) -> Rule:
    labels, space = dims(op.rank()), range(2, op.rank())

    def normalize(local: Local) -> ir.Value:
        if not local.axes(*space):
            return local.same()[0]
        b, x = local.b, local.b.widen(local.input())
        gain, bias = (along(b, b.cast(local.input(at), x.dtype), 1, op.rank()) for at in (1, 2))
        return b.cast(_standardize(b, op, Across(local, space).centre(x), gain, bias), op.dtype())

    return Rule([labels, [1], [1]], [labels], crossed=space, local=normalize)


@size_rule("GroupNormalization")
def _group_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    if isinstance(gains := op.shape(1)[0], int) and gains != op.attribute("num_groups"):
        symbols.equate(op.shape()[1], gains)
    return [op.shape()]


@rule("GroupNormalization")
def _group_normalization(op: Op) -> Rule:
    groups, space = op.attribute("num_groups"), range(2, op.rank())
    labels = dims(op.rank(), {1: ("group", "member")})
    per_group = op.shape(1) == (groups,)  # as before opset 21
    vector: list[Dim] = ["group"] if per_group else [("group", "member")]

    def normalize(local: Local) -> ir.Value:
        b, (batch, _, *lengths) = local.b, local.shape()
        channels = [local.size("group"), local.size("member")]
        x = b.reshape(b.widen(local.input()), [batch, *channels, *lengths])
        centred = Across(local, range(2, op.rank() + 1), ["member", *space]).centre(x)
        shape = [channels[0], 1 if per_group else channels[1], *[1] * len(space)]
        gain, bias = (b.reshape(b.cast(local.input(at), x.dtype), shape) for at in (1, 2))
        y = _standardize(b, op, centred, gain, bias)
        return b.cast(b.reshape(y, local.shape()), op.dtype())

    return Rule(
        [labels, vector, vector],
        [labels],
        sizes={"group": groups},
        crossed=["member", *space],
        local=normalize,
    )


@rule("LpNormalization")
def _lp_normalization(op: Op) -> Rule:
    labels, axis = dims(op.rank()), op.axis(-1)

    def normalize(local: Local) -> ir.Value:
        if not local.axes(axis):
            return local.same()[0]
        b, across, x = local.b, Across(local, [axis]), local.b.widen(local.input())
        if op.attribute("p", 2) == 1:
            norm = across.reduce("ReduceL1", x)
        else:
            norm = b.Sqrt(across.reduce("ReduceSumSquare", x))
        zero = b.number(0, x)
        return b.cast(b.Where(b.Equal(norm, zero), zero, b.Div(x, norm)), op.dtype())

    return Rule([labels], [labels], crossed=[axis], local=normalize)


@size_rule("MeanVarianceNormalization")
def _same_size(op: Op, symbols: Symbols) -> list[Dims]:
    return [op.shape()]


@rule("MeanVarianceNormalization")
def _mean_variance_normalization(op: Op) -> Rule:
    rank = op.rank()
    axes = op.attribute("axes", (0, 2, 3)) or range(rank)
    spanned = sorted({axis % rank for axis in axes if axis < rank})

    def normalize(local: Local) -> ir.Value:
        b, x = local.b, local.b.widen(local.input())
        mean, variance = Across(local, spanned).moments(x)
        # onnxruntime adds nothing until the op has the attribute.
        epsilon = op.attribute("epsilon", 1e-9 if b.program.model.opset_imports[""] >= 29 else 0.0)
        deviation = b.Add(b.Sqrt(variance), b.number(epsilon, x))
        return b.cast(b.Div(b.Sub(x, mean), deviation), op.dtype())

    return Rule([dims(rank)], [dims(rank)], crossed=[d for d in spanned if d], local=normalize)


@rule("LRN")
def _local_response_normalization(op: Op) -> Rule:
    labels, channels, reach = dims(op.rank()), op.shape()[1], op.attribute("size") // 2

    def normalize(local: Local) -> Sequence[ir.Value]:
        def with_halo(at: Coordinates) -> tuple[Size, Size]:
            start, count = local.extent(1, channels, at)
            return maximum(start - reach, 0), minimum(start + count + reach, channels)

        def own_channels() -> list[ir.Value]:
            y = local.b.LRN(x, **op.node.attributes)
            skipped = local.extent(1, channels)[0] - with_halo(local.me)[0]
            return [local.b.Slice(y, [skipped], [skipped + local.shape()[1]], [1])]

        x = local.window(local.input(), 1, 1, channels, with_halo)
        return local.unless_empty(product(local.shape()), own_channels)

    return Rule([labels], [labels], crossed=[1], resized=[1], local=normalize)


def _inverse_deviation(b: Builder, op: Op, variance: ir.Value) -> ir.Value:
    epsilon = b.number(op.attribute("epsilon", 1e-5), variance)
    return b.Reciprocal(b.Sqrt(b.Add(variance, epsilon)))


def _standardize(b: Builder, op: Op, x: Centred, gain: ir.Value, bias: ir.Value) -> ir.Value:
    """From the rank's own centred part, so that the image itself need not be kept."""
    scale = b.Mul(gain, _inverse_deviation(b, op, x.variance))
    return _affine(b, x.own, scale, b.Add(bias, b.Mul(b.Sub(x.own_mean, x.mean), scale)))


def _affine(
    b: Builder, x: ir.Value, gain: ir.Value | None, bias: ir.Value | None = None
) -> ir.Value:
    x = x if gain is None else b.Mul(x, b.cast(gain, x.dtype))
    return x if bias is None else b.Add(x, b.cast(bias, x.dtype))


def _scale_channels(
    b: Builder, op: Op, centred: ir.Value, variance: ir.Value, *gain_and_bias: ir.Value
) -> ir.Value:
    gain, bias = (along(b, b.cast(v, centred.dtype), 1, op.rank()) for v in gain_and_bias)
    y = _affine(b, centred, b.Mul(gain, _inverse_deviation(b, op, variance)), bias)
    return b.cast(y, op.dtype())


def _moving_average(b: Builder, op: Op, old: ir.Value, new: ir.Value) -> ir.Value:
    momentum = op.attribute("momentum", 0.9)
    kept = b.Mul(b.cast(old, new.dtype), b.number(momentum, new))
    return b.Add(kept, b.Mul(new, b.number(1 - momentum, new)))


def _as_results(b: Builder, op: Op, *values: ir.Value) -> list[ir.Value | None]:
    """Those of `values` that the node gives, in their declared types."""
    pairs = zip(values, op.outputs, strict=False)
    return [b.cast(value, result.dtype) if result.name else None for value, result in pairs]
