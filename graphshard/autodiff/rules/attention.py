"""Fused attention, whose weights are computed again instead of being kept, and rotary positions."""

from functools import reduce

import onnx_ir as ir

from graphshard.autodiff.backward import Backward, BackwardBuilder, definition, gradient
from graphshard.autodiff.rules.contraction import flip
from graphshard.graph.op import NoRule, Op
from graphshard.rules.ops.attention_parts import (
    KEY,
    LENGTHS,
    MASK,
    PAST_KEY,
    PAST_VALUE,
    QUERY,
    VALUE,
    Attention,
)
from graphshard.sharding.size import Size


@definition("Attention")
def _attention(b: BackwardBuilder, op: Op) -> list[ir.Value]:
    a = Attention(op)
    if op.has(LENGTHS) or (op.has(MASK) and op.shape(MASK)[-1] != a.keys):
        raise NoRule("its keys are padded")
    queries = _by_head(b, a, QUERY, a.heads, a.width)
    keys = _by_head(b, a, KEY, a.kv_heads, a.width)
    values = _by_head(b, a, VALUE, a.kv_heads, a.value_width)
    if op.has(PAST_KEY):
        keys = b.Concat(op.input(PAST_KEY), keys, axis=2)
        values = b.Concat(op.input(PAST_VALUE), values, axis=2)

    def grouped_product(left: ir.Value, inner: Size, right: ir.Value, columns: Size) -> ir.Value:
        """The heads of a group are stacked as rows, so keys and values need no copies."""
        stacked = b.reshape(left, [a.batch, a.kv_heads, a.heads // a.kv_heads * a.queries, inner])
        return b.reshape(b.MatMul(stacked, right), [a.batch, a.heads, a.queries, columns])

    scale = op.attribute("scale")
    queries = b.scale(queries, scale) if scale else b.Div(queries, b.Sqrt(b.number(a.width, keys)))
    scores = grouped_product(queries, a.width, flip(b, keys), a.keys)
    if (cap := op.attribute("softcap", 0)) > 0:
        scores = b.scale(b.Tanh(b.scale(scores, 1 / cap)), cap)
    if op.has(MASK) and op.dtype(MASK) != ir.DataType.BOOL:
        scores = b.Add(scores, b.cast(op.input(MASK), op.dtype()))
    if (seen := _seen(b, a)) is not None:
        scores = b.where(seen, scores, float(op.dtype().min))
    y = grouped_product(b.Softmax(scores), a.keys, values, a.value_width)
    if seen is not None:  # a query that sees no key gives zeros
        y = b.Mul(y, b.ReduceMax(b.cast(seen, op.dtype()), [-1]))
    if a.packed:
        y = b.reshape(b.transpose(y, [0, 2, 1, 3]), op.result_shape())
    return [y, keys, values]


def _by_head(b: BackwardBuilder, a: Attention, index: int, heads: Size, width: Size) -> ir.Value:
    x = a.op.input(index)
    if not a.packed:
        return x
    return b.transpose(b.reshape(x, [*a.op.shape(index)[:2], heads, width]), [0, 2, 1, 3])


def _seen(b: BackwardBuilder, a: Attention) -> ir.Value | None:
    """Which keys each query sees; None for all."""
    conditions = []
    if a.op.has(MASK):
        mask = a.op.input(MASK)
        is_bool = mask.dtype == ir.DataType.BOOL
        conditions.append(mask if is_bool else b.Greater(mask, a.hidden_score(b)))
    before, after = a.window
    own, keys = b.Add(b.positions(a.queries, 0, 2), a.past), b.positions(a.keys)
    if before is not None:
        conditions.append(b.GreaterOrEqual(keys, b.Sub(own, before)))
    if after is not None:
        conditions.append(b.LessOrEqual(keys, b.Add(own, after)))
    return reduce(b.And, conditions) if conditions else None


@gradient("RotaryEmbedding")
def _rotary_embedding(op: Backward) -> list[ir.Value]:
    """Turn back by the same angles."""
    if op.wants(1) or op.wants(2):
        raise NoRule("its angles are trained")
    operands = op.dy, op.input(1), op.b.Neg(op.input(2)), *op.inputs[3:]
    return [op.b.shaped(op.shape(), op.type, *operands, **op.node.attributes)]
