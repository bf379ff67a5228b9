"""Pooling: split by batch, by channel, and in space."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.shapes.geometry import SlidingWindow, transposed_windows, windows
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.forms.halo import cut_windows, slide, space_labels, unless_hollow
from graphshard.rules.labels import Dim, dims
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import Shape, product


@rule("MaxPool AveragePool LpPool")
def _pool(op: Op) -> Rule:
    if op.has_result(1):
        return _max_pool_with_indices(op)
    sliding, dtype = windows(op), op.dtype()

    def pool(local: Local) -> Sequence[ir.Value]:
        lowest = -np.inf if dtype.is_floating_point() else int(dtype.min)
        fill = local.b.number(lowest, local.input()) if op.type == "MaxPool" else None
        (y,) = slide(local, op, sliding, lambda x, changed: local.same(x, **changed), fill)
        if op.type == "AveragePool":
            for dim, window in cut_windows(local, op, sliding).items():
                y = _without_fill(local, op, y, dim, window)
        return [y]

    labels = [0, 1, *space_labels(op, sliding)]
    return Rule([labels], [labels], resized=range(2, op.rank()), local=pool)


def _without_fill(
    local: Local, op: Op, mean: ir.Value, dim: int, window: SlidingWindow
) -> ir.Value:
    """A mean over whole windows along `dim`, as one over the places that the op counts."""
    b, length = local.b, op.shape()[dim]
    padded = op.attribute("count_include_pad")
    low, high = (-window.before, length + window.after) if padded else (0, length)
    if low == -window.before and high - low == window.span(window.outputs):
        return mean
    offsets = b.Range(0, window.reach, window.dilation)
    first, count = local.extent(dim, window.outputs)
    starts = b.Sub(b.Mul(b.Range(first, first + count, 1), window.stride), window.before)
    places = b.Add(b.Unsqueeze(starts, [1]), offsets)
    counted = b.And(b.GreaterOrEqual(places, low), b.Less(places, high))
    total = b.ReduceSum(b.cast(counted, ir.DataType.FLOAT), [1], keepdims=0)
    scale = b.Div(b.number(window.taps, total), b.Max(total, b.number(1, total)))
    return b.Mul(mean, b.reshape(b.cast(scale, mean.dtype), [count, *[1] * (op.rank() - dim - 1)]))


def _planes(op: Op) -> list[Dim]:
    return [0, 1, *[None] * (op.rank() - 2)]


def _plane_offsets(local: Local, op: Op, plane: Shape) -> ir.Value:
    """For each of a rank's images and channels, its global flat index less its local one."""
    b, (images, channels) = local.b, local.shape()[:2]
    rows = b.Unsqueeze(b.Mul(local.positions(0), op.shape()[1]), [1])
    own = b.reshape(b.Range(0, images * channels, 1), [images, channels])
    offsets = b.Mul(b.Sub(b.Add(rows, local.positions(1)), own), product(plane))
    return b.reshape(offsets, [images, channels, *[1] * len(plane)])


def _max_pool_with_indices(op: Op) -> Rule:
    def pool(local: Local) -> Sequence[ir.Value]:
        y, indices = unless_hollow(local, op, local.same)
        return [y, local.b.Add(indices, _plane_offsets(local, op, op.shape()[2:]))]

    return Rule([_planes(op)], [_planes(op)] * 2, local=pool)


@size_rule("MaxUnpool")
def _max_unpool_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    if op.has(2):
        return [list(op.contents(2).flat)]
    return [[*op.shape()[:2], *(window.outputs for window in transposed_windows(op))]]


@rule("MaxUnpool")
def _max_unpool(op: Op) -> Rule:
    pool = op.input(1).producer()
    if pool is None or op_name(pool) != "MaxPool" or Op(pool).shape() != op.result_shape():
        raise NoRule("its indices may point into any image")

    def unpool(local: Local) -> Sequence[ir.Value]:
        indices = local.b.Sub(local.input(1), _plane_offsets(local, op, op.result_shape()[2:]))
        return local.same(local.input(), indices, *[local.result_shape()] * op.has(2))

    return Rule([_planes(op)] * 2, [_planes(op)], local=unpool, fragile=True)


@rule("GlobalAveragePool GlobalMaxPool")
def _global_pool(op: Op) -> Rule:
    space, is_mean = range(2, op.rank()), op.type == "GlobalAveragePool"

    def pool(local: Local) -> Sequence[ir.Value]:
        if not local.axes(*space):
            return unless_hollow(local, op, local.same)
        if not is_mean:
            count = product(local.shape()[1:])
            return local.unless_empty(count, local.same, lambda b: [local.filled(b, 0, -np.inf)])
        b = local.b
        total = b.ReduceSum(b.widen(local.input()), list(space))
        return [b.cast(b.Div(total, b.number(product(op.shape()[2:]), total)), op.dtype())]

    reduction = "sum" if is_mean else "max"
    return Rule([dims(op.rank())], [_planes(op)], reduced=space, reduction=reduction, local=pool)


@rule("GlobalLpPool")
def _global_lp_pool(op: Op) -> Rule:
    return Rule([_planes(op)], [_planes(op)], fragile=True)
