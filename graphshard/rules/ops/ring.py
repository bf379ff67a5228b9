"""Ring attention: queries stay, while blocks of keys and values go round the ranks.

The label `token` is resized, since it stands for both queries and keys, which may differ in number.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.op import NoRule, Op
from graphshard.rules.forms.running_softmax import Block, RunningSoftmax, wide_type
from graphshard.rules.labels import Dim, dims, trailing
from graphshard.rules.local import Local
from graphshard.rules.ops.attention import describe, shape_by_head
from graphshard.rules.ops.attention_parts import KEY, VALUE, Attention, AttentionBlock
from graphshard.rules.rule import Rule
from graphshard.sharding.size import Shape, Size, product, with_length

TOKEN = "token"


class Stop(NamedTuple):
    """The keys and values that a rank holds at one step, and their range among all keys."""

    keys: ir.Value
    values: ir.Value
    start: Size
    length: Size

    def columns(self, b: Builder, x: ir.Value) -> ir.Value:
        return b.Slice(x, [self.start], [self.start + self.length], [-1])


def _go_round(
    local: Local, length: Size, key_dim: int, shape: Shape, block: Callable[[Stop], Block]
) -> RunningSoftmax:
    """Inputs 1 and 2 are `length` keys, along `key_dim`, and values. The result has `shape`."""
    b, group = local.b, local.group(TOKEN)
    (axis,) = group.axes
    sources = [(member + 1) % group.size for member in range(group.size)]

    def pass_on(x: ir.Value, index: int, dim: int, count: Size) -> ir.Value:
        own = local.shape(index)
        return group.permute(x, sources, with_length(own, dim % len(own), count))

    running = RunningSoftmax.start(b, shape, wide_type(local.input().dtype))
    keys, values = local.input(KEY), local.input(VALUE)
    for step in range(group.size):
        owner = (local.me[axis] + step) % group.size if step else local.me[axis]
        start, count = local.extent(TOKEN, length, local.me | {axis: owner})
        if step > 1:
            # Collectives that feed one another run at once, which would pile up all the blocks.
            keys, values = b.Identity(keys), b.Identity(values)
        if step:
            keys, values = pass_on(keys, KEY, key_dim, count), pass_on(values, VALUE, -2, count)
        scores = product(shape[:-1]) * count
        running = running.absorb(b, block(Stop(keys, values, start, count)), scores)
    return running


def fused_ring(op: Op) -> Rule:
    """The rule of a standard Attention node that runs as a ring."""
    a = Attention(op)
    if not a.gives_only_its_result:
        raise NoRule("it also keeps a cache or gives its scores")
    rule = describe(a, TOKEN, TOKEN, None)
    if TOKEN in rule.whole:
        raise NoRule("the rows of its mask may differ in number from its queries")

    def ring(local: Local) -> ir.Value:
        b, mask = local.b, a.full_mask(local.b, local)
        first, count = local.extent(TOKEN, a.queries)
        queries = b.Range(first, first + count, 1)

        def block(stop: Stop) -> Block:
            columns = None if mask is None else stop.columns(b, mask)
            keys = b.Range(stop.start, stop.start + stop.length, 1)
            return AttentionBlock(a, local, stop.keys, stop.values, columns, queries, keys)

        running = _go_round(local, a.keys, -2, shape_by_head(a, local), block)
        return a.as_result(b, local, running.mean_or_zero(b))

    return replace(rule, resized=[TOKEN], local=ring)


class ScoreOp(NamedTuple):
    """An elementwise node that has left the graph."""

    op_type: str
    inputs: Sequence[ir.Value | None]
    attributes: Mapping[str, ir.Attr]
    result: ir.Value


@dataclass(frozen=True)
class Recipe:
    """Attention that is written out: `MatMul(Softmax(steps(MatMul(queries, keys))), values)`."""

    # Queries, transposed keys, values, and whatever else the steps read.
    operands: Sequence[ir.Value]
    product: ir.Value
    steps: Sequence[ScoreOp]
    # Whether probabilities that are NaN become 0.
    guarded: bool


@dataclass(frozen=True)
class _RecipeBlock:
    recipe: Recipe
    local: Local
    stop: Stop
    by_key: Sequence[int]  # the operands of steps that have a column for each key

    def scores(self, b: Builder) -> ir.Value:
        recipe, local = self.recipe, self.local
        known: dict[ir.Value | None, ir.Value] = {
            value: self.stop.columns(b, local.input(at)) if at in self.by_key else local.input(at)
            for at, value in enumerate(recipe.operands)
            if at > VALUE
        }
        scores = known[recipe.product] = b.MatMul(local.input(), self.stop.keys)
        for step in recipe.steps:
            (scores,) = b.node(step.op_type, list(map(known.get, step.inputs)), step.attributes)
            known[step.result] = scores
        return b.cast(scores, wide_type(local.input().dtype))

    def weigh(self, b: Builder, weights: ir.Value) -> ir.Value:
        return b.MatMul(weights, b.cast(self.stop.values, weights.dtype))


def written_ring(recipe: Recipe, shapes: Sequence[Shape], result: Shape) -> Rule:
    """The rule of one node that stands for a recipe, whose operands have `shapes`."""
    queries, keys, batch = result[-2], shapes[KEY][-1], dims(len(result) - 2)
    ends: list[list[Dim]] = [[TOKEN, None], [None, TOKEN], [TOKEN, None]]
    by_key = []
    for at, shape in enumerate(shapes[VALUE + 1 :], start=VALUE + 1):
        rows, columns = (1, 1, *shape)[-2:]
        if rows not in (1, queries) or columns not in (1, keys):
            raise NoRule(f"{recipe.operands[at].name!r} may or may not broadcast over its tokens")
        ends.append([None if rows == 1 else TOKEN, None])
        by_key += [] if columns == 1 else [at]

    def ring(local: Local) -> ir.Value:
        b, shape = local.b, local.result_shape()
        running = _go_round(
            local, keys, -1, shape, lambda s: _RecipeBlock(recipe, local, s, by_key)
        )
        mean = running.mean(b)
        if recipe.guarded:  # a total of 0 or NaN makes each probability NaN
            mean = b.where(b.Greater(running.total, b.number(0, mean)), mean, 0)
        return b.cast(mean, local.input(VALUE).dtype)

    return Rule(
        [trailing([*batch, *end], len(shape)) for end, shape in zip(ends, shapes, strict=True)],
        [[*batch, TOKEN, None]],
        resized=[TOKEN],
        local=ring,
        flops=2 * keys * (shapes[KEY][-2] + result[-1]),
    )
