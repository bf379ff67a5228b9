"""Ring attention: queries stay, while blocks of keys and values go round the ranks.

The label `token` is resized, since it stands for both queries and keys, which may differ in number.
"""

from __future__ import annotations

import abc
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import known_shape, shape_of
from graphshard.graph.op import NoRule, Op
from graphshard.rules.forms.running_softmax import Block, RunningSoftmax, wide_type
from graphshard.rules.labels import Dim, dims, trailing
from graphshard.rules.local import Local
from graphshard.rules.ops.attention import HEADS, describe, shape_by_head
from graphshard.rules.ops.attention_parts import KEY, MASK, VALUE, Attention, AttentionBlock
from graphshard.rules.rule import Rule
from graphshard.sharding.size import Shape, Size, product, with_length

TOKEN = "token"


class Stop(NamedTuple):
    """The range, among all keys, of those that a rank holds at one step."""

    start: Size
    length: Size


class RingInput(NamedTuple):
    """An operand of a ring, and the model's node that read it."""

    reader: ir.Node
    value: ir.Value | None


class Ring(abc.ABC):
    """An attention that can be taken a block at a time. Queries, keys and values come first."""

    #: The labels of the operands and the result, and the flops.
    labelled: Rule
    #: The labels of a tensor with one number for each query of each head.
    column: Sequence[Dim]
    column_shape: Shape
    keys: Size
    key_dim: int
    #: The other operands that have a column for each key.
    by_key: Collection[int]

    @abc.abstractmethod
    def block(self, b: Builder, local: Local, stop: Stop) -> Block:
        """`local` has the operands at that stop."""

    @abc.abstractmethod
    def shape(self, local: Local) -> Shape:
        """That of the rank's part of the result, with a row for each query of each head."""

    @abc.abstractmethod
    def result(self, local: Local, running: RunningSoftmax) -> ir.Value: ...

    def by_head(self, b: Builder, local: Local, y: ir.Value) -> ir.Value:
        """A tensor like the result, with a row for each query of each head."""
        return y

    def operands(self, local: Local) -> list[ir.Value | None]:
        return list(local.inputs)

    def rule(self, *, statistics: bool = False) -> Rule:
        """With `statistics`, each query's peak and total follow the result."""
        results = [self.labelled.results[0], *[self.column] * 2 * statistics]
        return replace(self.labelled, results=results, resized=[TOKEN], local=self._go_round)

    def stop(self, local: Local, step: int) -> Stop:
        group = local.group(TOKEN)
        (axis,) = group.axes
        owner = (local.me[axis] + step) % group.size if step % group.size else local.me[axis]
        return Stop(*local.extent(TOKEN, self.keys, local.me | {axis: owner}))

    def pass_on(self, local: Local, x: ir.Value, position: int, stop: Stop) -> ir.Value:
        """The next rank's `x`, which is like the keys or the values at `stop`."""
        group, shape = local.group(TOKEN), known_shape(x)
        sources = [(member + 1) % group.size for member in range(group.size)]
        dim = len(shape) + (self.key_dim if position == KEY else -2)
        return group.permute(x, sources, with_length(shape, dim, stop.length))

    def at(
        self, b: Builder, local: Local, operands: Sequence[ir.Value | None], stop: Stop
    ) -> Local:
        """`local` with `operands`, of which those with a column for each key are cut to `stop`."""
        view = copy(local)
        view.inputs = list(operands)
        for position in self.by_key:
            x, end = view.input(position), stop.start + stop.length
            like = [(x.dtype, (*known_shape(x)[:-1], stop.length))]
            (view.inputs[position],) = b.node("Slice", [x, [stop.start], [end], [-1]], like=like)
        return view

    def _go_round(self, local: Local) -> list[ir.Value]:
        b, shape, operands = local.b, self.shape(local), self.operands(local)
        running = RunningSoftmax.start(b, shape, wide_type(local.input().dtype))
        held = {at: local.input(at) for at in (KEY, VALUE)}
        for step in range(local.group(TOKEN).size):
            stop = self.stop(local, step)
            if step > 1:
                # Collectives that feed one another run at once, which would pile up all the blocks.
                held = {at: b.Identity(x) for at, x in held.items()}
            if step:
                held = {at: self.pass_on(local, x, at, stop) for at, x in held.items()}
            operands[KEY], operands[VALUE] = held.values()
            block = self.block(b, self.at(b, local, operands, stop), stop)
            running = running.absorb(b, block, product(shape[:-1]) * stop.length)
        return [self.result(local, running), running.peak, running.total]


