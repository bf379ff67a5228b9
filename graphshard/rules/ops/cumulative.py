"""Running sums and products. A rank starts from the total of the ranks before it."""

import onnx_ir as ir

from graphshard.graph.facts import known_shape
from graphshard.graph.op import Op
from graphshard.rules.collectives import AxisGroup
from graphshard.rules.forms.statistics import exchange
from graphshard.rules.labels import dims
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import with_length

# The op that joins two runs, and the value of an empty one.
_ARITHMETIC = {"CumSum": ("Add", 0), "CumProd": ("Mul", 1)}


@rule("CumSum CumProd")
def _cumulative(op: Op) -> Rule:
    labels, axis = dims(op.rank()), op.constant(1).item() % op.rank()

    def accumulate(local: Local) -> ir.Value:
        if not local.axes(axis):
            return local.same()[0]
        b, shape, factors = local.b, local.shape(), local.factors(axis)
        lengths = [factor.extent(local.mesh, local.me)[1] for factor in factors]
        totals = b.reshape(b.widen(local.input()), [*shape[:axis], *lengths, *shape[axis + 1 :]])
        # Shards may interleave, so each factor of the axis runs over the inner one's totals.
        result, exclusive = None, op.attribute("exclusive", 0)
        for dim, factor in reversed(list(enumerate(factors, axis))):
            group = AxisGroup(b, local.mesh, factor.axes, op.outputs[0].name or "")
            runs, totals = _scan(op, local, group, totals, dim, exclusive)
            result, exclusive = runs if result is None else _join(op, local, result, runs), True
        assert result is not None
        return b.cast(b.reshape(result, shape), op.dtype())

    linear = [0] if op.type == "CumSum" else []
    return Rule([labels], [labels], crossed=[axis], linear=linear, local=accumulate)


def _scan(
    op: Op, local: Local, group: AxisGroup, x: ir.Value, dim: int, exclusive: bool
) -> tuple[ir.Value, ir.Value]:
    """The running values along a dimension that `group` holds in order, and the grand total."""
    runs, total = _scan_shard(op, local, x, dim, exclusive)
    if not group.axes:
        return runs, total
    b = local.b
    (totals,) = exchange(b, group, total)
    starts, total = _scan_shard(op, local, totals, 0, exclusive=True)
    return _join(op, local, runs, b.Gather(starts, group.index())), b.Squeeze(total, [0])


def _scan_shard(
    op: Op, local: Local, x: ir.Value, dim: int, exclusive: bool
) -> tuple[ir.Value, ir.Value]:
    """The running values and their total. A neutral first element gives an empty shard one."""
    b, shape, reverse = local.b, known_shape(x), op.attribute("reverse", 0)
    neutral = b.full(with_length(shape, dim, 1), _ARITHMETIC[op.type][1], x.dtype)
    padded = b.Concat(*((x, neutral) if reverse else (neutral, x)), axis=dim)
    (runs,) = b.node(op.type, [padded, dim], {"reverse": reverse})
    first, end = int(bool(reverse) == bool(exclusive)), 0 if reverse else shape[dim]
    return (
        b.reshape(b.Slice(runs, [first], [first + shape[dim]], [dim]), shape),
        b.Gather(runs, [end], axis=dim),
    )


def _join(op: Op, local: Local, runs: ir.Value, start: ir.Value) -> ir.Value:
    return local.b.node(_ARITHMETIC[op.type][0], [runs, start])[0]
