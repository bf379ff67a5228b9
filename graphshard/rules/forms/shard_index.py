"""Global indices as indices into one rank's shard."""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.format import ops
from graphshard.graph.builder import Builder
from graphshard.graph.op import NoRule, Op
from graphshard.rules.labels import Dim, Label
from graphshard.rules.local import Local
from graphshard.sharding import Mesh
from graphshard.sharding.size import Size, product
from graphshard.sharding.spec import Coordinates, Factor

IGNORE = -1


def shard_index(
    b: Builder,
    ids: ir.Value,
    factors: Sequence[Factor],
    mesh: Mesh,
    at: Coordinates,
    ignore: int = IGNORE,
) -> ir.Value:
    """An id that the rank `at` owns becomes local, and any other becomes `ignore`.

    `factors` says how the indexed dimension is cut: 20 ids as `Factor(20, ("tp",))` over 2 ranks
    take [[16], [1]] to [[-1], [1]] on the first. Negative ids count from the end, and an id out of
    range fails the run. The result has the type of `ids`.
    """
    length = product(factor.size for factor in factors)
    wide = b.cast(ids, ir.DataType.INT64)
    notes = source.metadata_props if (source := ids.producer()) else {}
    _require_in_range(b, wide, length, notes.get(ops.CARRIES, ids.name))
    rest = b.Where(b.Less(wide, 0), b.Add(wide, length), wide)

    local = owned = None
    stride: Size = 1
    for index, factor in reversed(list(enumerate(factors))):
        digit = b.Mod(rest, factor.size) if index else rest
        rest = b.Div(rest, factor.size) if index else rest
        start, count = factor.extent(mesh, at)
        if factor.axes:
            digit = b.Sub(digit, start)
            inside = b.And(b.GreaterOrEqual(digit, 0), b.Less(digit, count))
            owned = inside if owned is None else b.And(owned, inside)
        local = digit if local is None else b.Add(local, b.Mul(digit, stride))
        stride *= count
    found = rest if owned is None else b.Where(owned, local, ignore)
    return b.cast(found, ids.dtype)


def _require_in_range(b: Builder, ids: ir.Value, length: Size, name: str | None) -> None:
    outside = b.Or(b.Less(ids, -length), b.GreaterOrEqual(ids, length))
    count = b.ReduceSum(b.Cast(outside, to=ir.DataType.FLOAT), keepdims=0)
    sentence = f"no index in {name!r} is out of range for a dimension of {length}"
    b.require(b.Equal(count, b.number(0, count)), sentence)


def own_index(local: Local, ids: ir.Value, label: Label) -> ir.Value:
    """`ids` along `label`, as the running rank's own."""
    if not local.axes(label):
        return ids
    return shard_index(local.b, ids, local.factors(label), local.mesh, local.me)


def own_index_tuples(local: Local, labels: Sequence[Label]) -> ir.Value:
    """The second input, whose last dimension holds an index along each of `labels`."""
    b, tuples = local.b, local.input(1)
    if len(labels) == 1:
        return own_index(local, tuples, labels[0])
    if not local.axes(*labels):
        return tuples
    columns = (b.Slice(tuples, [at], [at + 1], [-1]) for at in range(len(labels)))
    own = [own_index(local, ids, label) for ids, label in zip(columns, labels, strict=True)]
    return b.Concat(*own, axis=-1)


def tuple_length(op: Op) -> int:
    """How many dimensions each index of a GatherND or ScatterND names."""
    length = op.shape(1)[-1]
    if not isinstance(length, int):
        raise NoRule("the indexed dimensions are known only at run time")
    return length


def matching_dims(op: Op, axis: int, index: Label) -> tuple[list[Dim], list[Dim]]:
    """The labels of the data and the indices of a GatherElements or ScatterElements.

    Indices that are shorter than the data cover its start. They do not broadcast.
    """
    pairs = enumerate(zip(op.shape(), op.shape(1), strict=True))
    data: list[Dim] = [dim if dim == axis or a == b else None for dim, (a, b) in pairs]
    return data, [*data[:axis], index, *data[axis + 1 :]]
