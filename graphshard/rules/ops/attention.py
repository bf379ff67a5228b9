"""The standard Attention op. Query heads are (kv)(group), where `kv` counts the heads of keys."""

import math
from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from graphshard.graph.builder import Builder, Operand
from graphshard.graph.op import Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.forms.running_softmax import RunningSoftmax, wide_type
from graphshard.rules.labels import Dim, Label, trailing
from graphshard.rules.local import Local
from graphshard.rules.ops.attention_parts import (
    KEY,
    LENGTHS,
    MASK,
    PAST_KEY,
    PAST_VALUE,
    POSITIONAL,
    VALUE,
    Attention,
    AttentionBlock,
    all_of,
)
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import Shape, Size, product

HEADS = ("kv", "group")
SCORES = 3  # the last result, after the two of the cache


@size_rule("Attention")
def _sizes(op: Op, symbols: Symbols) -> list[Dims]:
    a = Attention(op)
    for index in filter(op.has, (KEY, VALUE, PAST_KEY, PAST_VALUE, LENGTHS)):
        symbols.equate(a.batch, op.shape(index)[0])
    symbols.equate(a.new_keys, op.shape(KEY)[-2])
    if op.has(PAST_VALUE):
        symbols.equate(a.past, op.shape(PAST_VALUE)[2])
    rows = a.batch, a.heads, a.queries
    if op.has(MASK):
        for own, size in zip(op.shape(MASK)[-2::-1], rows[::-1], strict=False):
            symbols.broadcast(size, own)
    result = [a.batch, a.queries, a.heads * a.value_width] if a.packed else [*rows, a.value_width]
    cache = a.batch, a.kv_heads, a.keys
    return [result, [*cache, a.width], [*cache, a.value_width], [*rows, a.keys]]


@rule("Attention")
def _attention(op: Op) -> Rule:
    a = Attention(op)
    # Ranks can share out the keys, unless those also go into a cache or a shorter mask.
    plain = a.gives_only_its_result and (not op.has(MASK) or op.shape(MASK)[-1] == a.keys)
    key = "key" if plain else None
    return describe(a, "query", key, key)


def describe(a: Attention, query: Label, key: Label | None, mask_key: Label | None) -> Rule:
    """The rule of an Attention node, with these labels for its tokens."""
    widths: dict[Label, Size] = {"width": a.width, "value width": a.value_width} if a.packed else {}

    def tensor(heads: tuple[Label, ...], tokens: Dim, width: Label) -> list[Dim]:
        return ["batch", tokens, (*heads, width)] if a.packed else ["batch", heads, tokens, None]

    cache: list[Dim] = ["batch", "kv", None, None]
    mask = None
    if a.op.has(MASK):
        rows = query if a.op.shape(MASK)[-2:-1] == (a.queries,) else None
        mask = trailing(["batch", HEADS, rows, mask_key], a.op.rank(MASK))
    shared = ["key"] if key == "key" else []
    return Rule(
        [
            tensor(HEADS, query, "width"),
            tensor(("kv",), key, "width"),
            tensor(("kv",), key, "value width"),
            *(mask, cache, cache, ["batch"]),
        ],
        [tensor(HEADS, query, "value width"), cache, cache, ["batch", HEADS, query, None]],
        {"batch": a.batch, "kv": a.kv_heads, "group": a.heads // a.kv_heads, **widths},
        reduced=shared,
        crossed=shared,
        whole=[*widths, *([] if _rows_follow_queries(a) else [query])],
        local=partial(_local_form, a),
        flops=2 * (a.width + a.value_width) * (1 if shared else a.keys),
        uncounted=list(widths),
        heads=HEADS,
        queries=[query],
    )


def _rows_follow_queries(a: Attention) -> bool:
    return not a.op.has(MASK) or a.op.shape(MASK)[-2:-1] in ((), (1,), (a.queries,))


def shape_by_head(a: Attention, local: Local) -> Shape:
    """The rank's part of the result, as [batch, heads, queries, width]."""
    heads = local.size("kv") * local.size("group")
    return local.shape()[0], heads, local.shape()[-2], a.value_width


def _local_form(a: Attention, local: Local) -> Sequence[ir.Value | None]:
    if local.axes("key"):
        return [_with_own_keys(a, local)]
    split = [label for label in ("batch", *HEADS, "query") if local.axes(label)]
    return local.results_unless_empty(
        product(map(local.size, split)),
        partial(_kernel, a, local),
        partial(_without_queries, a, local),
    )


def _kernel(a: Attention, local: Local) -> Sequence[ir.Value]:
    inputs: list[Operand] = []
    attributes: dict[str, Size | None] = {}
    if a.op.attribute("q_num_heads") or a.op.attribute("kv_num_heads"):
        kv, group = map(local.loadable_size, HEADS)
        attributes |= {"kv_num_heads": kv, "q_num_heads": kv * group}
    if local.axes("query") and a.window != (None, None):
        inputs = [*local.inputs[:MASK], _mask_with_window(a, local)]
        attributes |= dict.fromkeys(POSITIONAL)
    return local.same(*inputs, **attributes)


def _mask_with_window(a: Attention, local: Local) -> ir.Value:
    """The kernel would count a rank's queries from 0, so their positions go into the mask."""
    b = local.b
    seen = all_of(b, a.in_window(b, local, local.positions("query"), b.Range(0, a.keys, 1)))
    if (mask := a.full_mask(b, local)) is None:
        return seen
    if mask.dtype == ir.DataType.BOOL:
        return b.And(seen, mask)
    shows_scores = a.op.has_result(SCORES)
    return b.where(seen, mask, a.hidden_score(b) if shows_scores else -math.inf)


def _without_queries(a: Attention, local: Local, b: Builder, result: int) -> ir.Value:
    """A result on a rank with nothing to attend, which may still have its part of the cache."""
    if result not in (KEY, VALUE):
        return local.filled(b, result)
    new = a.by_head(b, local.input(result), local.size("kv"), local.result_shape(result)[-1])
    past = PAST_KEY if result == KEY else PAST_VALUE
    joined = b.Concat(local.input(past), new, axis=2) if a.op.has(past) else new
    return b.reshape(joined, local.result_shape(result))


def _with_own_keys(a: Attention, local: Local) -> ir.Value:
    """Ranks exchange the softmax's statistics, and each gives a partial sum of the result."""
    b, shape = local.b, shape_by_head(a, local)
    mask = local.input(MASK) if a.op.has(MASK) else None
    positions = local.positions("query"), local.positions("key")
    block = AttentionBlock(a, local, local.input(KEY), local.input(VALUE), mask, *positions)
    running = RunningSoftmax.start(b, shape, wide_type(a.op.dtype()))
    running = running.absorb(b, block, product(shape[:-1]) * local.size("key"))
    return a.as_result(b, local, running.share(b, local.group("key")).mean_or_zero(b))
