"""onnxruntime's fused attention ops. A rank runs the same kernel, with its own count of heads."""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.graph.op import NoRule, Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.labels import Dim, Label, Labels
from graphshard.rules.local import Local
from graphshard.rules.result_sizes import sized_rule
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import Size

_HEAD = ("head", "width")
_CACHE: list[Dim] = ["batch", "head", None, None]


def head_count(op: Op, name: str = "num_heads") -> int:
    if not isinstance(count := op.attribute(name), int) or count < 1:
        raise NoRule(f"it has no {name}")
    return count


def tie(op: Op, symbols: Symbols, size: Size, dim: int, *positions: int) -> None:
    """Equate `size` with a dimension of those of some inputs that are given, unless that is 1."""
    for at in filter(op.has, positions):
        if dim < op.rank(at) and op.shape(at)[dim] != 1:
            symbols.equate(size, op.shape(at)[dim])


def tie_bias(op: Op, symbols: Symbols, at: int, heads: int) -> None:
    """An attention bias is [batch or 1, heads or 1, queries, keys]."""
    if op.has(at):
        for own, size in zip(op.shape(at), (op.shape()[0], heads), strict=False):
            symbols.broadcast(size, own)
        tie(op, symbols, op.shape()[1], 2, at)


def _tie_mask(op: Op, symbols: Symbols, at: int) -> None:
    if op.has(at) and op.rank(at) > 1:
        tie(op, symbols, op.shape()[0], 0, at)
    if op.has(at) and op.rank(at) == 3:
        tie(op, symbols, op.shape()[1], 1, at)


def _mask(op: Op, at: int) -> Labels:
    """Lengths, ends and then starts, or a flag a key. Any other form keeps the batch whole."""
    if not op.has(at):
        return None
    if op.rank(at) == 1:
        return [("bound", "batch") if op.shape(at)[0] == 2 * op.shape()[0] else "batch"]
    return ["batch", "query", None] if op.rank(at) == 3 else ["batch", *[None] * (op.rank(at) - 1)]


