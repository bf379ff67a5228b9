"""Which values of a graph are quantized, and which are their scales."""

import re

import onnx_ir as ir

from graphshard.graph.op import Op, op_name

_QUANTIZED_OP = re.compile(r"[Qq]uantize|Integer|NBits|Bnb4|^Q[A-Z]")
# The floating-point operands that are no scale or zero point: activations and biases.
_REAL_OPERANDS = {
    "DynamicQuantizeLinear": (0,),
    "DynamicQuantizeLSTM": (0, 3, 5, 6, 7),
    "DynamicQuantizeMatMul": (0, 4),
    "MatMulIntegerToFloat": (6,),
    "MatMulNBits": (0, 5),
    "QAttention": (2,),
    "QuantizeLinear": (0,),
}
_DEQUANTIZE = {"DequantizeLinear", "com.microsoft.DequantizeLinear"}
_ON_A_WEIGHT = {
    *_DEQUANTIZE,
    "Cast",
    "Identity",
    "Mul",
    "Reshape",
    "Squeeze",
    "Sub",
    "Transpose",
    "Unsqueeze",
}


def is_quantized_operand(op_type: str, position: int) -> bool:
    """Whether the operand is a tensor of codes, a scale or a zero point."""
    return bool(_QUANTIZED_OP.search(op_type)) and position not in _REAL_OPERANDS.get(op_type, ())


def is_dynamic_scale(value: ir.Value | None) -> bool:
    if value is None or (source := value.producer()) is None:
        return False
    return op_name(source) == "DynamicQuantizeLinear" and value.index() == 1


def dequantizing_nodes(value: ir.Value) -> list[ir.Node]:
    """The nodes that make `value` of a stored quantized weight and no activation, in order."""
    nodes = _from_stored(value) or []
    return nodes if any(op_name(node) in _DEQUANTIZE for node in nodes) else []


def _from_stored(value: ir.Value) -> list[ir.Node] | None:
    """The way along first operands. None unless all operands on it come from initializers."""
    nodes: list[ir.Node] = []
    while (node := value.producer()) and op_name(node) in _ON_A_WEIGHT:
        nodes.append(node)
        value = Op(node).input()
    if not value.is_initializer():
        return None
    others = (node.inputs[1] for node in nodes if node.op_type in ("Mul", "Sub"))
    return nodes[::-1] if all(v and _from_stored(v) is not None for v in others) else None


def holds_codes(value: ir.Value) -> bool:
    """Whether the value is a quantized activation, or was computed from one in integers."""
    stack, seen = [value], {value}
    while stack:
        each = stack.pop()
        if (source := each.producer()) is None or not _may_hold_codes(each.dtype):
            continue
        if _QUANTIZED_OP.search(source.op_type):
            return True
        stack += (new := set(filter(None, source.inputs)) - seen)
        seen |= new
    return False


def _may_hold_codes(dtype: ir.DataType | None) -> bool:
    if dtype is None or dtype in (ir.DataType.BOOL, ir.DataType.STRING):
        return False
    return dtype.bitwidth <= (8 if dtype.is_floating_point() else 32)