class FusedRing(Ring):
    """A standard Attention node."""

    key_dim = -2

    def __init__(self, op: Op) -> None:
        self._attention = a = Attention(op)
        if not a.gives_only_its_result:
            raise NoRule("it also keeps a cache or gives its scores")
        self.labelled = describe(a, TOKEN, TOKEN, None)
        if TOKEN in self.labelled.whole:
            raise NoRule("the rows of its mask may differ in number from its queries")
        self.column = "batch", HEADS, TOKEN, None
        self.column_shape = a.batch, a.heads, a.queries, 1
        self.keys, self.by_key = a.keys, [MASK] if op.has(MASK) else []

    def operands(self, local: Local) -> list[ir.Value | None]:
        mask = self._attention.full_mask(local.b, local)
        return [mask if at == MASK else x for at, x in enumerate(local.inputs)]

    def block(self, b: Builder, local: Local, stop: Stop) -> Block:
        a, mask = self._attention, local.input(MASK) if self.by_key else None
        queries, keys = (
            b.node("Range", [first, first + count, 1], like=[(ir.DataType.INT64, (count,))])[0]
            for first, count in (local.extent(TOKEN, a.queries), stop)
        )
        return AttentionBlock(a, local, local.input(KEY), local.input(VALUE), mask, queries, keys)

    def shape(self, local: Local) -> Shape:
        return shape_by_head(self._attention, local)

    def result(self, local: Local, running: RunningSoftmax) -> ir.Value:
        return self._attention.as_result(local.b, local, running.mean_or_zero(local.b))

    def by_head(self, b: Builder, local: Local, y: ir.Value) -> ir.Value:
        _, heads, _, width = self.shape(local)
        return self._attention.by_head(b, y, heads, width)


@dataclass(frozen=True, eq=False)
class ScoreOp:
    """A node that has left the graph, and that runs on each block."""

    op_type: str
    inputs: Sequence[Term | None]
    attributes: Mapping[str, ir.Attr]


# The result of such a node, or the position of an operand.
Term: TypeAlias = ScoreOp | int


@dataclass(frozen=True)
class Recipe:
    """Attention that is written out: `MatMul(Softmax(scores) * factors, values)`."""

    # Queries, transposed keys, values, and each use of whatever else the terms read.
    operands: Sequence[RingInput]
    scores: Term
    factors: Sequence[Term]  # such as dropout's mask
    # Whether probabilities that are NaN become 0.
    guarded: bool


class _RecipeBlock:
    def __init__(self, recipe: Recipe, local: Local) -> None:
        self._recipe, self._local = recipe, local
        self._known: dict[Term, ir.Value] = {}

    def scores(self, b: Builder) -> ir.Value:
        return b.cast(self._value(b, self._recipe.scores), wide_type(self._local.input().dtype))

    def weigh(self, b: Builder, weights: ir.Value) -> ir.Value:
        for factor in self._recipe.factors:
            weights = b.Mul(weights, b.cast(self._value(b, factor), weights.dtype))
        return b.MatMul(weights, b.cast(self._local.input(VALUE), weights.dtype))

    def _value(self, b: Builder, term: Term) -> ir.Value:
        if isinstance(term, int):
            return self._local.input(term)
        if term not in self._known:
            inputs = [None if each is None else self._value(b, each) for each in term.inputs]
            (self._known[term],) = b.node(term.op_type, inputs, term.attributes)
        return self._known[term]


class WrittenRing(Ring):
    """One node that stands for a recipe."""

    key_dim = -1

    def __init__(self, recipe: Recipe, result: Shape) -> None:
        self._recipe = recipe
        values = [use.value for use in recipe.operands if use.value]
        shapes = [shape for value in values if (shape := shape_of(value)) is not None]
        if len(shapes) < len(values):
            raise NoRule("the rank of its mask is unknown")
        queries, self.keys, batch = result[-2], shapes[KEY][-1], dims(len(result) - 2)
        ends: list[list[Dim]] = [[TOKEN, None], [None, TOKEN], [TOKEN, None]]
        self.by_key = []
        for at, shape in enumerate(shapes[VALUE + 1 :], start=VALUE + 1):
            rows, columns = (1, 1, *shape)[-2:]
            if rows not in (1, queries) or columns not in (1, self.keys):
                raise NoRule(f"{values[at].name!r} may or may not broadcast over its tokens")
            ends.append([None if rows == 1 else TOKEN, None])
            self.by_key += [] if columns == 1 else [at]
        self.column, self.column_shape = [*batch, TOKEN, None], (*result[:-1], 1)
        self.labelled = Rule(
            [trailing([*batch, *end], len(shape)) for end, shape in zip(ends, shapes, strict=True)],
            [self.column],
            flops=2 * self.keys * (shapes[KEY][-2] + result[-1]),
        )

    def block(self, b: Builder, local: Local, stop: Stop) -> Block:
        return _RecipeBlock(self._recipe, local)

    def shape(self, local: Local) -> Shape:
        return local.result_shape()

    def result(self, local: Local, running: RunningSoftmax) -> ir.Value:
        b = local.b
        mean = running.mean(b)
        if self._recipe.guarded:  # a total of 0 or NaN makes each probability NaN
            mean = b.where(b.Greater(running.total, b.number(0, mean)), mean, 0)
        return b.cast(mean, local.input(VALUE).dtype)
