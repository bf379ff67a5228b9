"""Ops that write into a tensor at indices."""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.graph.op import Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.forms.shard_index import (
    matching_dims,
    own_index,
    own_index_tuples,
    tuple_length,
)
from graphshard.rules.known_values import is_zero
from graphshard.rules.labels import Label, Labels, dims
from graphshard.rules.local import Local
from graphshard.rules.rule import LocalForm, Rule, rule
from graphshard.sharding.size import with_length

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}


@size_rule("ScatterND ScatterElements")
def _scatter_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    updates = op.shape(1)
    if op.type == "ScatterND":
        updates = (*updates[:-1], *op.shape()[tuple_length(op) :])
    for needed, given in zip(updates, op.shape(2), strict=False):
        symbols.equate(needed, given)
    return [op.shape()]


@rule("ScatterND")
def _scatter_nd(op: Op) -> Rule:
    rows = range(tuple_length(op))
    places = [f"index {dim}" for dim in range(op.rank(1) - 1)]
    data = list(range(op.rank()))

    def scatter(local: Local) -> ir.Value:
        return _scatter_own(local, op, own_index_tuples(local, rows), rows, places)

    operands: list[Labels] = [data, [*places, None], [*places, *data[len(rows) :]]]
    return _scatter_rule(op, operands, places, scatter)


@rule("ScatterElements")
def _scatter_elements(op: Op) -> Rule:
    axis = op.axis()
    data, updates = matching_dims(op, axis, "index")

    def scatter(local: Local) -> ir.Value:
        ids = own_index(local, local.input(1), axis)
        if local.axes(axis) and op.attribute("reduction") == "add":
            return _add_own(local, ids, axis)
        return _scatter_own(local, op, ids, [axis], ["index"])

    return _scatter_rule(op, [data, updates, updates], ["index"], scatter)


def _add_own(local: Local, ids: ir.Value, axis: int) -> ir.Value:
    """Adding zero for other ranks' rows saves two copies of a table, such as a gradient's."""
    b, data = local.b, local.once(local.input(), "index")
    updates = b.where(b.GreaterOrEqual(ids, b.number(0, ids)), local.input(2), 0)
    return local.unless_empty(local.size(axis), lambda: local.same(data, ids, updates))[0]


@size_rule("TensorScatter")
def _tensor_scatter_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    for other in op.shapes()[1:]:
        for dim, (size, given) in enumerate(zip(op.shape(), other, strict=False)):
            if dim != op.axis(-2):
                symbols.equate(size, given)
    return [op.shape()]


@rule("TensorScatter")
def _tensor_scatter(op: Op) -> Rule:
    labels = dims(op.rank(), {op.axis(-2): None})
    return Rule([labels, labels, [0]], [labels], linear=[0, 1])


def _scatter_rule(
    op: Op, operands: Sequence[Labels], places: Sequence[Label], scatter: LocalForm
) -> Rule:
    """Ranks may share the updates if a reduction can combine what each makes of its own."""
    mode = op.attribute("reduction", "none")
    combines = mode in _REDUCTIONS and op.dtype() != ir.DataType.BOOL
    terms = [2] if is_zero(op.input()) else [0, 2]
    return Rule(
        operands,
        operands[:1],
        reduced=places if combines else [],
        reduction=_REDUCTIONS.get(mode, "sum"),
        linear=terms if mode in ("none", "add") else [],
        local=scatter,
    )


def _scatter_own(
    local: Local, op: Op, indices: ir.Value, rows: Sequence[int], places: Sequence[Label]
) -> ir.Value:
    """Updates for other ranks' rows have the index -1. They go to a spare row at the end."""
    b, data, shape = local.b, local.input(), local.shape()
    mode = op.attribute("reduction")
    if local.axes(*places) and mode in ("add", "mul"):
        data = b.where(b.Equal(local.group(*places).index(), 0), data, int(mode == "mul"))
    split = [dim for dim in rows if local.axes(dim)]
    for dim in split:
        spare = b.full(with_length(shape, dim, 1), 0, data.dtype)
        data = b.Concat(data, spare, axis=dim)
        shape = with_length(shape, dim, shape[dim] + 1)
    like = [(data.dtype, shape)]
    (result,) = b.node(op.type, [data, indices, local.input(2)], op.node.attributes, like=like)
    if not split:
        return result
    return b.Slice(result, [0] * len(split), [local.size(dim) for dim in split], split)
