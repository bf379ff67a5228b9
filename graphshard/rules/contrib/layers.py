"""onnxruntime's fused normalizations, activations and products."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.op import NoRule, Op
from graphshard.graph.shapes.size_rules import Dims, matmul_shape, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.forms.statistics import Across
from graphshard.rules.labels import Dim, Labels, broadcasting, dims
from graphshard.rules.local import Local
from graphshard.rules.ops.contraction import matmul_labels
from graphshard.rules.result_sizes import sized_rule
from graphshard.rules.rule import Rule, rule


def _broadcast_operands(op: Op) -> list[Labels]:
    if max(map(len, op.shapes())) > op.rank():
        raise NoRule("another operand has more dimensions than its input")
    return broadcasting(op, dims(op.rank()))


@sized_rule(
    "com.microsoft.Gelu com.microsoft.QuickGelu com.microsoft.BiasGelu com.microsoft.FastGelu"
)
def _gelu(op: Op) -> Rule:
    def with_bias(local: Local) -> Sequence[ir.Value]:
        """The kernel divides by the bias's length."""
        return local.unless_empty(
            local.shape(1)[0], local.same, lambda b: [b.Identity(local.input())]
        )

    return Rule(_broadcast_operands(op), [dims(op.rank())], local=with_bias if op.has(1) else None)


@sized_rule(
    "SimplifiedLayerNormalization com.microsoft.SkipLayerNormalization "
    "com.microsoft.SkipSimplifiedLayerNormalization"
)
def _layer_normalization(op: Op) -> Rule:
    labels, spanned = dims(op.rank()), range(op.axis(-1), op.rank())
    statistics: list[Dim] = [("one" if dim in spanned else dim) for dim in range(op.rank())]
    skips = op.type.startswith("Skip")
    gives_statistics = op.has_result(1) or op.has_result(2)
    return Rule(
        _broadcast_operands(op),
        [labels, statistics, statistics, labels],
        {"one": 1},
        crossed=spanned,
        whole=spanned if gives_statistics else (),
        local=lambda local: _normalize(op, local, spanned, skips),
    )


def _normalize(op: Op, local: Local, spanned: range, skips: bool) -> Sequence[ir.Value | None]:
    if not local.axes(*spanned):
        return local.same()
    b, across, centres = local.b, Across(local, spanned), "Simplified" not in op.type
    given = [value and b.widen(value) for value in local.inputs] + [None] * 4
    x, skip, gain, *rest = given if skips else [given[0], None, *given[1:]]
    shift, bias = rest[:2] if centres else (None, rest[0])
    total = reduce(b.Add, filter(None, (x, skip, bias)))
    mean, variance = across.moments(total) if centres else (None, across.mean_square(total))
    epsilon = b.number(op.attribute("epsilon", 1e-12 if skips else 1e-5), variance)
    y = b.Div(b.Sub(total, mean) if mean else total, b.Sqrt(b.Add(variance, epsilon)))
    y = b.Mul(y, b.cast(gain or y, y.dtype))
    y = b.cast(b.Add(y, shift) if shift else y, op.outputs[0].dtype)
    return [y, None, None, b.cast(total, op.dtype())]


@sized_rule("com.microsoft.EmbedLayerNormalization")
def _embed_layer_normalization(op: Op) -> Rule:
    """Where weights may be split, `unpack` has taken the look-ups out."""
    ids, table, vector = ["batch", "token"], [None, "hidden"], ["hidden"]
    return Rule(
        [ids, ids, table, table, table, vector, vector, ids, ids],
        [[*ids, "hidden"], ["batch"], [*ids, "hidden"]],
        whole=["token", "hidden"],
        fragile=True,
    )


def spell_out_lookups(b: Builder, op: Op) -> list[ir.Value]:
    """The results of an EmbedLayerNormalization, from look-ups of their own."""
    batch, tokens = op.shape()
    words = b.Gather(op.input(2), op.input(0))
    rest = b.Gather(op.input(3), op.input(8) if op.has(8) else b.Range(0, tokens, 1))
    if op.has(1):
        rest = b.Add(rest, b.Gather(op.input(4), op.input(1)))
    normal, *_, total = b.node(
        "SkipLayerNormalization",
        [words, rest, op.input(5), op.input(6)],
        {"epsilon": op.attribute("epsilon", 1e-12)},
        results=[True, False, False, op.has_result(2)],
        domain=op.node.domain,
    )
    if op.has(7):
        counts = b.ReduceSum(
            b.Cast(b.Equal(op.input(7), np.array(1, np.int32)), to=ir.DataType.INT32),
            [1],
            keepdims=0,
        )
    else:
        counts = b.full([batch], 0, ir.DataType.INT32)
    return [normal, counts, total]


def matmul_order(op: Op, side: str) -> list[int]:
    """The stored dimensions of an operand of a FusedMatMul, in the order of a plain MatMul's."""
    order = list(range(op.rank("AB".index(side))))
    if op.attribute(f"transBatch{side}") and len(order) > 2:
        order = [*order[1:-1], order[0], order[-1]]
    return [*order[:-2], *order[-2:][::-1]] if op.attribute(f"trans{side}") else order


@size_rule("com.microsoft.FusedMatMul")
def _fused_matmul_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    left, right = (
        tuple(op.shape(at)[dim] for dim in matmul_order(op, side)) for at, side in enumerate("AB")
    )
    return [matmul_shape(symbols, left, right)]


@rule("com.microsoft.FusedMatMul")
def _fused_matmul(op: Op) -> Rule:
    *operands, result = matmul_labels(op.rank(0), op.rank(1))
    stored = [
        [labels[matmul_order(op, side).index(dim)] for dim in range(len(labels))]
        for side, labels in zip("AB", operands, strict=True)
    ]
    return Rule(stored, [result], reduced="k", flops=2)
