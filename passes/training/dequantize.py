"""Multiply by quantized weights in floating point, and dequantize each just before its product.

    q, s, z = DynamicQuantizeLinear (x)
    i = MatMulInteger (q, codes, z, zero)      →     w = Mul (Sub (codes, zero), scale)
    y = Mul (Cast (i), Mul (s, scale))               y = MatMul (x, w)

A dynamic scale spans the batch, so its rounding would tie a row's gradient to the other rows, and
to how the batch is cut. Evaluation keeps that rounding.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import known_shape, shape_of
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.program import replace_value
from graphshard.graph.quantized import dequantizing_nodes, is_dynamic_scale
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.training.results import TrainingSetup
from graphshard.sharding.size import product

_FLOAT = ir.DataType.FLOAT
_NARROW = {ir.DataType[name] for name in ("INT2", "UINT2", "INT4", "UINT4")}
# The place of the zero point, in the ops that take codes of those types.
_ZERO_POINT = {"DequantizeLinear": 2, "com.microsoft.GatherBlockQuantized": 3}
_DYNAMIC = "DynamicQuantizeLinear"


class Dequantize(Pass):
    name = "dequantize"
    requires = GraphState.SIZED

    setup: TrainingSetup

    def run(self) -> None:
        changed = False
        for node in list(self.graph):
            if op_name(node) == "com.microsoft.MatMulNBits":  # at level 4 it rounds its input
                node.attributes.pop("accuracy_level", None)
            elif op_name(node) in _ZERO_POINT and _has_narrow_codes(node):
                _widen_codes(node)
            elif not self.setup.evaluates and (rewrite := _REWRITES.get(op_name(node))):
                changed = True
                with suppress(NoRule):  # it then has no gradient, which is reported if one is due
                    rewrite(Builder(self.program, node), Op(node))
        if changed:
            self.program.remove_unused()
        self._dequantize_late()

    def _dequantize_late(self) -> None:
        """Quantizers put every weight's DequantizeLinear at the start of the graph."""
        placed: set[ir.Node] = set()
        for user in [node for node in self.graph if not dequantizing_nodes(node.outputs[0])]:
            for value in filter(None, user.inputs):
                if due := [node for node in dequantizing_nodes(value) if node not in placed]:
                    self.graph.remove(due)
                    user.prepend(due)
                    placed.update(due)
        self.program.sort()


def _codes(node: ir.Node) -> list[ir.Value]:
    at = _ZERO_POINT[op_name(node)]
    return list(filter(None, [node.inputs[0], *node.inputs[at : at + 1]]))


def _has_narrow_codes(node: ir.Node) -> bool:
    """Whether they are weights that only this node reads, in a form that bytes can stand for."""
    op = Op(node)
    if op.type == "GatherBlockQuantized":
        axes = op.attribute("gather_axis", 0), op.attribute("quantize_axis", 1)
        if [axis % op.rank() for axis in axes] != [0, op.rank() - 1]:
            return False
    return all(
        v.dtype in _NARROW and v.is_initializer() and len(v.uses()) == 1 for v in _codes(node)
    )


def _widen_codes(node: ir.Node) -> None:
    """Ranks hold no type of less than a byte. A table of bytes is unsigned, and centered on 128."""
    is_table = node.op_type == "GatherBlockQuantized"
    dtype, center = (ir.DataType.UINT8, 128) if is_table else (ir.DataType.INT8, 0)

    def widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.tensor((tensor.numpy().astype(np.int16) + center).astype(dtype.numpy()))

    for value in _codes(node):
        assert value.const_value is not None
        shape = ir.Shape(value.const_value.shape.numpy())
        value.const_value = ir.LazyTensor(partial(widened, value.const_value), dtype, shape)
        value.dtype = dtype
    if is_table:
        node.attributes.add(ir.AttrInt64("bits", 8))


def _source(value: ir.Value, op_type: str) -> Op | None:
    node = value.producer()
    return Op(node) if node and op_name(node) == op_type else None


def _only_user(value: ir.Value, op_type: str) -> Op:
    users = value.consumers()
    if len(users) != 1 or op_name(users[0]) != op_type or value.is_graph_output():
        raise NoRule(f"no {op_type} follows")
    return Op(users[0])


def _factors(scale: ir.Value) -> list[ir.Value]:
    mul = _source(scale, "Mul")
    return [scale] if mul is None else [*_factors(mul.input(0)), *_factors(mul.input(1))]


def _optional(op: Op, index: int) -> ir.Value | None:
    return op.input(index) if op.has(index) else None


def _weight(
    b: Builder, codes: ir.Value, zero: ir.Value | None, scales: Sequence[ir.Value]
) -> ir.Value:
    """onnxruntime's DequantizeLinear is slow with a scale for each column."""
    weight = b.DequantizeLinear(codes, np.ones((), np.float32))
    if zero is not None:
        weight = b.Sub(weight, b.cast(zero, _FLOAT))
    for scale in scales:
        weight = b.Mul(weight, scale)
    return weight


