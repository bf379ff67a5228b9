"""Ops whose every result element depends on the operands' elements at the same place."""

from dataclasses import replace

import onnx_ir as ir

from graphshard.graph.marks import Role, role_of
from graphshard.graph.op import Op
from graphshard.graph.shapes.size_rules import BROADCASTING, Dims, broadcast_shapes, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.known_values import is_finite_constant, is_routing_weight, is_zero
from graphshard.rules.labels import broadcasting, dims
from graphshard.rules.local import Local
from graphshard.rules.ops.skips import across_skips
from graphshard.rules.rule import Rule, rule

UNARY = """
    Abs Acos Acosh Asin Asinh Atan Atanh BitCast BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp
    Expm1 Floor Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Log1p Mish Not Reciprocal Relu
    Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
"""


@rule(f"{UNARY} {BROADCASTING} Clip GeGLU PRelu SwiGLU")
def elementwise(op: Op) -> Rule:
    labels = dims(len(op.result_shape()))
    plain = Rule(broadcasting(op, labels), [labels])
    return across_skips(op, plain) if len(op.inputs) > 1 else plain


@size_rule("GeGLU PRelu SwiGLU")
def _gated_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    pairs = zip(op.shape(), broadcast_shapes(symbols, op.shapes()), strict=True)
    return [[symbols.equate(own, broadcast) for own, broadcast in pairs]]


@rule("Add Sub Sum Neg Identity")
def _additive(op: Op) -> Rule:
    terms = [at for at in range(len(op.inputs)) if not is_zero(op.input(at))]
    return replace(elementwise(op), linear=terms)


@rule("Mul")
def _multiply(op: Op) -> Rule:
    # Only a finite factor passes a partial sum: a rank's 0 times infinity would be NaN.
    scaled = [
        at
        for is_finite in (is_finite_constant, is_routing_weight)
        for at in (0, 1)
        if is_finite(op.input(1 - at))
    ]
    return replace(elementwise(op), linear=scaled[:1])


@rule("CastLike")
def _cast_like(op: Op) -> Rule:
    labels = dims(op.rank())
    unread = [f"like {dim}" for dim in range(op.rank(1))]
    if role_of(op.node) == Role.UPDATE:  # training knows the buffer and its new value by this node
        return Rule([labels, unread], [labels], crossed=unread)
    return Rule(
        [labels, unread],
        [labels],
        crossed=unread,
        local=lambda local: local.b.cast(local.input(), op.dtype(1)),
    )


@rule("Trilu")
def _triangle(op: Op) -> Rule:
    labels, row, column = dims(op.rank()), op.rank() - 2, op.rank() - 1

    def mask_by_global_place(local: Local) -> ir.Value:
        if not local.axes(row, column):
            return local.same()[0]
        b = local.b
        diagonals = b.Sub(local.positions(column), b.Unsqueeze(local.positions(row), [1]))
        compare = b.GreaterOrEqual if op.attribute("upper", 1) else b.LessOrEqual
        return b.where(compare(diagonals, local.input(1) if op.has(1) else 0), local.input(), 0)

    return Rule([labels], [labels], local=mask_by_global_place)
