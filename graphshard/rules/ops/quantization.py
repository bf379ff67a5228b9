"""Ops that quantize, dequantize, or multiply quantized matrices."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from graphshard.graph.op import NoRule, Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.labels import Dim, Labels, dims, trailing
from graphshard.rules.local import Local
from graphshard.rules.ops.contraction import matmul_labels
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import product


@size_rule("QuantizeLinear DequantizeLinear")
def _linear_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    shape, scales = op.shape(), op.shape(1)
    if not op.attribute("block_size") and _is_many(scales):
        symbols.equate(shape[op.axis(1)], product(scales))
    return [shape]


def _is_many(shape: Dims) -> bool:
    return len(shape) == 1 and isinstance(shape[0], int) and shape[0] > 1


@rule("QuantizeLinear DequantizeLinear")
def _linear(op: Op) -> Rule:
    rank, axis = op.rank(), op.axis(1)
    if block := op.attribute("block_size"):
        return _blocked(op, axis, block)
    parameters = [[axis] * op.rank(at) if op.has(at) else None for at in (1, 2)]
    return Rule([dims(rank), *parameters], [dims(rank)])


def _blocked(op: Op, axis: int, block: int) -> Rule:
    if op.rank() == 1:
        raise NoRule("onnxruntime takes a vector's only block for a whole tensor")
    # A dimension whose last block is cut short is no such product, and stays whole.
    data, parameters = dims(op.rank(), {axis: (axis, "block")}), dims(op.rank())
    return Rule([data, parameters, parameters], [data], sizes={"block": block}, whole=["block"])


@rule("DynamicQuantizeLinear")
def _dynamic_quantize(op: Op) -> Rule:
    def quantize_by_global_range(local: Local) -> Sequence[ir.Value]:
        b, x = local.b, local.input()
        ends = b.Neg(b.ReduceMin(x, keepdims=0)), b.ReduceMax(x, keepdims=0)
        reach = b.Relu(b.Concat(*(b.Unsqueeze(end, [0]) for end in ends), axis=0))
        reach = local.group(*range(op.rank())).all_reduce(reach, "max")
        # Two numbers with the tensor's range give its scale and zero point, to the bit.
        bounds = b.Mul(reach, np.array([-1, 1], np.float32))
        _, scale, zero_point = b.node(op.type, [bounds], results=3)
        return b.QuantizeLinear(x, scale, zero_point), scale, zero_point

    return Rule([dims(op.rank())], [dims(op.rank())], local=quantize_by_global_range)


@rule("MatMulInteger")
def _integer_matmul(op: Op) -> Rule:
    left, right, result = matmul_labels(op.rank(0), op.rank(1))
    return Rule(
        [left, right, _parameter(op, 2, left, "i"), _parameter(op, 3, right, "j")],
        [result],
        reduced="k",
        flops=2,
        local=lambda local: _unless_nothing_to_add(local, local.same),
    )


@rule("QLinearMatMul")
def _quantized_matmul(op: Op) -> Rule:
    left, right, result = matmul_labels(op.rank(0), op.rank(3))

    def requantize_the_whole_sum(local: Local) -> ir.Value:
        if not local.axes("k"):
            return local.same()[0]
        b, factors = local.b, [local.inputs[at] for at in (0, 3, 2, 5)]
        (part,) = _unless_nothing_to_add(local, lambda: [local.b.MatMulInteger(*factors)])
        total = b.cast(local.group("k").all_reduce(part), ir.DataType.FLOAT)
        of_left, of_right, of_result = (b.widen(local.input(at)) for at in (1, 4, 6))
        if op.rank(1) == 1 and op.rank(0) > 1:
            of_left = b.Unsqueeze(of_left, [1])
        scaled = b.Mul(total, b.Div(b.Mul(of_left, of_right), of_result))
        scaled = b.reshape(scaled, local.result_shape())
        return b.QuantizeLinear(scaled, b.number(1, scaled), local.input(7))

    rows = (_parameter(op, at, left, "i") for at in (1, 2))
    columns = (_parameter(op, at, right, "j") for at in (4, 5))
    return Rule(
        [left, *rows, right, *columns],
        [result],
        crossed="k",
        flops=2,
        local=requantize_the_whole_sum,
    )


def _parameter(op: Op, index: int, matrix: Sequence[Dim], vector: str) -> Labels:
    """A scale or zero point: one number, one for each row or column, or that for each matrix."""
    if not op.has(index):
        return None
    return vector if op.rank(index) == 1 else trailing(matrix, op.rank(index))


def _unless_nothing_to_add(
    local: Local, multiply: Callable[[], Sequence[ir.Value]]
) -> Sequence[ir.Value]:
    """A product, or zeros on a rank with none of `k`, where the kernel would write nothing."""
    if not local.axes("k"):
        return multiply()
    return local.unless_empty(
        local.size("k"), multiply, lambda b: [b.full(local.result_shape(), 0, ir.DataType.INT32)]
    )
