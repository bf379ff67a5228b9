"""Ops that read a tensor at indices."""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.graph.facts import constant_of
from graphshard.graph.op import Op
from graphshard.rules.local import Local
from graphshard.rules.rule import Dim, Rule, dims, rule
from graphshard.rules.shard_index import shard_index


@rule("Gather")
def _gather(op: Op) -> Rule:
    axis = op.axis()
    table = dims(op.rank(), {axis: "row"})
    indices: list[Dim] = [f"index {dim}" for dim in range(op.rank(1))]

    def look_up_own_rows(local: Local) -> Sequence[ir.Value]:
        if not local.axes("row"):
            return local.same()
        ids = shard_index(local.b, local.input(1), local.factors("row"), local.mesh, local.me)

        def look_up() -> list[ir.Value]:
            b = local.b
            owned = b.GreaterOrEqual(ids, b.number(0, ids))
            spread = b.reshape(owned, [*local.shape(1), *[1] * (op.rank() - axis - 1)])
            # The ignore value reads the last row. A product would not hide an infinity there.
            return [b.where(spread, local.same(local.input(), ids)[0], 0)]

        return local.unless_empty(
            local.size("row"), look_up, lambda b: [b.full(local.result_shape(), 0, op.dtype())]
        )

    return Rule(
        [table, indices],
        [[*table[:axis], *indices, *table[axis + 1 :]]],
        reduced=["row"],
        # A fixed index picks one part of a packed tensor, which is better split elsewhere.
        crossed=["row"] if constant_of(op.input(1)) is not None else [],
        local=look_up_own_rows,
    )
