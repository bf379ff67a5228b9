"""Ops that read a tensor at indices.

Where the indexed dimension is split, a rank reads the rows that it has and gives zero for the
others, so the result is a partial sum.
"""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import constant_of, is_floating
from graphshard.graph.op import NoRule, Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.forms.shard_index import (
    matching_dims,
    own_index,
    own_index_tuples,
    tuple_length,
)
from graphshard.rules.labels import Dim, Label, dims
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import Size, product


@rule("Gather")
def _gather(op: Op) -> Rule:
    axis = op.axis()
    table = dims(op.rank(), {axis: "row"})
    indices: list[Dim] = [f"index {dim}" for dim in range(op.rank(1))]

    def look_up(local: Local) -> Sequence[ir.Value]:
        ids = own_index(local, local.input(1), "row")
        spread = [*local.shape(1), *[1] * (op.rank() - axis - 1)]
        return read_own(local, ["row"], ids, spread, lambda: local.same(local.input(), ids))

    return Rule(
        [table, indices],
        [[*table[:axis], *indices, *table[axis + 1 :]]],
        reduced=_summable(op, ["row"]),
        # A fixed index picks one part of a packed tensor, which is better split elsewhere.
        crossed=_summable(op, ["row"]) if constant_of(op.input(1)) is not None else [],
        linear=[0],
        local=look_up,
    )


@rule("GatherElements")
def _gather_elements(op: Op) -> Rule:
    axis = op.axis()
    data, indices = matching_dims(op, axis, "index")

    def look_up(local: Local) -> Sequence[ir.Value]:
        ids = own_index(local, local.input(1), axis)
        return read_own(local, [axis], ids, local.shape(1), lambda: local.same(local.input(), ids))

    reduced = _summable(op, [axis])
    return Rule([data, indices], [indices], reduced=reduced, linear=[0], local=look_up)


@rule("GatherND")
def _gather_nd(op: Op) -> Rule:
    batch = op.attribute("batch_dims", 0)
    rows = range(batch, batch + tuple_length(op))
    data = dims(op.rank())
    places = [*data[:batch], *(f"index {dim}" for dim in range(batch, op.rank(1) - 1))]
    rest = data[rows.stop :]
    if op.shape()[:batch] != op.shape(1)[:batch]:
        raise NoRule("the batch sizes of its data and its indices may differ")

    def look_up(local: Local) -> Sequence[ir.Value]:
        tuples = own_index_tuples(local, rows)
        split = [at for at, row in enumerate(rows) if local.axes(row)]
        least = local.b.ReduceMin(local.b.Gather(tuples, split, axis=-1), [-1]) if split else tuples
        spread = [*local.shape(1)[:-1], *[1] * len(rest)]
        return read_own(local, rows, least, spread, lambda: local.same(local.input(), tuples))

    return Rule(
        [data, [*places, None]],
        [[*places, *rest]],
        reduced=_summable(op, rows),
        crossed=_summable(op, rows),
        linear=[0],
        local=look_up,
    )


def _summable(op: Op, rows: Sequence[Label]) -> Sequence[Label]:
    """`rows`, unless the table has a type that ranks cannot mask and add, such as float8."""
    dtype = op.dtype()
    if dtype.is_floating_point():
        return rows if dtype.bitwidth >= 16 else []
    return rows if dtype == ir.DataType.BOOL or (dtype.is_integer() and dtype.bitwidth >= 8) else []


def read_own(
    local: Local,
    rows: Sequence[Label],
    ids: ir.Value,
    spread: Sequence[Size],
    read: Callable[[], Sequence[ir.Value]],
) -> Sequence[ir.Value]:
    """What `read` makes, with zero wherever the rank's own `ids` along `rows` are negative.

    In the shape `spread`, the ids broadcast against the result.
    """
    split = [row for row in rows if local.axes(row)]
    if not split:
        return read()

    def read_masked() -> list[ir.Value]:
        return [as_owned(local.b, read()[0], ids, spread)]

    count = product(map(local.size, split))
    return local.unless_empty(count, read_masked, lambda b: [local.filled(b, 0, -0.0)])


def as_owned(b: Builder, found: ir.Value, ids: ir.Value, spread: Sequence[Size]) -> ir.Value:
    """`found` where `ids` are not negative. Elsewhere -0, since adding +0 would change a -0."""
    foreign = b.reshape(b.Less(ids, b.number(0, ids)), spread)
    wide = found if found.dtype == ir.DataType.FLOAT16 else b.widen(found)
    if not is_floating(found):
        return b.cast(b.Where(foreign, b.number(0, wide), wide), found.dtype)
    # A product alone would not hide an infinity, and onnxruntime's Where keeps the sign of a zero
    # only in its last operand.
    hidden = b.Where(foreign, b.number(-1, wide), wide)
    return b.cast(b.Mul(hidden, b.cast(b.Not(foreign), wide.dtype)), found.dtype)


@rule("Compress")
def _compress(op: Op) -> Rule:
    if op.attribute("axis") is None:
        raise NoRule("it picks from the flattened tensor")
    labels = dims(op.rank(), {op.axis(): None})
    return Rule([labels], [labels], linear=[0])


@size_rule("Compress")
def _compress_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    if op.attribute("axis") is None:
        return [[None]]
    return [[None if dim == op.axis() else size for dim, size in enumerate(op.shape())]]


@size_rule("ReverseSequence")
def _reverse_sequence_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    symbols.equate(op.shape()[op.attribute("batch_axis", 1)], product(op.shape(1)))
    return [op.shape()]


@rule("ReverseSequence")
def _reverse_sequence(op: Op) -> Rule:
    labels = dims(op.rank(), {op.attribute("time_axis", 0): None})
    return Rule([labels, [op.attribute("batch_axis", 1)]], [labels], linear=[0])
