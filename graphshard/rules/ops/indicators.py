"""Ops that mark the places whose index has some value. A rank compares its global indices."""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.graph.op import NoRule, Op
from graphshard.graph.shapes.geometry import has_sizes
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.labels import Dim, dims
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule


@size_rule("OneHot")
def _one_hot_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    if not op.dtype(1).is_integer():
        raise NoRule("its depth is no integer")
    axis = op.axis(-1, op.rank() + 1)
    return [[*op.shape()[:axis], *op.contents(1).flat, *op.shape()[axis:]]]


@rule("OneHot")
def _one_hot(op: Op) -> Rule:
    axis, labels = op.axis(-1, op.rank() + 1), dims(op.rank())
    depth = op.result_shape()[axis]

    def mark(local: Local) -> Sequence[ir.Value]:
        if not local.axes("class"):
            return local.same()
        b = local.b
        ids = b.Unsqueeze(b.cast(local.input(), ir.DataType.INT64), [axis])
        ids = b.Where(b.Less(ids, 0), b.Add(ids, depth), ids)
        own = b.reshape(local.positions("class"), [local.size("class"), *[1] * (op.rank() - axis)])
        hot = b.cast(b.Equal(ids, own), ir.DataType.INT64)
        return [b.Gather(local.input(2), hot)]

    splits_classes = op.dtype().is_integer() and has_sizes(op, 1)
    classes: Dim = "class" if splits_classes else None
    result = [*labels[:axis], classes, *labels[axis:]]
    return Rule([labels], [result], local=mark if splits_classes else None)


@rule("EyeLike")
def _eye_like(op: Op) -> Rule:
    def mark(local: Local) -> ir.Value:
        b = local.b
        diagonal = b.Unsqueeze(b.Add(local.positions("i"), op.attribute("k", 0)), [1])
        return b.cast(b.Equal(diagonal, local.positions("j")), op.outputs[0].dtype)

    return Rule(["ij"], ["ij"], local=mark)