def _operands(
    b: Builder, op: Op, zeros: tuple[int, int], scales: Sequence[ir.Value]
) -> tuple[ir.Value, ir.Value]:
    """The real numbers that the first two inputs stand for, given all scales of their product."""
    factors = [factor for scale in scales for factor in _factors(scale)]

    def unrounded(at: int) -> ir.Value:
        source = _source(op.input(at), _DYNAMIC)
        if not source or _optional(op, zeros[at]) is not source.outputs[2]:
            raise NoRule("its input is not quantized dynamically")
        if source.outputs[1] not in factors:
            raise NoRule("its result is not scaled back")
        factors.remove(source.outputs[1])
        return source.input()

    x = unrounded(0)
    if _source(op.input(1), _DYNAMIC) and len(factors) == 1:
        return x, unrounded(1)
    by_column = op.type != "ConvInteger" and op.rank(1) > 1
    for factor in factors:
        if (
            (shape := shape_of(factor)) is None
            or is_dynamic_scale(factor)
            or len(shape) > op.rank(1)
        ):
            raise NoRule("it has a scale that is not its weight's")
        if product(shape[-2:-1] if by_column else shape) != 1:
            raise NoRule("it has a scale that is not its weight's")
    return x, _weight(b, op.input(1), _optional(op, zeros[1]), factors)


def _stand_in(
    b: Builder, op: Op, op_type: str, operands: Sequence[ir.Value | None], domain: str = ""
) -> Sequence[ir.Value]:
    """A float op with the name of `op`, by which plans and stages know it."""
    like = [(_FLOAT, shape_of(value)) for value in op.outputs]
    results = b.node(op_type, operands, op.node.attributes, domain=domain, like=like)
    b.nodes[-1].name = op.node.name
    b.nodes[-1].metadata_props.update(op.node.metadata_props)
    return results


def _integer_product(b: Builder, op: Op) -> None:
    cast = _only_user(op.outputs[0], "Cast")
    mul = _only_user(cast.outputs[0], "Mul")
    scale = mul.input(1 if mul.input(0) is cast.outputs[0] else 0)
    if scale.dtype != _FLOAT or mul.result_shape() != op.result_shape():
        raise NoRule("its result is not scaled back")
    b = Builder(b.program, mul.node)  # the scale may be made after `op`
    operands = _operands(b, op, (2, 3), [scale])
    replace_value(mul.outputs[0], _stand_in(b, op, op.type.removesuffix("Integer"), operands)[0])


def _linear(b: Builder, op: Op, operands: Sequence[ir.Value], bias: int) -> None:
    (y,) = _stand_in(b, op, "MatMul", operands)
    replace_value(op.outputs[0], b.Add(y, op.input(bias)) if op.has(bias) else y)


def _integer_to_float(b: Builder, op: Op) -> None:
    _linear(b, op, _operands(b, op, (4, 5), [op.input(2), op.input(3)]), bias=6)


def _dynamic_matmul(b: Builder, op: Op) -> None:
    _linear(b, op, [op.input(), _weight(b, op.input(1), _optional(op, 3), [op.input(2)])], bias=4)


def _attention(b: Builder, op: Op) -> None:
    x, weight = _operands(b, op, (6, 7), [op.input(3), op.input(4)])
    operands = [x, weight, op.input(2), _optional(op, 5), _optional(op, 8)]
    _replace_all(op, _stand_in(b, op, "Attention", operands, op.node.domain))


def _lstm(b: Builder, op: Op) -> None:
    """Its weights are [directions, inputs, gates], with one scale or a row of them a direction."""

    def weight(at: int, scale_at: int) -> ir.Value:
        directions, *columns = known_shape(op.input(scale_at))
        scale, zero = (
            b.reshape(op.input(each), [directions, 1, product(columns)])
            for each in (scale_at, scale_at + 1)
        )
        return b.Transpose(_weight(b, op.input(at), zero, [scale]), perm=[0, 2, 1])

    operands = [op.input(), weight(1, 8), weight(2, 10), *op.inputs[3:8]]
    _replace_all(op, _stand_in(b, op, "LSTM", operands))


def _replace_all(op: Op, results: Sequence[ir.Value]) -> None:
    for old, new in zip(op.outputs, results, strict=True):
        if old.name:
            replace_value(old, new)


def _round_trip(b: Builder, op: Op) -> None:
    source = _source(op.input(), _DYNAMIC)
    if source and tuple(op.inputs) == tuple(source.outputs):
        replace_value(op.outputs[0], b.Identity(source.input()))


_REWRITES: dict[str, Callable[[Builder, Op], None]] = {
    "ConvInteger": _integer_product,
    "DequantizeLinear": _round_trip,
    "MatMulInteger": _integer_product,
    "com.microsoft.DynamicQuantizeLSTM": _lstm,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_matmul,
    "com.microsoft.MatMulIntegerToFloat": _integer_to_float,
    "com.microsoft.QAttention": _attention,
}
