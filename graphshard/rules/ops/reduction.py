"""Ops that reduce dimensions."""

from dataclasses import replace
from functools import partial

import onnx_ir as ir

from graphshard.graph.op import Op
from graphshard.graph.shapes.geometry import reduced_dims
from graphshard.rules.forms.statistics import Across, without_late_nan
from graphshard.rules.labels import Dim, dims
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import maximum, product

# A rank's part of a sum or product may overflow these where the whole does not.
_NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# What a rank runs on its shard, where that is not the op itself, and what follows the sum.
_PART = {"ReduceMean": "ReduceSum", "ReduceLogSum": "ReduceSum", "ReduceL2": "ReduceSumSquare"}
_FINISH = {"ReduceLogSum": "Log", "ReduceL2": "Sqrt"}


def _partial(op: Op, reduction: str = "sum") -> Rule:
    """Each rank reduces its shard, and leaves the rest to whoever needs the result."""
    gone, keeps = reduced_dims(op), op.attribute("keepdims", 1)
    kept: list[Dim] = [None if d in gone else d for d in range(op.rank()) if keeps or d not in gone]
    return Rule([dims(op.rank())], [kept], reduced=gone, reduction=reduction)


@rule("ReduceL2 ReduceLogSum ReduceLogSumExp")
def _completed(op: Op) -> Rule:
    """The ranks finish the reduction among themselves, in a wide type."""
    labels = _partial(op)
    return replace(labels, reduced=(), crossed=labels.reduced, local=partial(_reduce_widely, op))


@rule("ReduceL1 ReduceSumSquare")
def _sum_of_magnitudes(op: Op) -> Rule:
    return _partial(op)


@rule("ReduceSum")
def _sum(op: Op) -> Rule:
    return _completed(op) if op.dtype() in _NARROW else replace(_partial(op), linear=[0])


@rule("ReduceProd")
def _product(op: Op) -> Rule:
    return _completed(op) if op.dtype() in _NARROW else _partial(op, "prod")


@rule("ReduceMean")
def _mean(op: Op) -> Rule:
    if op.dtype() in _NARROW or not op.dtype().is_floating_point():
        return _completed(op)
    return replace(_partial(op), linear=[0], local=partial(_reduce_widely, op, complete=False))


@rule("ReduceMax ReduceMin")
def _extremum(op: Op) -> Rule:
    reduction, gone = op.type.removeprefix("Reduce").lower(), reduced_dims(op)

    def reduce_shard(local: Local) -> ir.Value:
        if not local.axes(*gone):
            return local.same()[0]
        # The kernel for bool refuses an empty shard.
        b, x = local.b, local.b.widen(local.input())
        x = without_late_nan(b, local.group(*gone), x, reduction)
        (found,) = b.node(op.type, [x, gone], {"keepdims": op.attribute("keepdims", 1)})
        return b.Greater(found, b.number(0, x)) if flags else b.cast(found, op.dtype())

    flags = op.dtype() == ir.DataType.BOOL
    own_form = flags or op.dtype().is_floating_point()
    return replace(_partial(op, reduction), local=reduce_shard if own_form else None)


def _reduce_widely(op: Op, local: Local, complete: bool = True) -> ir.Value:
    b, gone = local.b, sorted(set(reduced_dims(op)))
    if not local.axes(*gone):
        return local.same()[0]
    # onnxruntime reduces integers as float64 too.
    floating = op.dtype().is_floating_point()
    x = b.widen(local.input()) if floating else b.cast(local.input(), ir.DataType.DOUBLE)
    if op.type == "ReduceLogSumExp":
        y = Across(local, gone).log_sum_exp(x)
    else:
        (y,) = b.node(_PART.get(op.type, op.type), [x, gone])
        if complete:
            y = local.group(*gone).all_reduce(y, "prod" if op.type == "ReduceProd" else "sum")
    if op.type == "ReduceMean":
        y = b.Div(y, b.number(maximum(product(op.shape()[dim] for dim in gone), 1), y))
    elif op.type in _FINISH:
        (y,) = b.node(_FINISH[op.type], [y])
    return b.cast(b.reshape(y, local.result_shape()), op.dtype())
