"""Classification losses. A row's loss comes from the rank that holds its label's class."""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.graph.op import Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.forms.statistics import Across
from graphshard.rules.labels import dims
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import product

_LOSSES = "SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss"
_CLASS = 1


@size_rule(_LOSSES)
def _loss_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    batch, classes, *rest = op.shape()
    rows = [symbols.equate(a, b) for a, b in zip((batch, *rest), op.shape(1), strict=True)]
    if op.has(2):
        symbols.equate(classes, op.shape(2)[0])
    return [rows if op.attribute("reduction") == "none" else [], op.shape()]


@rule(_LOSSES)
def _loss(op: Op) -> Rule:
    labels, reduction = dims(op.rank()), op.attribute("reduction", "mean")
    rows = [dim for dim in range(op.rank()) if dim != _CLASS]
    normalizes = op.type == "SoftmaxCrossEntropyLoss"

    def partial_loss(local: Local) -> Sequence[ir.Value | None]:
        b, log_prob = local.b, local.b.widen(local.input())
        if normalizes and local.axes(_CLASS):
            log_prob = Across(local, [_CLASS]).log_softmax(log_prob)
        elif normalizes:
            log_prob = b.LogSoftmax(log_prob, axis=_CLASS)
        loss, weights = _row_losses(op, local, log_prob)
        if reduction != "none":
            loss = b.ReduceSum(loss, keepdims=0)
        if reduction == "mean":
            everyone = local.group(*range(op.rank()))
            loss = b.Div(loss, everyone.all_reduce(b.ReduceSum(weights, keepdims=0)))
        return b.cast(loss, op.dtype()), b.cast(log_prob, op.dtype()) if op.has_result(1) else None

    return Rule(
        [labels, rows, [_CLASS]],
        [rows if reduction == "none" else [], labels],
        reduced=[_CLASS] if reduction == "none" else range(op.rank()),
        crossed=[_CLASS] if normalizes else [],
        local=partial_loss,
    )


def _row_losses(op: Op, local: Local, log_prob: ir.Value) -> Sequence[ir.Value]:
    """Each row's weighted loss and its weight: 0 if its label is ignored or another rank's."""
    shape, place = local.shape(1), _local_classes(op, local)

    def pick() -> list[ir.Value]:
        b, zero = local.b, local.b.number(0, log_prob)
        counted, index = b.GreaterOrEqual(place, 0), b.Max(place, 0)
        picked = b.GatherElements(log_prob, b.Unsqueeze(index, [_CLASS]), axis=_CLASS)
        weight = b.Gather(b.widen(local.input(2)), index) if op.has(2) else b.number(1, log_prob)
        loss = b.Neg(b.Mul(b.Squeeze(picked, [_CLASS]), weight))
        return [b.Where(counted, loss, zero), b.Where(counted, weight, zero)]

    return local.unless_empty(
        product(local.shape()), pick, lambda b: [b.full(shape, 0, log_prob.dtype)] * 2
    )


def _local_classes(op: Op, local: Local) -> ir.Value:
    """Where in this rank's classes each label is, or -1. The look-up refuses one out of range."""
    b, targets = local.b, local.b.cast(local.input(1), ir.DataType.INT64)
    places = b.Range(0, local.size(_CLASS), 1)
    if local.axes(_CLASS):
        nowhere = b.full([op.shape()[_CLASS]], -1, ir.DataType.INT64)
        places = b.ScatterElements(nowhere, local.positions(_CLASS), places)
    if (ignore_index := op.attribute("ignore_index")) is None:
        return b.Gather(places, targets)
    ignored = b.Equal(targets, ignore_index)
    return b.Where(ignored, -1, b.Gather(places, b.Where(ignored, 0, targets)))
