"""Ops that pick the largest or smallest elements along an axis. Ranks compare their candidates."""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import contents_of
from graphshard.graph.op import Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.forms.statistics import along, extreme, without_late_nan
from graphshard.rules.labels import Dim, dims
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import Size, minimum, product, with_length
from graphshard.sharding.spec import Coordinates

_INDEX = ir.DataType.INT64


@rule("ArgMax ArgMin")
def _arg_extremum(op: Op) -> Rule:
    axis, keeps = op.axis(0), op.attribute("keepdims", 1)
    kept: list[Dim] = [None if d == axis else d for d in range(op.rank()) if keeps or d != axis]

    def select(local: Local) -> ir.Value:
        if not local.axes(axis):
            return local.same()[0]
        index = _winner(op, local, axis, op.type.removeprefix("Arg"))
        return local.b.reshape(index, local.result_shape())

    return Rule([dims(op.rank())], [kept], crossed=[axis], local=select)


@rule("Hardmax")
def _hardmax(op: Op) -> Rule:
    labels, axis = dims(op.rank()), op.axis(-1)

    def mark(local: Local) -> ir.Value:
        if not local.axes(axis):
            return local.same()[0]
        b = local.b
        positions = along(b, local.positions(axis), axis, op.rank())
        return b.cast(b.Equal(positions, _winner(op, local, axis, "Max")), op.dtype())

    return Rule([labels], [labels], crossed=[axis], local=mark)


def _winner(op: Op, local: Local, axis: int, kind: str) -> ir.Value:
    """The global index of the "Max" or "Min" along a split axis, which stays with length 1."""
    b, group, reduction = local.b, local.group(axis), kind.lower()
    last = op.attribute("select_last_index", 0)
    x = without_late_nan(b, group, b.widen(local.input()), reduction)
    shape = with_length(local.shape(), axis, 1)

    def own_candidate() -> list[ir.Value]:
        (at,) = local.b.node(f"Arg{kind}", [x], {"axis": axis, "select_last_index": last})
        return [local.b.GatherElements(x, at, axis=axis), local.b.Gather(local.positions(axis), at)]

    def no_candidate(b: Builder) -> list[ir.Value]:
        return [b.full(shape, extreme(x, reduction), x.dtype), b.Expand(loser, shape)]

    loser = -1 if last else op.shape()[axis]
    value, index = local.unless_empty(product(local.shape()), own_candidate, no_candidate)
    is_nan = b.Not(b.Equal(value, value))
    wins = b.Or(b.Equal(value, group.all_reduce(value, reduction)), is_nan)
    return group.all_reduce(b.Where(wins, index, loser), "max" if last else "min")


@size_rule("TopK")
def _top_k_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    shape, axis = op.shape(), op.axis(-1)
    return [[*shape[:axis], _known_k(op), *shape[axis + 1 :]]] * 2


@rule("TopK")
def _top_k(op: Op) -> Rule:
    axis, k = op.axis(-1), op.result_shape()[op.axis(-1)]
    labels, picked = dims(op.rank()), dims(op.rank(), {axis: None})
    # The order of an unsorted result depends on the whole axis.
    if not op.attribute("sorted", 1) or _known_k(op) is None:
        return Rule([labels], [picked, picked], whole=[axis])

    def top(local: Local, x: ir.Value, count: Size) -> Sequence[ir.Value]:
        shape = with_length(local.shape(), axis, count)
        like = [(x.dtype, shape), (_INDEX, shape)]
        return local.unless_empty(
            product(shape),
            lambda: local.b.node("TopK", [x, [count]], op.node.attributes, like=like),
            lambda b: [b.full(shape, 0, dtype) for dtype, _ in like],
        )

    def select(local: Local) -> Sequence[ir.Value]:
        if not local.axes(axis):
            return top(local, local.input(), k)
        b, group = local.b, local.group(axis)

        def offered(at: Coordinates) -> Size:
            return minimum(k, local.size(axis, at))

        values, at = top(local, local.input(), offered(local.me))
        total = sum(map(offered, group.members))
        values, indices = (
            group.all_gather(candidates, axis, offered, total)
            for candidates in (values, b.Gather(local.positions(axis), at))
        )
        # Ties go to the lowest index, and shards may interleave.
        indices, order = b.node("TopK", [indices, [total]], {"axis": axis, "largest": 0}, results=2)
        values, at = top(local, b.GatherElements(values, order, axis=axis), k)
        return values, b.GatherElements(indices, at, axis=axis)

    return Rule([labels], [picked, picked], crossed=[axis], local=select)


def _known_k(op: Op) -> Size | None:
    contents = contents_of(op.input(1))
    return None if contents is None else contents.flat[0]
