"""Ops that slide a window: convolutions and pooling."""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from graphshard.autodiff.backward import Backward, BackwardBuilder, gradient, known_shape
from graphshard.autodiff.rules.contraction import flip
from graphshard.autodiff.rules.indexing import scatter_add
from graphshard.autodiff.rules.layout import pad
from graphshard.graph.op import NoRule, Op
from graphshard.graph.shapes.geometry import SlidingWindow, windows
from graphshard.sharding.size import Size, product


def _each(op: Op, attribute: str, default: int = 1) -> Sequence[int]:
    """An attribute with a number for each spatial dimension."""
    return op.attribute(attribute) or [default] * (op.rank() - 2)


def _bias(op: Backward) -> ir.Value:
    return op.b.sum(op.dy, [0, *range(2, op.rank())], keep=False)


@gradient("Conv")
def _conv(op: Backward) -> list[ir.Value]:
    sliding = windows(op)
    dx = _spread(op, op.dy, op.input(1), sliding, op.attribute("group", 1))
    return [dx, _kernel_gradient(op, op.x, op.dy, sliding), _bias(op)]


@gradient("ConvTranspose")
def _conv_transpose(op: Backward) -> list[ir.Value]:
    """It is the transpose of a Conv from its result to its input."""
    if op.attribute("output_shape") or op.attribute("auto_pad", "NOTSET").startswith("SAME"):
        raise NoRule("its padding is implied")
    b, spatial = op.b, op.rank() - 2
    pads = op.attribute("pads") or [0] * 2 * spatial
    strides, dilations = _each(op, "strides"), _each(op, "dilations")
    sliding = [
        SlidingWindow(count, taps, dilations[at], strides[at], pads[at], pads[at + spatial])
        for at, (taps, count) in enumerate(zip(op.shape(1)[2:], op.shape()[2:], strict=True))
    ]
    if any(map(operator.ge, _each(op, "output_padding", 0), strides)):
        raise NoRule("its output padding is not below its stride")
    attributes = {"strides": strides, "dilations": dilations, "group": op.attribute("group", 1)}
    dx = b.shaped(op.shape(), "Conv", op.dy, op.input(1), pads=pads, **attributes)
    return [dx, _kernel_gradient(op, op.dy, op.x, sliding), _bias(op)]


def _spread(
    op: Backward, dy: ir.Value, kernel: ir.Value, sliding: Sequence[SlidingWindow], groups: int
) -> ir.Value:
    """Add each window's gradient, times `kernel`, to the places that the window read."""
    batch, channels = known_shape(dy)[0], known_shape(kernel)[1] * groups
    spans = [(w.outputs - 1) * w.stride + w.reach for w in sliding]
    before = [w.before for w in sliding]
    after = [span - w.before - n for span, w, n in zip(spans, sliding, op.shape()[2:], strict=True)]
    # The op itself cuts off the padding that is fixed. What depends on the sizes is left to a Pad.
    cuts = [size if isinstance(size, int) and size > 0 else 0 for size in (*before, *after)]
    left = [cut - size for cut, size in zip(cuts, (*before, *after), strict=True)]
    spatial = len(sliding)
    lengths = [span - sum(cuts[at::spatial]) for at, span in enumerate(spans)]
    dx = op.b.shaped(
        [batch, channels, *lengths],
        "ConvTranspose",
        dy,
        kernel,
        strides=[w.stride for w in sliding],
        dilations=[w.dilation for w in sliding],
        pads=cuts,
        group=groups,
    )
    return pad(op.b, dx, [0, 0, *left[:spatial]], [0, 0, *left[spatial:]])


def _places(b: BackwardBuilder, window: SlidingWindow) -> ir.Value:
    """[outputs, taps]: the places in the padded dimension that each window reads."""
    starts = b.Mul(b.positions(window.outputs, 0, 2), window.stride)
    return b.Add(starts, b.Mul(b.positions(window.taps), window.dilation))


