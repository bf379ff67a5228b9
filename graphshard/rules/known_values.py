"""What the ops that make a value say of its elements, so that a partial sum may pass it."""

import numpy as np
import onnx_ir as ir

from graphshard.graph.facts import constant_of
from graphshard.graph.op import Op, op_name

# Each element of the first result is one of the first operand's.
_PICKING = """Cast Expand Flatten Gather GatherElements GatherND Identity Reshape Slice Split
    Squeeze Tile TopK Transpose Unsqueeze"""
_PICKS = frozenset(_PICKING.split())
_MAX_DEPTH = 8  # of arithmetic on routing weights


def is_zero(value: ir.Value) -> bool:
    """As the start of a sum over experts is."""
    source, op = _source(value)
    if op and op_name(op.node) == "ConstantOfShape":
        fill = op.attribute("value")
        return fill is None or not fill.numpy().any()
    constant = constant_of(source)
    return constant is not None and not constant.any()


def is_routing_weight(value: ir.Value, depth: int = _MAX_DEPTH) -> bool:
    """Whether it holds probabilities, perhaps normalized or scaled, and so no infinity."""
    _, op = _source(value)
    if op is None or not depth:
        return False
    match op_name(op.node):
        case "Softmax" | "Sigmoid":
            return True
        case "ScatterElements":
            return is_zero(op.input()) and is_routing_weight(op.input(2), depth - 1)
        case "Mul":
            return is_finite_constant(op.input(1)) and is_routing_weight(op.input(), depth - 1)
        case "Div":
            return _sums(op.input(1), op.input()) and is_routing_weight(op.input(), depth - 1)
    return False


def is_finite_constant(value: ir.Value) -> bool:
    constant = constant_of(value)
    return constant is not None and bool(np.isfinite(constant).all())


def _sums(total: ir.Value, terms: ir.Value) -> bool:
    """Whether `total` is a sum of `terms`, with or without an epsilon."""
    _, op = _source(total)
    if op and op_name(op.node) == "Add" and is_finite_constant(op.input(1)):
        _, op = _source(op.input())
    return op is not None and op_name(op.node) == "ReduceSum" and op.input() is terms


def _source(value: ir.Value) -> tuple[ir.Value, Op | None]:
    """The value whose elements these are, and the op that makes it."""
    while (node := value.producer()) and op_name(node) in _PICKS and node.inputs[0]:
        if node.op_type == "TopK" and value.index():
            break
        value = node.inputs[0]
    return value, Op(node) if node else None
