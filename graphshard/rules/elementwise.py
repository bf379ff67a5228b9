"""Ops whose every result element depends on the operands' elements at the same place."""

from dataclasses import replace

import numpy as np

from graphshard.graph.facts import constant_of
from graphshard.graph.op import Op
from graphshard.graph.size_rules import BROADCASTING
from graphshard.rules.rule import Rule, dims, rule, trailing

UNARY = """
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor
    Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Log1p Mish Not Reciprocal Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
"""


@rule(f"{UNARY} {BROADCASTING} Clip PRelu")
def elementwise(op: Op) -> Rule:
    labels = dims(len(op.result_shape()))
    operands = [
        trailing(labels, op.rank(at)) if op.has(at) else None for at in range(len(op.inputs))
    ]
    return Rule(operands, [labels])


@rule("Add Sub Sum Neg Identity")
def _additive(op: Op) -> Rule:
    return replace(elementwise(op), linear=range(len(op.inputs)))


@rule("Mul")
def _multiply(op: Op) -> Rule:
    # Only a finite factor passes a partial sum: a rank's 0 times infinity would be NaN.
    factors = [constant_of(op.input(at)) for at in (1, 0)]
    scaled = [at for at, f in enumerate(factors) if f is not None and np.isfinite(f).all()]
    return replace(elementwise(op), linear=scaled[:1])


@rule("CastLike")
def _cast_like(op: Op) -> Rule:
    labels = dims(op.rank())
    unread = [f"like {dim}" for dim in range(op.rank(1))]
    return Rule(
        [labels, unread],
        [labels],
        crossed=unread,
        local=lambda local: local.b.cast(local.input(), op.dtype(1)),
    )