def _patches(b: BackwardBuilder, x: ir.Value, sliding: Sequence[SlidingWindow]) -> ir.Value:
    """[batch, windows, taps, channels]. With channels last, the Gather copies whole rows."""
    spatial = len(sliding)
    x = b.transpose(x, [0, *range(2, spatial + 2), 1])
    x = pad(b, x, [0, *(w.before for w in sliding), 0], [0, *(w.after for w in sliding), 0])
    batch, *lengths, channels = known_shape(x)
    shape = [batch, product(w.outputs for w in sliding), product(w.taps for w in sliding), channels]
    if all(w.reach == 1 and w.stride == 1 for w in sliding):
        return b.reshape(x, shape)
    offsets = []
    for at, window in enumerate(sliding):
        grid = list[Size]([1] * 2 * spatial)
        grid[at::spatial] = window.outputs, window.taps
        places = b.Mul(_places(b, window), product(lengths[at + 1 :]))
        offsets.append(b.reshape(places, grid))
    indices = b.reshape(reduce(b.Add, offsets), shape[1:3])
    return b.Gather(b.reshape(x, [batch, product(lengths), channels]), indices, axis=1)


def _kernel_gradient(
    op: Backward, x: ir.Value, dy: ir.Value, sliding: Sequence[SlidingWindow]
) -> ir.Value:
    """One matrix product a group. As a Conv of `x` by `dy`, it would be many thin ones."""
    b, groups = op.b, op.attribute("group", 1)
    filters, depth = op.shape(1)[:2]
    patches = _patches(b, x, sliding)
    batch, count, taps, _ = known_shape(patches)
    rows = batch * count
    dy = b.transpose(b.reshape(dy, [batch, filters, count]), [1, 0, 2])
    if groups == 1:
        dw = b.Gemm(b.reshape(dy, [filters, rows]), b.reshape(patches, [rows, taps * depth]))
    else:
        patches = b.transpose(b.reshape(patches, [rows, taps, groups, depth]), [2, 0, 1, 3])
        dy = b.reshape(dy, [groups, filters // groups, rows])
        dw = b.MatMul(dy, b.reshape(patches, [groups, rows, taps * depth]))
    return b.reshape(flip(b, b.reshape(dw, [filters, taps, depth])), op.shape(1))


@gradient("AveragePool")
def _average_pool(op: Backward) -> list[ir.Value]:
    b, dy, sliding, kernel = op.b, op.dy, windows(op), op.attribute("kernel_shape")
    for at, window in enumerate(sliding):
        end = window.before + op.shape()[2 + at]
        padded = op.attribute("count_include_pad")
        low, high = (0, end + window.after) if padded else (window.before, end)
        places = _places(b, window)
        counted = b.cast(b.And(b.GreaterOrEqual(places, low), b.Less(places, high)), op.dtype())
        counts = b.Max(b.sum(counted, [1], keep=False), 1.0)
        dy = b.Div(dy, b.along(counts, 2 + at, op.rank()))
    batch, channels, *lengths = op.result_shape()
    ones = b.value(np.ones((1, 1, *kernel), op.dtype().numpy()))
    dx = _spread(op, b.reshape(dy, [batch * channels, 1, *lengths]), ones, sliding, 1)
    return [b.reshape(dx, op.shape())]


@gradient("MaxPool")
def _max_pool(op: Backward) -> list[ir.Value]:
    """The pooling runs again for its indices, which would slow the forward kernel."""
    b, (batch, channels, *lengths), shape = op.b, op.shape(), op.result_shape()
    attributes = dict(op.node.attributes)
    attributes.pop("storage_order", None)
    like = [(op.dtype(), shape), (ir.DataType.INT64, shape)]
    _, indices = b.node("MaxPool", [op.x], attributes, like=like)
    planes = [batch, channels, product(shape[2:])]
    within = b.reshape(b.Mod(indices, product(lengths)), planes)
    dx = scatter_add(b, b.reshape(op.dy, planes), within, 2, [batch, channels, product(lengths)])
    return [b.reshape(dx, op.shape())]
