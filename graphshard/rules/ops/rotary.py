"""The standard RotaryEmbedding op."""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.graph.op import NoRule, Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.labels import Dim
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule

_POSITIONS = 3


@size_rule("RotaryEmbedding")
def _sizes(op: Op, symbols: Symbols) -> list[Dims]:
    tokens = op.shape()[0], op.shape()[-2]
    for index in [_POSITIONS] if op.has(_POSITIONS) else [1, 2]:
        for size, own in zip(tokens, op.shape(index), strict=False):
            symbols.equate(size, own)
    return [op.shape()]


@rule("RotaryEmbedding")
def _rotary_embedding(op: Op) -> Rule:
    packed, heads = op.rank() == 3, op.attribute("num_heads")
    if packed and not heads:
        raise NoRule("its number of heads is unknown")
    x: list[Dim] = (
        ["batch", "token", ("head", "width")] if packed else ["batch", "head", "token", "width"]
    )
    table = None if op.has(_POSITIONS) else ["batch", "token", None]

    def with_own_heads(local: Local) -> Sequence[ir.Value]:
        return local.same(num_heads=local.loadable_size("head") if heads else None)

    return Rule(
        [x, table, table, ["batch", "token"]],
        [x],
        {"head": heads if packed else op.shape()[1]},
        whole=["width"],
        local=with_own_heads,
        fragile=True,
    )
