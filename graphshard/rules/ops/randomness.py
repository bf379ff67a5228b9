"""Ops that draw random numbers. The pass `seed_random` gives each shard a stream of its own."""

import onnx_ir as ir

from graphshard.graph.op import Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.labels import dims
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule


@rule("Bernoulli Dropout RandomNormalLike RandomUniformLike")
def _draw_each(op: Op) -> Rule:
    labels = dims(op.rank())
    return Rule([labels], [labels, labels])


@rule("RandomNormal RandomUniform")
def _draw_shape(op: Op) -> Rule:
    def draw_shard(local: Local) -> ir.Value:
        b, attributes = local.b, {n: a for n, a in op.node.attributes.items() if n != "shape"}
        shard = b.full(local.result_shape(), 0, op.outputs[0].dtype)
        (drawn,) = b.node(f"{op.type}Like", [shard], attributes)
        b.nodes[-1].metadata_props.update(op.node.metadata_props)
        return drawn

    return Rule([], [dims(len(op.result_shape()))], local=draw_shard)


@size_rule("Multinomial")
def _multinomial_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    return [[op.shape()[0], op.attribute("sample_size", 1)]]


@rule("Multinomial")
def _multinomial(op: Op) -> Rule:
    def draw_with_a_spare_row(local: Local) -> ir.Value:
        """The kernel refuses an empty batch."""
        b, (rows, classes) = local.b, local.shape()
        padded = b.Concat(local.input(), b.full([1, classes], 0, op.dtype()), axis=0)
        return b.Slice(b.Multinomial(padded, **op.node.attributes), [0], [rows], [0])

    return Rule([["batch", None]], [["batch", None]], local=draw_with_a_spare_row)
