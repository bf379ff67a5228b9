"""Fourier transforms, which split on every dimension but the signal's."""

from graphshard.graph.op import NoRule, Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.labels import dims
from graphshard.rules.rule import Rule, rule


def _signal_axes(op: Op) -> set[int]:
    """The transformed axis; without one, the defaults from before opset 20 and since."""
    given = op.constant(2).item() if op.has(2) else op.attribute("axis")
    return {1, op.rank() - 2} if given is None else {given % op.rank()}


@size_rule("DFT")
def _fourier_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    shape, (axis, *others) = op.shape(), _signal_axes(op)
    if others:
        raise NoRule("its axis depends on the opset")
    (length,) = op.sizes(1) if op.has(1) else (shape[axis],)
    parts = 2
    if op.attribute("onesided") and op.attribute("inverse"):
        length, parts = length if op.has(1) else 2 * (length - 1), 1
    elif op.attribute("onesided"):
        length = length // 2 + 1
    return [[*shape[:axis], length, *shape[axis + 1 : -1], parts]]


@rule("DFT")
def _fourier(op: Op) -> Rule:
    labels = dims(op.rank(), dict.fromkeys([*_signal_axes(op), op.rank() - 1]))
    return Rule([labels], [labels], fragile=True)


@size_rule("STFT")
def _short_time_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    batch, length, *_ = op.shape()
    (step,), (frame,) = op.sizes(1), op.sizes(3) if op.has(3) else op.shape(2)
    bins = frame // 2 + 1 if op.attribute("onesided", 1) else frame
    return [[batch, (length - frame) // step + 1, bins, 2]]


@rule("STFT")
def _short_time_fourier(op: Op) -> Rule:
    signal = ["batch", *[None] * (op.rank() - 1)]
    return Rule([signal], [["batch", None, None, None]], fragile=True)
