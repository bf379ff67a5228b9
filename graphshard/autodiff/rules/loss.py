"""The classification losses. Labels are compared with class numbers, so classes may be split."""

import onnx_ir as ir

from graphshard.autodiff.backward import Backward, gradient
from graphshard.graph.op import NoRule


@gradient("NegativeLogLikelihoodLoss")
def _negative_log_likelihood(op: Backward) -> list[ir.Value]:
    return [op.b.where(_is_label(op), op.b.Neg(_label_gradients(op)), 0)]


@gradient("SoftmaxCrossEntropyLoss")
def _cross_entropy(op: Backward) -> list[ir.Value]:
    b = op.b
    chances = b.Exp(op.outputs[1]) if op.has_result(1) else b.Softmax(op.x, axis=1)
    dx = b.Mul(b.Sub(chances, b.cast(_is_label(op), op.dtype())), _label_gradients(op))
    if op.has_gradient(1):
        d_log = op.gradient(1)
        dx = b.Add(dx, b.Sub(d_log, b.Mul(chances, b.sum(d_log, [1]))))
    return [dx]


def _beside_classes(op: Backward, value: ir.Value) -> ir.Value:
    batch, *rest = op.shape(1)
    return op.b.reshape(value, [batch, 1, *rest])


def _is_label(op: Backward) -> ir.Value:
    b = op.b
    labels = _beside_classes(op, b.cast(op.input(1), ir.DataType.INT64))
    return b.Equal(labels, b.positions(op.shape()[1], 1, op.rank()))


def _label_gradients(op: Backward) -> ir.Value:
    """The gradient of each label's own loss. It is 0 for an ignored one, even if all are."""
    if op.wants(2):
        raise NoRule("its class weights are trained")
    b, labels, ignored = op.b, op.input(1), op.attribute("ignore_index")
    counts = b.Not(b.Equal(labels, b.number(-1 if ignored is None else ignored, labels)))
    dy = b.widen(op.dy)
    weights = b.cast(counts, dy.dtype)
    if op.has(2):
        found = b.Gather(op.input(2), b.where(counts, labels, 0))
        weights = b.Mul(weights, b.cast(found, dy.dtype))
    if op.attribute("reduction", "mean") == "mean":
        dy = b.Div(dy, b.sum(weights, range(op.rank(1)), keep=False))
    return _beside_classes(op, b.cast(b.where(counts, b.Mul(weights, dy), 0), op.dtype()))
