"""Convolutions: split by batch, by group, by input or output channel, and in space."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import onnx_ir as ir

from graphshard.graph.facts import set_shape
from graphshard.graph.op import Op
from graphshard.graph.shapes.geometry import SlidingWindow, transposed_windows, windows
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.forms.halo import cut_windows, fetch, slide, space_labels, unless_hollow
from graphshard.rules.labels import Dim, Labels
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import Size, ceil_divide, maximum, product
from graphshard.sharding.spec import Coordinates

_IN, _OUT = ("group", "in"), ("group", "out")
# The positions of the kernel, the bias and the image's zero point, then of the inputs that may
# hold a number for each output channel.
_INPUTS = {
    "Conv": (1, 2, None, [2]),
    "ConvInteger": (1, None, 2, [3]),
    "QLinearConv": (3, 8, 2, [4, 5, 8]),
}


@rule("Conv ConvInteger QLinearConv")
def _conv(op: Op) -> Rule:
    kernel, bias, zero_point, per_channel = _INPUTS[op.type]
    sliding = windows(op, kernel)
    space = space_labels(op, sliding)
    labels: dict[int, Labels] = {at: [_OUT] for at in per_channel if op.has(at) and op.rank(at)}
    labels |= {0: ["batch", _IN, *space], kernel: [_OUT, "in", *_whole(op)]}
    unlabelled = product(op.result_shape()[2:]) if None in space else 1

    def convolve(local: Local) -> Sequence[ir.Value]:
        rest = _with_bias_once(local, bias)
        fill = None
        if zero_point and op.has(zero_point):
            fill = local.b.reshape(local.input(zero_point), [])

        def run(x: ir.Value, attributes: dict[str, Any]) -> Sequence[ir.Value]:
            return local.same(x, *rest, **attributes, **_own_groups(local))

        return slide(local, op, sliding, run, fill)

    return Rule(
        [labels.get(at) for at in range(len(op.inputs))],
        [["batch", _OUT, *space]],
        sizes={"group": op.attribute("group", 1)},
        # A requantized result is rounded, so its parts do not add up.
        reduced=[] if op.type == "QLinearConv" else ["in"],
        resized=[] if None in space else range(2, op.rank()),
        local=convolve,
        flops=2 * product(op.shape(kernel)[2:]) * unlabelled,
    )


@size_rule("ConvTranspose")
def _conv_transpose_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    symbols.equate(op.shape()[1], op.shape(1)[0])
    channels = op.shape(1)[1] * op.attribute("group", 1)
    return [[op.shape()[0], channels, *(window.outputs for window in transposed_windows(op))]]


@rule("ConvTranspose")
def _conv_transpose(op: Op) -> Rule:
    space = range(2, op.rank())
    strides = product(op.attribute("strides", ()))
    return Rule(
        [["batch", _IN, *space], [_IN, "out", *_whole(op)], [_OUT]],
        [["batch", _OUT, *space]],
        sizes={"group": op.attribute("group", 1)},
        reduced=["in"],
        resized=space,
        local=partial(_spread, op, transposed_windows(op)),
        flops=ceil_divide(2 * product(op.shape(1)[2:]), strides),
    )


def _spread(op: Op, sliding: Sequence[SlidingWindow], local: Local) -> Sequence[ir.Value]:
    """Spread every input row that reaches the rank's results, and cut those results out."""
    cut = cut_windows(local, op, sliding)
    rest, attributes = _with_bias_once(local, 2), _own_groups(local)
    if not cut:
        return unless_hollow(local, op, lambda: local.same(local.input(), *rest, **attributes))
    box = {dim: partial(_reaching, local, dim, window) for dim, window in cut.items()}
    halo = fetch(local, local.input(), op.shape(), box)
    pads = [(0, 0) if dim in cut else (w.before, w.after) for dim, w in enumerate(sliding, 2)]
    attributes |= {"auto_pad": None, "output_shape": None}
    attributes["pads"] = [pad[side] for side in (0, 1) for pad in pads]

    def run() -> Sequence[ir.Value]:
        b, starts = local.b, []
        for dim, window in cut.items():
            first, _ = local.extent(dim, window.outputs)
            starts.append(first + window.before - box[dim](local.me)[0] * window.stride)
        (y,) = local.same(halo.filled(local), *rest, **attributes)
        set_shape(y, None)  # longer than the rank's share
        stops = [start + local.result_shape()[dim] for dim, start in zip(cut, starts, strict=True)]
        like = [(y.dtype, local.result_shape())]
        return b.node("Slice", [y, starts, stops, list(cut)], like=like)

    return unless_hollow(local, op, run)


def _reaching(local: Local, dim: int, window: SlidingWindow, at: Coordinates) -> tuple[Size, Size]:
    """Input rows whose windows cover a rank's results, and any gaps between those windows."""
    first, count = local.extent(dim, window.outputs, at)
    start = first + window.before
    overlap, gap = (
        maximum(window.reach - window.stride, 0),
        maximum(window.stride - window.reach, 0),
    )
    return (start - overlap) // window.stride, ceil_divide(start + count + gap, window.stride)


@size_rule("DeformConv")
def _deform_conv_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    batch = symbols.equate(op.shape()[0], op.shape(2)[0])
    return [[batch, op.shape(1)[0], *op.shape(2)[2:]]]


@rule("DeformConv")
def _deform_conv(op: Op) -> Rule:
    image: list[Dim] = ["batch", None, *_whole(op)]
    return Rule(
        [image, [_OUT, None, *_whole(op)], image, [_OUT], image],
        [["batch", _OUT, *_whole(op)]],
        sizes={"group": op.attribute("group", 1)},
        whole=["group"],
        fragile=True,
        flops=2 * product(op.shape(1)[1:]) * product(op.result_shape()[2:]),
    )


def _whole(op: Op) -> list[Dim]:
    return [None] * (op.rank() - 2)


def _with_bias_once(local: Local, bias: int | None) -> list[ir.Value | None]:
    """The inputs after the image."""
    return [local.once(x, "in") if at == bias else x for at, x in enumerate(local.inputs) if at]


def _own_groups(local: Local) -> dict[str, Any]:
    return {"group": local.loadable_size("group")} if local.axes("group") else {}
