"""onnxruntime's fused attention ops and products, as its CPU kernels compute them.

Masks are added to the scores, in float32, so that they cost the backward pass nothing.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from graphshard.autodiff.backward import BackwardBuilder, definition, known_shape
from graphshard.autodiff.rules.attention import attend, join_heads, split_heads
from graphshard.graph.builder import Operand
from graphshard.graph.op import NoRule, Op
from graphshard.rules.contrib import grouped_attention as gqa
from graphshard.rules.contrib.attention import head_count
from graphshard.rules.contrib.layers import matmul_order
from graphshard.sharding.size import Size

_HIDDEN = np.array(np.finfo(np.float32).min)
_SEEN = np.zeros((), np.float32)


@definition("com.microsoft.FusedMatMul")
def _fused_matmul(b: BackwardBuilder, op: Op) -> list[ir.Value]:
    sides = (b.transpose(op.input(at), matmul_order(op, side)) for at, side in enumerate("AB"))
    return [b.scale(b.MatMul(*sides), op.attribute("alpha", 1.0))]


@definition("com.microsoft.GroupQueryAttention")
def _group_query_attention(b: BackwardBuilder, op: Op) -> list[ir.Value]:
    """A first prompt, padded on the right. A padded query sees the row's real keys."""
    _refuse_inputs(op, past_key=gqa.PAST_KEY, query_seqlens=gqa.QUERY_LENGTHS)
    _refuse_attributes(op, "kv_cache_bit_width", "sliding_window_cache")
    _refuse_attributes(op, "k_quant_type", "v_quant_type", usual="NONE")
    tokens, heads, kv_heads = op.shape()[1], head_count(op), head_count(op, "kv_num_heads")
    queries, keys, values = gqa.unpack_heads(b, op)
    for length in op.sizes(gqa.TOTAL)[0], known_shape(keys)[1]:
        b.program.symbols.equate(tokens, length, always=True)
    queries = _rotate(b, op, _normalize(b, op, queries, gqa.QUERY_NORM), heads)
    keys = _rotate(b, op, _normalize(b, op, keys, gqa.KEY_NORM), kv_heads)

    own, other = b.positions(tokens, 0, 2), b.positions(tokens)
    seen = b.LessOrEqual(other, _by_row(b, op, op.input(gqa.LENGTHS)))
    if op.attribute("causal", 1):
        seen = b.And(seen, b.LessOrEqual(other, own))
    if (window := op.attribute("local_window_size", -1)) >= 0:
        seen = b.And(seen, b.Greater(other, b.Sub(own, window)))
    sink: ir.Value | float | None = 0.0 if op.attribute("smooth_softmax") == 1 else None
    if op.has(gqa.SINK):
        sink = b.along(b.widen(op.input(gqa.SINK)), 1, 4)
    hide = _adding(b, op, gqa.BIAS, b.Where(seen, _SEEN, _HIDDEN))
    keys, values = (split_heads(b, x, kv_heads) for x in (keys, values))
    y = attend(b, split_heads(b, queries, heads), keys, values, op, hide, sink)
    if window >= 0:  # a query whose window holds only padding gives zeros, or is not read
        y = b.Mul(y, b.ReduceMax(b.cast(seen, y.dtype), [-1]))
    return [join_heads(b, y)]