def _packed_widths(op: Op) -> list[Size]:
    hidden = op.attribute("qkv_hidden_sizes") or [op.shape(1)[1] // 3] * 3
    return [size // head_count(op) for size in hidden]


def _packed_keys(op: Op) -> Size:
    if not op.has(4):
        return op.shape()[1]
    return op.shape(4)[3] + (0 if op.attribute("past_present_share_buffer") else op.shape()[1])


@size_rule("com.microsoft.Attention")
def _attention_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    (batch, tokens, depth), heads, widths = op.shape(), head_count(op), _packed_widths(op)
    symbols.equate(depth, op.shape(1)[0])
    _tie_mask(op, symbols, 3)
    for dim, size in (1, batch), (2, heads), (4, widths[0]):
        tie(op, symbols, size, dim, 4)
    tie_bias(op, symbols, 5, heads)
    return [[batch, tokens, heads * widths[2]], [2, batch, heads, _packed_keys(op), widths[0]]]


@rule("com.microsoft.Attention")
def _attention(op: Op) -> Rule:
    """The projection of queries, keys and values is inside."""
    heads, (width, _, value_width) = head_count(op), _packed_widths(op)
    packed = ("part", *_HEAD) if width == value_width else None
    projection = 2 * op.shape()[2] * (2 * width + value_width)

    def with_own_heads(local: Local) -> Sequence[ir.Value]:
        if not local.axes("head"):
            return local.same()
        weight = local.input(1)
        if local.size("head", {axis: size - 1 for axis, size in local.mesh.items()}) == 0:
            # An empty weight fails as the model loads, even where the kernel never runs.
            spare = (local.loadable_size("head") - local.size("head")) * 3 * width
            weight = local.b.Pad(weight, [0, 0, 0, spare])
        return local.same(
            local.input(), weight, num_heads=local.loadable_size("head"), qkv_hidden_sizes=None
        )

    return Rule(
        [
            *(["batch", "query", "depth"], ["depth", packed], [packed], _mask(op, 3)),
            *([None, *_CACHE], ["batch", "head", "query", None]),
        ],
        [["batch", "query", _HEAD], [None, *_CACHE]],
        {"head": heads, "width": value_width, "part": 3},
        whole=["query", "depth", "width", "part", "bound", *([] if packed else ["head"])],
        local=with_own_heads,
        fragile=True,
        flops=projection + 2 * (width + value_width) * _packed_keys(op),
        uncounted=["depth", "width", "part", "bound"],
        heads=["head"],
        queries=["query"],
    )


def _multi_head(op: Op) -> tuple[Size, Size, Size]:
    """The width of a query's head, that of a value's, and the number of keys."""
    heads, query = head_count(op), op.shape()
    width = query[-1] // heads if len(query) == 3 else query[-1]
    value_width = width if not op.has(2) else op.shape(2)[-1] // (heads if op.rank(2) == 3 else 1)
    new = op.shape(1)[2 if op.rank(1) == 4 else 1] if op.has(1) else query[1]
    return width, value_width, new + (op.shape(6)[2] if op.has(6) else 0)


@size_rule("com.microsoft.MultiHeadAttention")
def _multi_head_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    (batch, tokens, *_), heads = op.shape(), head_count(op)
    width, value_width, keys = _multi_head(op)
    tie(op, symbols, batch, 0, 1, 2, 6, 7)
    tie(op, symbols, heads, 1, 6, 7)
    _tie_mask(op, symbols, 4)
    tie_bias(op, symbols, 5, heads)
    return [
        [batch, tokens, heads * value_width],
        [batch, heads, keys, width],
        [batch, heads, keys, value_width],
        [batch, heads, tokens, keys],
    ]


@rule("com.microsoft.MultiHeadAttention")
def _multi_head_attention(op: Op) -> Rule:
    width, value_width, keys = _multi_head(op)
    of_values = "width" if width == value_width else "value width"

    def tensor(at: int, tokens: Dim, last: Label) -> Labels:
        forms: dict[int, Labels] = {
            3: ["batch", tokens, ("head", last)],
            4: _CACHE,
            5: ["batch", tokens, "head", None, None],
        }
        return forms.get(op.rank(at)) if op.has(at) else None

    bias = [("part", *_HEAD)] if width == value_width else None
    whole = ["width", "value width", "part", "bound"]
    whole += ["head"] * (op.has(3) and bias is None)
    # A rank with no queries skips the kernel, and so would lack the cache.
    has_cache = op.has(6) or op.has_result(1)
    whole += ["query"] * bool(op.attribute("unidirectional") or has_cache or not op.has(1))
    scores: Labels = ["batch", "head", "query", None]
    return Rule(
        [
            *(tensor(0, "query", "width"), tensor(1, None, "width"), tensor(2, None, of_values)),
            *(bias, _mask(op, 4), scores, _CACHE, _CACHE),
        ],
        [["batch", "query", ("head", of_values)], _CACHE, _CACHE, scores],
        {"head": head_count(op), "width": width, of_values: value_width, "part": 3},
        whole=whole,
        local=lambda local: local.same(num_heads=local.loadable_size("head")),
        fragile=True,
        flops=2 * (width + value_width) * keys,
        uncounted=["width", "value width", "part", "bound"],
        heads=["head"],
        queries=["query"],
    )


@sized_rule("com.microsoft.RotaryEmbedding")
def _rotary_embedding(op: Op) -> Rule:
    if op.attribute("is_packed_batching"):
        raise NoRule("its batch is packed")
    x: list[Dim] = ["batch", "head", "token", "width"]
    sizes: dict[Label, Size] = {}
    if op.rank() == 3:
        x = ["batch", "token", _HEAD]
        counted = op.attribute("rotary_embedding_dim") or op.attribute("num_heads")
        sizes = {"head": head_count(op)} if counted else {"width": 2 * op.shape(2)[1]}
    each = op.rank(1) == 2  # otherwise, one position gives the first token's

    def with_own_heads(local: Local) -> Sequence[ir.Value]:
        return local.same(
            num_heads=local.loadable_size("head") if op.attribute("num_heads") else None
        )

    return Rule(
        [x, ["batch", "token"] if each else None],
        [x],
        sizes,
        whole=["width"] if each else ["width", "token"],
        local=with_own_heads,
        fragile=True,
    )
