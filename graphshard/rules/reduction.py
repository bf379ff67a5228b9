"""Ops that reduce dimensions."""

import onnx_ir as ir

from graphshard.graph.geometry import reduced_dims
from graphshard.graph.op import Op
from graphshard.rules.local import Local
from graphshard.rules.rule import Dim, Rule, dims, rule
from graphshard.sharding.size import product


def _kept(op: Op, gone: list[int]) -> list[Dim]:
    keeps = op.attribute("keepdims", 1)
    return [None if dim in gone else dim for dim in range(op.rank()) if keeps or dim not in gone]


@rule("ReduceSum")
def _sum(op: Op) -> Rule:
    gone = reduced_dims(op)
    return Rule([dims(op.rank())], [_kept(op, gone)], reduced=gone, linear=[0])


@rule("ReduceMean")
def _mean(op: Op) -> Rule:
    gone = reduced_dims(op)
    count = product(op.shape()[dim] for dim in gone)

    def divide_by_global_count(local: Local) -> ir.Value:
        if not local.axes(*gone):
            return local.same()[0]
        b = local.b
        total = b.ReduceSum(b.widen(local.input()), gone, keepdims=op.attribute("keepdims", 1))
        return b.cast(b.Div(total, b.number(count, total)), op.dtype())

    reduced = gone if op.dtype().is_floating_point() else []
    return Rule([dims(op.rank())], [_kept(op, gone)], reduced=reduced, local=divide_by_global_count)
