"""onnxruntime's GroupQueryAttention. Query heads are (kv)(group), and the cache is split by kv."""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import set_shape, shape_of
from graphshard.graph.op import Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.contrib.attention import head_count, tie, tie_bias
from graphshard.rules.labels import Dim, Label, Labels
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import Size, maximum, product

KEY, VALUE, PAST_KEY, PAST_VALUE, LENGTHS, TOTAL, COSINES, SINES, POSITIONS = range(1, 10)
BIAS, SINK, KEY_SCALE, VALUE_SCALE, QUERY_NORM, KEY_NORM, QUERY_LENGTHS = range(10, 17)
SCORES = 3  # the last result, after the two of the cache
_HEADS = ("kv", "group")


def head_width(op: Op) -> Size:
    packed = 0 if op.has(KEY) else 2 * head_count(op, "kv_num_heads")
    return op.shape()[2] // (head_count(op) + packed)


def unpack_heads(b: Builder, op: Op) -> Sequence[ir.Value]:
    """The queries, keys and values, which the first input may hold side by side."""
    if op.has(KEY):
        return [op.input(at) for at in (0, KEY, VALUE)]
    counts = [head_count(op), *[head_count(op, "kv_num_heads")] * 2]
    lengths = [count * head_width(op) for count in counts]
    return b.node("Split", [op.input(), lengths], {"axis": -1}, results=3)


@size_rule("com.microsoft.GroupQueryAttention")
def _sizes(op: Op, symbols: Symbols) -> list[Dims]:
    (batch, tokens, _), width = op.shape(), head_width(op)
    heads, kv_heads = head_count(op), head_count(op, "kv_num_heads")
    tie(op, symbols, batch, 0, KEY, VALUE, PAST_KEY, PAST_VALUE, LENGTHS, POSITIONS, QUERY_LENGTHS)
    tie(op, symbols, kv_heads, 1, PAST_KEY, PAST_VALUE)
    tie_bias(op, symbols, BIAS, heads)
    for result in op.outputs:
        result.type = result.type or op.input().type
    (total,) = op.contents(TOTAL).flat
    length, stored_width = total, width
    if op.has(PAST_KEY):
        # The past may be a buffer with room to spare, which the present then shares.
        _, _, room, stored_width = op.shape(PAST_KEY)
        if op.attribute("sliding_window_cache"):
            length = room
        elif total is not None:
            length = maximum(room, total)
        if not op.attribute("kv_cache_bit_width"):
            tie(op, symbols, stored_width := width, 3, PAST_KEY, PAST_VALUE)
    cache = [batch, kv_heads, length, stored_width]
    return [[batch, tokens, heads * width], cache, cache, [batch, heads, tokens, total]]


@rule("com.microsoft.GroupQueryAttention")
def _group_query_attention(op: Op) -> Rule:
    heads, kv_heads, width = head_count(op), head_count(op, "kv_num_heads"), head_width(op)
    result: Labels = ["batch", "query", (*_HEADS, "width")]
    cache: Labels = ["batch", "kv", None, None]
    scores: Labels = ["batch", _HEADS, "query", None]
    operands: dict[int, Labels] = {
        0: result if op.has(KEY) else ["batch", "query", None],
        **dict.fromkeys((KEY, VALUE), ("batch", None, ("kv", "width"))),
        **dict.fromkeys((PAST_KEY, PAST_VALUE), cache),
        BIAS: scores,
        SINK: [_HEADS],
    }
    for at in filter(op.has, (LENGTHS, POSITIONS, QUERY_LENGTHS)):
        operands[at] = ["batch", *[None] * op.rank(at)][: op.rank(at)]
    for at in filter(op.has, (KEY_SCALE, VALUE_SCALE)):
        operands[at] = _scale_labels(op, at)
    return Rule(
        [operands.get(at) for at in range(len(op.inputs))],
        [result, cache, cache, scores],
        {"batch": op.shape()[0], "kv": kv_heads, "group": heads // kv_heads, "width": width},
        whole=_whole_labels(op),
        local=lambda local: _local_form(op, local),
        flops=4 * width * op.sizes(TOTAL)[0],
        uncounted=["width"],
        heads=_HEADS,
        queries=["query"],
    )


def _scale_labels(op: Op, at: int) -> Labels:
    """The kernel reads one scale, or (kv)(width) of them in a row, whatever their shape."""
    shape, kv_heads, width = op.shape(at), head_count(op, "kv_num_heads"), head_width(op)
    first = next((dim for dim, size in enumerate(shape) if size != 1), None)
    if first is None or kv_heads == 1:
        return [None] * len(shape)
    forms: dict[Size, Dim] = {kv_heads: "kv", kv_heads * width: ("kv", "width")}
    if product(shape) != kv_heads * width or shape[first] not in forms:
        return None
    return [forms[size] if dim == first else None for dim, size in enumerate(shape)]


def _whole_labels(op: Op) -> list[Label]:
    scales = filter(op.has, (KEY_SCALE, VALUE_SCALE))
    odd_scales = any(_scale_labels(op, at) is None for at in scales)
    by_query_head = (
        op.has(SINK) or op.has_result(SCORES) or (op.has(BIAS) and op.shape(BIAS)[1] != 1)
    )
    whole = {
        "query": True,
        "width": True,
        "kv": not op.has(KEY) or odd_scales,
        "group": not op.has(KEY) or by_query_head,
        # In a first prompt, the kernel starts every sample at the first one's position.
        "batch": op.has(POSITIONS),
    }
    return [label for label, is_whole in whole.items() if is_whole]


def _local_form(op: Op, local: Local) -> Sequence[ir.Value | None]:
    kv_heads, group = map(local.loadable_size, _HEADS)

    def attend() -> list[ir.Value]:
        # A rank with none of a group's heads still needs the cache: it runs a head of zeros.
        b, own = local.b, local.result_shape()[2]
        spare = (group - local.size("group")) * kv_heads * head_width(op)
        query = local.input() if spare == 0 else b.Pad(local.input(), [0, 0, 0, 0, 0, spare])
        made = list(local.same(query, num_heads=kv_heads * group, kv_num_heads=kv_heads))
        if spare != 0:
            set_shape(made[0], shape_of(query))
            made[0] = b.Slice(made[0], [0], [own], [2])
        return made

    # On an empty batch the kernel kills its process.
    share = (local.size("batch") if local.axes("batch") else 1) * local.size("kv")
    return local.results_unless_empty(share, attend)
