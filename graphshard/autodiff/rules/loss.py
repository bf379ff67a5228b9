"""The classification losses."""

import onnx_ir as ir

from graphshard.autodiff.backward import Backward, gradient, known_shape
from graphshard.graph.op import NoRule


@gradient("NegativeLogLikelihoodLoss")
def _negative_log_likelihood(op: Backward) -> list[ir.Value]:
    b = op.b
    is_label = b.Equal(_beside_classes(op, _classes(op)), b.positions(op.shape()[1], 1, op.rank()))
    return [b.where(is_label, b.Neg(_label_gradients(op)), 0)]


@gradient("SoftmaxCrossEntropyLoss")
def _cross_entropy(op: Backward) -> list[ir.Value]:
    b = op.b
    chances = b.Exp(op.outputs[1]) if op.has_result(1) else b.Softmax(op.x, axis=1)
    # onnxruntime scatters in place, so this is no pass over the classes.
    places, wide = _beside_classes(op, _classes(op)), b.widen(chances)
    ones = b.full(known_shape(places), -1, wide.dtype)
    errors = b.shaped(op.shape(), "ScatterElements", wide, places, ones, axis=1, reduction="add")
    dx = b.Mul(b.cast(errors, op.dtype()), _label_gradients(op))
    if op.has_gradient(1):
        d_log = op.gradient(1)
        dx = b.Add(dx, b.Sub(d_log, b.Mul(chances, b.sum(d_log, [1]))))
    return [dx]


def _beside_classes(op: Backward, value: ir.Value) -> ir.Value:
    batch, *rest = op.shape(1)
    return op.b.reshape(value, [batch, 1, *rest])


def _counts(op: Backward) -> ir.Value:
    b, labels, ignored = op.b, op.input(1), op.attribute("ignore_index")
    return b.Not(b.Equal(labels, b.number(-1 if ignored is None else ignored, labels)))


def _classes(op: Backward) -> ir.Value:
    """The labels, with class 0 for those that are ignored."""
    return op.b.where(_counts(op), op.b.cast(op.input(1), ir.DataType.INT64), 0)


def _label_gradients(op: Backward) -> ir.Value:
    """The gradient of each label's own loss. It is 0 for an ignored one, even if all are."""
    if op.wants(2):
        raise NoRule("its class weights are trained")
    b, counts = op.b, _counts(op)
    dy = b.widen(op.dy)
    weights = b.cast(counts, dy.dtype)
    if op.has(2):
        found = b.Gather(op.input(2), _classes(op))
        weights = b.Mul(weights, b.cast(found, dy.dtype))
    if op.attribute("reduction", "mean") == "mean":
        dy = b.Div(dy, b.sum(weights, range(op.rank(1)), keep=False))
    return _beside_classes(op, b.cast(b.where(counts, b.Mul(weights, dy), 0), op.dtype()))
