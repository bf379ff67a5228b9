"""Fused attention, whose weights are computed again instead of being kept, and rotary positions."""

from collections.abc import Callable, Sequence
from functools import reduce

import onnx_ir as ir

from graphshard.autodiff.backward import (
    Backward,
    BackwardBuilder,
    ForwardBuilder,
    definition,
    gradient,
    known_shape,
)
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


def attend(
    b: BackwardBuilder,
    queries: ir.Value,
    keys: ir.Value,
    values: ir.Value,
    op: Op,
    hide: Callable[[ir.Value], ir.Value],
    sink: ir.Value | float | None = None,
) -> ir.Value:
    """Any attention op, on tensors of [batch, heads, tokens, width].

    `hide` applies masks and biases to the scores. A `sink` is the score of a key with no value.
    """
    (batch, heads, rows, width), kv_heads = known_shape(queries), known_shape(keys)[1]
    if isinstance(b, ForwardBuilder):  # a ring needs each head's rows apart
        keys, values, kv_heads = _repeat(b, keys, heads), _repeat(b, values, heads), heads

    def grouped_product(left: ir.Value, right: ir.Value) -> ir.Value:
        """The heads of a group are stacked as rows, so keys and values need no copies."""
        inner, columns = known_shape(right)[2:]
        stacked = b.reshape(left, [batch, kv_heads, heads // kv_heads * rows, inner])
        return b.reshape(b.MatMul(stacked, right), [batch, heads, rows, columns])

    scale = op.attribute("scale")
    queries = b.scale(queries, scale) if scale else b.Div(queries, b.Sqrt(b.number(width, keys)))
    scores = grouped_product(queries, flip(b, keys))
    if (cap := op.attribute("softcap", 0)) > 0:
        scores = b.scale(b.Tanh(b.scale(scores, 1 / cap)), cap)
    scores = hide(scores)
    y = grouped_product(b.cast(b.Softmax(scores), values.dtype), values)
    if sink is None:
        return y
    return b.Mul(y, b.cast(b.Sigmoid(b.Sub(b.ReduceLogSumExp(scores, [-1]), sink)), y.dtype))


def _repeat(b: BackwardBuilder, x: ir.Value, heads: Size) -> ir.Value:
    batch, kv_heads, *rest = known_shape(x)
    if heads == kv_heads:
        return x
    copies = b.expand(b.Unsqueeze(x, [2]), [batch, kv_heads, heads // kv_heads, *rest])
    return b.reshape(copies, [batch, heads, *rest])


def split_heads(b: BackwardBuilder, x: ir.Value, heads: Size) -> ir.Value:
    """`x` as [batch, heads, tokens, width], which it may be already."""
    if len(shape := known_shape(x)) == 4:
        return x
    return b.transpose(b.reshape(x, [*shape[:2], heads, shape[2] // heads]), [0, 2, 1, 3])


def join_heads(b: BackwardBuilder, y: ir.Value) -> ir.Value:
    batch, heads, tokens, width = known_shape(y)
    return b.reshape(b.transpose(y, [0, 2, 1, 3]), [batch, tokens, heads * width])


@definition("Attention")
def _attention(b: BackwardBuilder, op: Op) -> list[ir.Value]:
    a = Attention(op)
    if op.has(LENGTHS) or (op.has(MASK) and op.shape(MASK)[-1] != a.keys):
        raise NoRule("its keys are padded")
    keys, values = (split_heads(b, op.input(at), a.kv_heads) for at in (KEY, VALUE))
    if op.has(PAST_KEY):
        keys = b.Concat(op.input(PAST_KEY), keys, axis=2)
        values = b.Concat(op.input(PAST_VALUE), values, axis=2)
    seen = _seen(b, a)

    def hide(scores: ir.Value) -> ir.Value:
        if op.has(MASK) and op.dtype(MASK) != ir.DataType.BOOL:
            scores = b.Add(scores, b.cast(op.input(MASK), op.dtype()))
        return scores if seen is None else b.where(seen, scores, float(op.dtype().min))

    y = attend(b, split_heads(b, op.input(QUERY), a.heads), keys, values, op, hide)
    if seen is not None:  # a query that sees no key gives zeros
        y = b.Mul(y, b.ReduceMax(b.cast(seen, op.dtype()), [-1]))
    return [join_heads(b, y) if a.packed else y, keys, values]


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


@gradient("RotaryEmbedding com.microsoft.RotaryEmbedding")
def _rotary_embedding(op: Backward) -> Sequence[ir.Value]:
    """Turn back by the same angles."""
    node, operands = op.node, [op.dy, *op.inputs[1:]]
    sine = 3 if node.domain else 2
    if op.wants(sine - 1) or op.wants(sine):
        raise NoRule("its angles are trained")
    operands[sine] = op.b.Neg(op.input(sine))
    like = [(op.dtype(), op.shape())]
    return op.b.node(op.type, operands, node.attributes, domain=node.domain, like=like)
