"""The standard Attention op taken apart: its sizes, its masks, and its work on a block of keys."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import known_shape
from graphshard.graph.op import NoRule, Op
from graphshard.rules.forms.running_softmax import wide_type
from graphshard.rules.local import Local
from graphshard.sharding.size import Shape, Size

QUERY, KEY, VALUE, MASK, PAST_KEY, PAST_VALUE, LENGTHS = range(7)
POSITIONAL = ("is_causal", "left_window_size", "right_window_size")
_LAST_KERNEL_OPSET = 24  # onnxruntime runs later versions, and doubles, as ONNX's function


class Attention:
    """The global sizes of an Attention node."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.packed = op.rank() == 3  # heads and their width share the last dimension
        self.batch, self.heads, self.queries, self.width = self._unpack(QUERY, "q_num_heads")
        _, self.kv_heads, self.new_keys, self.value_width = self._unpack(VALUE, "kv_num_heads")
        self.past = op.shape(PAST_KEY)[2] if op.has(PAST_KEY) else 0
        self.keys = self.past + self.new_keys

    def _unpack(self, index: int, attribute: str) -> Shape:
        shape, heads = self.op.shape(index), self.op.attribute(attribute)
        if len(shape) == 4:
            return shape
        if len(shape) != 3 or not heads:
            raise NoRule("its number of heads is unknown")
        return shape[0], heads, shape[1], shape[2] // heads

    @property
    def gives_only_its_result(self) -> bool:
        return not self.op.has(PAST_KEY) and not any(map(self.op.has_result, (1, 2, 3)))

    @property
    def window(self) -> tuple[int | None, int | None]:
        """How many keys before and after its own position a query sees; None for all."""
        causal, before, after = (self.op.attribute(name, -1) for name in POSITIONAL)
        return before if before >= 0 else None, 0 if causal > 0 else after if after >= 0 else None

    def hidden_score(self, b: Builder) -> float:
        """The bias at which a key counts as hidden. A query with only such keys gives zeros."""
        dtype = self.op.dtype()
        has_kernel = dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
        if has_kernel and b.program.model.opset_imports[""] <= _LAST_KERNEL_OPSET:
            return float(np.finfo(dtype.numpy()).min)
        return -np.inf

    def full_mask(self, b: Builder, local: Local) -> ir.Value | None:
        """The rank's mask. One that is shorter than the keys hides the rest."""
        if not self.op.has(MASK):
            return None
        mask, missing = local.input(MASK), self.keys - self.op.shape(MASK)[-1]
        if missing == 0:
            return mask
        hidden = 0 if mask.dtype == ir.DataType.BOOL else -np.inf
        return b.Concat(
            mask, b.full([*local.shape(MASK)[:-1], missing], hidden, mask.dtype), axis=-1
        )

    def in_window(
        self, b: Builder, local: Local, queries: ir.Value, keys: ir.Value
    ) -> list[ir.Value]:
        """Conditions for the queries at these global positions to see the keys at those."""
        own = b.Unsqueeze(queries, [1])
        if self.op.has(LENGTHS) and not self.op.has(PAST_KEY):
            own = b.Add(own, b.Sub(_lengths(b, local), self.queries))
        else:
            own = b.Add(own, self.past)
        before, after = self.window
        return [
            *([] if before is None else [b.GreaterOrEqual(keys, b.Sub(own, before))]),
            *([] if after is None else [b.LessOrEqual(keys, b.Add(own, after))]),
        ]

    def by_head(self, b: Builder, x: ir.Value, heads: Size, width: Size) -> ir.Value:
        """A shard of the queries, keys or values as [batch, heads, tokens, width]."""
        if not self.packed:
            return x
        return b.Transpose(b.reshape(x, [*known_shape(x)[:2], heads, width]), perm=[0, 2, 1, 3])

    def as_result(self, b: Builder, local: Local, y: ir.Value) -> ir.Value:
        if self.packed:
            y = b.reshape(b.Transpose(y, perm=[0, 2, 1, 3]), local.result_shape())
        return b.cast(y, self.op.dtype())


@dataclass(frozen=True)
class AttentionBlock:
    """Some keys and values of an Attention node, with their columns of the mask."""

    attention: Attention
    local: Local
    keys: ir.Value
    values: ir.Value
    mask: ir.Value | None
    query_positions: ir.Value
    key_positions: ir.Value

    def scores(self, b: Builder) -> ir.Value:
        attention, op = self.attention, self.attention.op
        queries = self._wide(b, self.local.input(QUERY), attention.width, self.local.size("group"))
        if (scale := op.attribute("scale")) is None:
            queries = b.Div(queries, b.Sqrt(b.number(attention.width, queries)))
        else:
            queries = b.Mul(queries, b.number(scale, queries))
        keys = b.Transpose(self._wide(b, self.keys, attention.width), perm=[0, 1, 3, 2])
        scores = self._grouped_product(b, queries, keys)
        if (softcap := op.attribute("softcap", 0)) > 0:
            cap = b.number(softcap, scores)
            scores = b.Mul(b.Tanh(b.Div(scores, cap)), cap)
        return self._hide(b, scores)

    def weigh(self, b: Builder, weights: ir.Value) -> ir.Value:
        values = self._wide(b, self.values, self.attention.value_width)
        return self._grouped_product(b, weights, values)

    def _hide(self, b: Builder, scores: ir.Value) -> ir.Value:
        attention, mask = self.attention, self.mask
        seen = attention.in_window(b, self.local, self.query_positions, self.key_positions)
        if attention.op.has(LENGTHS):
            seen.append(b.Less(self.key_positions, _lengths(b, self.local)))
        if mask is not None and mask.dtype == ir.DataType.BOOL:
            seen.append(mask)
        elif mask is not None:
            bias = b.cast(mask, scores.dtype)
            hidden = b.LessOrEqual(bias, b.number(attention.hidden_score(b), bias))
            scores = b.Add(scores, b.Where(hidden, b.number(-np.inf, bias), bias))
        return b.where(all_of(b, seen), scores, -np.inf) if seen else scores

    def _wide(self, b: Builder, x: ir.Value, width: Size, group: Size = 1) -> ir.Value:
        x = self.attention.by_head(b, x, self.local.size("kv") * group, width)
        return b.cast(x, wide_type(self.attention.op.dtype()))

    def _grouped_product(self, b: Builder, left: ir.Value, right: ir.Value) -> ir.Value:
        """The heads of a group are stacked as rows, so keys and values need no copies."""
        batch, heads, rows, inner = known_shape(left)
        kv, group = self.local.size("kv"), self.local.size("group")
        stacked = b.MatMul(b.reshape(left, [batch, kv, group * rows, inner]), right)
        return b.reshape(stacked, [batch, heads, rows, known_shape(right)[-1]])


def all_of(b: Builder, conditions: list[ir.Value]) -> ir.Value:
    first, *others = conditions
    return b.And(first, all_of(b, others)) if others else first


def _lengths(b: Builder, local: Local) -> ir.Value:
    return b.Unsqueeze(local.input(LENGTHS), [1, 2, 3])
