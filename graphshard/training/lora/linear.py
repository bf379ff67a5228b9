"""The nodes that multiply by a stored matrix, in floating point or quantized."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphshard.graph.facts import all_nodes, is_floating, reached, reads, subgraphs
from graphshard.graph.op import Op, op_name

ATTENTION, QUANTIZED_ATTENTION = "com.microsoft.Attention", "com.microsoft.QAttention"
FUSED_PRODUCTS = {"com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul"}
_FLOAT_PRODUCTS = {"MatMul", "Gemm", *FUSED_PRODUCTS, ATTENTION}
_BLOCKED_PRODUCTS = {"com.microsoft.MatMulNBits", "com.microsoft.MatMulBnb4"}
_DYNAMIC_PRODUCT = "com.microsoft.DynamicQuantizeMatMul"
_INTEGER_PRODUCTS = {"MatMulInteger", "com.microsoft.MatMulIntegerToFloat", QUANTIZED_ATTENTION}
_PRODUCTS = {*_FLOAT_PRODUCTS, *_BLOCKED_PRODUCTS, *_INTEGER_PRODUCTS, _DYNAMIC_PRODUCT}
_QUANTIZING = {"QuantizeLinear", "DequantizeLinear"}
_PASSING = {"Cast", "CastLike", "Identity", "Transpose", *_QUANTIZING}
_SUMS = {"Add", "Sum", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}


@dataclass(eq=False)
class Linear:
    """`y = x @ weight`, where `x` and `y` are in floating point."""

    node: ir.Node
    x: ir.Value
    y: ir.Value
    weight: ir.Value
    #: The nodes between the stored weight and `node`, in their order.
    path: list[ir.Node]
    #: Whether the weight is stored as [out, in].
    flipped: bool
    features: tuple[int, int]  # in and out
    dtype: ir.DataType

    @property
    def is_quantized(self) -> bool:
        rounded = any(node.op_type in _QUANTIZING for node in self.path)
        return rounded or not is_floating(self.weight)


def find_linears(graph: ir.Graph) -> list[Linear]:
    products = (node for node in all_nodes(graph) if op_name(node) in _PRODUCTS)
    return list(filter(None, map(_linear, products)))


def last_projections(linears: Sequence[Linear]) -> set[Linear]:
    """Those that feed no other, unless they end a block and are added to its residual stream."""
    feeding = _upstream(each.x for each in linears)
    final = [each for each in linears if each.y not in feeding]
    return {each for each in final if not _joins_stream(each)}


def is_plain(attention: ir.Node) -> bool:
    """Whether a MultiHeadAttention can do all of its work but the projection."""
    op = Op(attention)
    mask, past = (3, 4) if op_name(attention) == ATTENTION else (5, 8)
    is_cached = op.has(past) or any(y.uses() or y.is_graph_output() for y in op.outputs[1:])
    is_square = op.has(mask) and len(op.input(mask).shape or ()) == 4
    return not (is_cached or is_square or op.attribute("do_rotary"))


def _linear(node: ir.Node) -> Linear | None:
    op, name = Op(node), op_name(node)
    if not (op.has(0) and op.has(1)) or (name == QUANTIZED_ATTENTION and not is_plain(node)):
        return None
    weight, path = op.input(1), list[ir.Node]()
    passing = _PASSING | {"Reshape"} if name in _BLOCKED_PRODUCTS else _PASSING
    while (source := weight.producer()) and source.op_type in passing and source.inputs[0]:
        weight = source.inputs[0]
        path.insert(0, source)
    if weight.const_value is None or not weight.is_initializer() or op.input().is_initializer():
        return None
    x, y, shape = op.input(), node.outputs[0], weight.const_value.shape.numpy()
    if name in _BLOCKED_PRODUCTS:
        features, dtype = (op.attribute("K"), op.attribute("N")), _type_of(op.input(2))
        return Linear(node, x, y, weight, path, True, features, dtype) if dtype else None
    if len(shape) != 2:
        return None
    swaps = (n for n in path if n.op_type == "Transpose" and Op(n).attribute("perm", [1])[0])
    flipped = (len(list(swaps)) + bool(op.attribute("transB"))) % 2 == 1
    features = (shape[1], shape[0]) if flipped else (shape[0], shape[1])
    dtype = _type_of(op.input(1)) if name in _FLOAT_PRODUCTS else ir.DataType.FLOAT
    if name in _INTEGER_PRODUCTS:
        source, scaled = x.producer(), _scaled(y) if name == "MatMulInteger" else y
        if not (source and source.op_type == "DynamicQuantizeLinear" and scaled):
            return None
        x, y = Op(source).input(), scaled
    if not (dtype and dtype.is_floating_point()):
        return None
    return Linear(node, x, y, weight, path, flipped, features, dtype)


def _type_of(value: ir.Value) -> ir.DataType | None:
    """Of a weight or a form of it. A file need not declare it."""
    while (source := value.producer()) and not value.dtype:
        op = Op(source)
        if stated := op.attribute("to") or op.attribute("output_dtype"):
            return ir.DataType(stated)
        if not op.has(at := int(op.type in ("CastLike", "DequantizeLinear"))):
            return None
        value = op.input(at)
    return value.const_value.dtype if value.const_value is not None else value.dtype


def _scaled(sums: ir.Value) -> ir.Value | None:
    """A MatMulInteger's result, once it is cast and multiplied by the scales."""
    for op_type in "Cast", "Mul":
        if [node.op_type for node in sums.consumers()] != [op_type]:
            return None
        sums = sums.consumers()[0].outputs[0]
    return sums


def _joins_stream(linear: Linear) -> bool:
    stream = {value for value in _upstream([linear.x]) if not value.is_initializer()}
    after = reached([linear.y], lambda v: (y for n in _data_readers(v) for y in n.outputs))
    sums = (node for value in after for node in value.consumers() if node.op_type in _SUMS)
    return any(not stream.isdisjoint(node.inputs) for node in sums)


def _data_readers(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if node.op_type != "Shape"]


def _upstream(ends: Iterable[ir.Value]) -> set[ir.Value]:
    def sources(value: ir.Value) -> list[ir.Value]:
        if (node := value.producer()) is None or node.op_type == "Shape":
            return []
        return [*reads(node), *(end for inner in subgraphs(node) for end in inner.outputs)]

    return reached(ends, sources)
