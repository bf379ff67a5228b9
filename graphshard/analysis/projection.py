"""The last projection of a model: from hidden states to logits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from graphshard.graph.facts import constant_of, is_floating, shape_of
from graphshard.graph.op import Op, op_name

_SAME_ELEMENTS = {"Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


class Read(NamedTuple):
    """An operand, and the node that reads it."""

    value: ir.Value
    node: ir.Node


@dataclass(frozen=True)
class Projection:
    product: ir.Node
    weight: Read
    by_class: bool  # the weight has a row for each class, and not a column
    bias: Read | None = None
    # What then happens to each logit: a factor, or None for the Tanh of a soft cap.
    steps: tuple[float | None, ...] = ()

    @property
    def hidden(self) -> Read:
        return Read(Op(self.product).input(), self.product)

    @property
    def is_quantized(self) -> bool:
        return self.product.op_type == "MatMulNBits"

    @property
    def quantization(self) -> list[ir.Value]:
        """The scales of a quantized weight, and its zero points if it has any."""
        return list(filter(None, self.product.inputs[2:4])) if self.is_quantized else []


def find_projection(logits: ir.Value, may_take: Callable[[ir.Node], bool]) -> Projection | None:
    node, shape = logits.producer(), shape_of(logits)
    if node is None or not shape or not is_floating(logits) or not may_take(node):
        return None
    op, name = Op(node), op_name(node)
    if name in ("MatMul", "Gemm", "com.microsoft.MatMulNBits"):
        return _of_product(op, may_take)
    operands = list(filter(None, node.inputs))
    if name in ("Add", "Mul"):
        operands.sort(key=lambda value: -len(shape_of(value) or ()))
    elif name not in (*_SAME_ELEMENTS, "Div", "Tanh"):
        return None
    first, other = operands[0], operands[-1]
    if (shape_of(first) or ())[-1:] != shape[-1:]:
        return None
    if not (found := find_projection(first, may_take)):
        return None
    if name == "Add":
        is_bias = shape_of(other) == shape[-1:] and not found.bias and not found.steps
        return replace(found, bias=Read(other, node)) if is_bias else None
    if name in _SAME_ELEMENTS:
        return found
    if name == "Tanh":
        return replace(found, steps=(*found.steps, None))
    if (number := constant_of(other)) is None or number.size != 1 or not number.item():
        return None
    return replace(found, steps=(*found.steps, number.item() ** (1 if name == "Mul" else -1)))


def _of_product(op: Op, may_take: Callable[[ir.Node], bool]) -> Projection | None:
    weight, quantized = Read(op.input(1), op.node), op.type == "MatMulNBits"
    bias = Read(op.input(at), op.node) if op.has(at := 5 if quantized else 2) else None
    if bias and shape_of(bias.value) != op.result_shape()[-1:]:
        return None
    if quantized:
        return None if op.has(4) else Projection(op.node, weight, True, bias)
    scaled = op.attribute("alpha", 1) != 1 or op.attribute("beta", 1) != 1
    if scaled or op.attribute("transA") or len(shape_of(weight.value) or ()) != 2:
        return None
    by_class, source = bool(op.attribute("transB")), weight.value.producer()
    flips = source and op_name(source) == "Transpose" and Op(source).attribute("perm", [1])[0]
    if source and flips and may_take(source):
        weight, by_class = Read(Op(source).input(), source), not by_class
    return Projection(op.node, weight, by_class, bias)
