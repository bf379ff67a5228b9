"""Convolutions: split by batch, by group, by input or output channel, and in space."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from graphshard.graph.geometry import windows
from graphshard.graph.op import Op
from graphshard.rules.halo import slide
from graphshard.rules.local import Local
from graphshard.rules.rule import Dim, Labels, Rule, rule
from graphshard.sharding.size import maximum, product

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
    space = range(2, op.rank())
    labels: dict[int, Labels] = {at: [_OUT] for at in per_channel if op.has(at) and op.rank(at)}
    labels |= {0: ["batch", _IN, *space], kernel: [_OUT, "in", *_whole(op)]}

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
        resized=space,
        local=convolve,
        flops=2 * product(op.shape(kernel)[2:]),
    )


def _whole(op: Op) -> list[Dim]:
    return [None] * (op.rank() - 2)


def _with_bias_once(local: Local, bias: int | None) -> list[ir.Value | None]:
    """The inputs after the image."""
    return [local.once(x, "in") if at == bias else x for at, x in enumerate(local.inputs) if at]


def _own_groups(local: Local) -> dict[str, Any]:
    # A rank without groups skips the node, which must load all the same.
    return {"group": maximum(local.size("group"), 1)} if local.axes("group") else {}