def _normalize(b: BackwardBuilder, op: Op, x: ir.Value, at: int) -> ir.Value:
    if not op.has(at):
        return x
    name = "q_norm_epsilon" if at == gqa.QUERY_NORM else "k_norm_epsilon"
    epsilon = op.attribute(name, op.attribute("qk_norm_epsilon", 1e-6))
    shape, (width,) = known_shape(x), op.shape(at)
    by_head = b.reshape(x, [*shape[:2], shape[2] // width, width])
    return b.reshape(b.SimplifiedLayerNormalization(by_head, op.input(at), epsilon=epsilon), shape)


def _rotate(b: BackwardBuilder, op: Op, x: ir.Value, heads: int) -> ir.Value:
    if not op.attribute("do_rotary"):
        return x
    positions = b.positions(op.shape()[1])
    if op.has(gqa.POSITIONS):  # the kernel counts every row from the very first position
        first = b.Gather(b.Reshape(op.input(gqa.POSITIONS), [-1]), 0)
        positions = b.Add(positions, first)
    tables = [b.Gather(op.input(at), positions) for at in (gqa.COSINES, gqa.SINES)]
    if not isinstance(pairs := op.shape(gqa.COSINES)[1], int):
        raise NoRule("the width of its cos_cache is known only at run time")
    attributes = {
        "interleaved": op.attribute("rotary_interleaved", 0),
        "num_heads": heads,
        "rotary_embedding_dim": 2 * pairs,
    }
    like = [(x.dtype, known_shape(x))]
    operands: list[Operand] = [x, np.zeros(1, np.int64), *tables]
    return b.node("RotaryEmbedding", operands, attributes, domain=op.node.domain, like=like)[0]


@definition("com.microsoft.Attention")
def _projected_attention(b: BackwardBuilder, op: Op) -> list[ir.Value]:
    _refuse_attributes(op, "do_rotary", "past_present_share_buffer")
    packed = b.MatMul(op.input(), op.input(1))
    packed = b.Add(packed, op.input(2)) if op.has(2) else packed
    widths = op.attribute("qkv_hidden_sizes") or [op.shape(1)[1] // 3] * 3
    parts = b.node("Split", [packed, widths], {"axis": -1}, results=3)
    pasts = [b.Gather(op.input(4), at) for at in (0, 1)] if op.has(4) else []
    return [_multi_head(b, op, parts, pasts, mask=3)]


@definition("com.microsoft.MultiHeadAttention")
def _multi_head_attention(b: BackwardBuilder, op: Op) -> list[ir.Value]:
    if not op.has(2):
        raise NoRule("its keys and values are packed")
    parts = [op.input(at) for at in range(3)]
    if op.has(3):
        widths = [op.shape()[2], op.shape()[2], op.result_shape()[2]]
        biases = b.node("Split", [op.input(3), widths], results=3)
        # Keys and values that come by head have had their bias.
        parts = [b.Add(x, biases[at]) if op.rank(at) == 3 else x for at, x in enumerate(parts)]
    if op.has(6) and op.rank(1) == 4:
        raise NoRule("it has both a past and keys by head")
    return [_multi_head(b, op, parts, [op.input(at) for at in (6, 7) if op.has(at)], mask=4)]


def _multi_head(
    b: BackwardBuilder, op: Op, parts: Sequence[ir.Value], pasts: Sequence[ir.Value], mask: int
) -> ir.Value:
    queries, keys, values = (split_heads(b, x, head_count(op)) for x in parts)
    before: Size = 0
    if pasts:
        before = known_shape(pasts[0])[2]
        keys, values = b.Concat(pasts[0], keys, axis=2), b.Concat(pasts[1], values, axis=2)
    tokens, count = op.shape()[1], known_shape(keys)[2]
    bias = None
    if (seen := _unmasked(b, op, mask, count)) is not None:
        bias = b.Where(seen, _SEEN, np.array(op.attribute("mask_filter_value", -1e4), np.float32))
    if op.attribute("unidirectional"):
        # The kernel masks nothing for a lone query, whatever the number of keys.
        last = b.Add(b.positions(tokens, 0, 2), before)
        if count != before + tokens:
            last = b.Where(b.Equal(tokens, 1), count, last)
        bias = b.Where(b.LessOrEqual(b.positions(count), last), bias or _SEEN, _HIDDEN)
    return join_heads(b, attend(b, queries, keys, values, op, _adding(b, op, 5, bias)))


def _unmasked(b: BackwardBuilder, op: Op, at: int, keys: Size) -> ir.Value | None:
    """Which keys a mask leaves: it holds lengths, ends and then starts, or a flag a key."""
    if not op.has(at) or op.shape(at)[1:] == (1,):
        return None
    mask, shape, batch = op.input(at), op.shape(at), op.shape()[0]
    if len(shape) in (2, 3):
        flags = b.Greater(mask, b.number(0, mask))
        return b.Unsqueeze(flags, [1] if len(shape) == 3 else [1, 2])
    if shape not in ((batch,), (2 * batch,), (3 * batch + 2,)):
        raise NoRule(f"its mask has the shape {list(shape)}")

    def bound(start: Size) -> ir.Value:
        if shape == (batch,):
            return _by_row(b, op, mask)
        return _by_row(b, op, b.shaped([batch], "Slice", mask, [start], [start + batch]))

    seen = b.Less(b.positions(keys), bound(0))
    if shape == (2 * batch,):
        seen = b.And(seen, b.GreaterOrEqual(b.positions(keys), bound(batch)))
    return seen


def _by_row(b: BackwardBuilder, op: Op, numbers: ir.Value) -> ir.Value:
    return b.reshape(b.cast(numbers, ir.DataType.INT64), [op.shape()[0], 1, 1, 1])


def _adding(
    b: BackwardBuilder, op: Op, bias: int, mask: ir.Value | None
) -> Callable[[ir.Value], ir.Value]:
    terms = [*filter(None, [mask]), *([b.widen(op.input(bias))] if op.has(bias) else [])]
    return lambda scores: b.Add(b.widen(scores), reduce(b.Add, terms)) if terms else scores


def _refuse_inputs(op: Op, **positions: int) -> None:
    for name, at in positions.items():
        if op.has(at):
            raise NoRule(f"it has the input {name}")


def _refuse_attributes(op: Op, *names: str, usual: object = 0) -> None:
    for name in names:
        if op.attribute(name, usual) != usual:
            raise NoRule(f"it has the attribute {name}")
