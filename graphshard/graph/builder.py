"""Adding nodes, each with its results' types and shapes inferred."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from graphshard.format import ops
from graphshard.graph.arithmetic import Arithmetic
from graphshard.graph.facts import is_arithmetic, known_shape, mark_arithmetic, set_shape, shape_of
from graphshard.graph.program import Program
from graphshard.sharding.size import Shape, Size, clamp

# A list or tuple of sizes becomes an int64 vector, one size an int64 scalar, an array a constant.
Operand: TypeAlias = ir.Value | NDArray[Any] | Sequence[Size] | Size | None

# Types that onnxruntime's CPU kernels for Where and for arithmetic lack, and what holds them.
_WIDER = {
    ir.DataType.BOOL: ir.DataType.INT32,
    ir.DataType.INT8: ir.DataType.INT32,
    ir.DataType.UINT8: ir.DataType.INT32,
    ir.DataType.INT16: ir.DataType.INT32,
    ir.DataType.UINT16: ir.DataType.INT32,
    ir.DataType.UINT32: ir.DataType.INT64,
    ir.DataType.UINT64: ir.DataType.INT64,
    ir.DataType.FLOAT16: ir.DataType.FLOAT,
    ir.DataType.BFLOAT16: ir.DataType.FLOAT,
}


class Builder:
    """Inserts nodes before a node, or at the end of a graph. Any op is a method:

    `b.Reshape(b.Add(x, y), [batch * 2, 64], allowzero=1)`
    """

    def __init__(
        self, program: Program, place: ir.Node | ir.Graph, hint: str | None = None
    ) -> None:
        self.program = program
        self.nodes: list[ir.Node] = []
        self._place = place
        self._hint = hint or (place.outputs[0].name if isinstance(place, ir.Node) else None)
        self._arithmetic = Arithmetic(program)

    @classmethod
    def at_place_of(cls, other: Builder) -> Self:
        return cls(other.program, other._place, other._hint)

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *operands, **attributes: self.node(op_type, operands, attributes)[0]

    def node(
        self,
        op_type: str,
        operands: Sequence[Operand],
        attributes: Mapping[str, Any] | None = None,
        *,
        results: int | Sequence[bool] = 1,
        domain: str = "",
        like: Sequence[tuple[ir.DataType | None, Shape | None]] | None = None,
    ) -> Sequence[ir.Value]:
        """Add any node. `results` counts them, or says of each optional one whether it is wanted.

        `like` gives the results' types and shapes where they are known, in place of inference.
        """
        name = self.program.name(f"{self._hint}/{op_type}" if self._hint else op_type)
        wanted = [True] * (len(like or ()) or results) if isinstance(results, int) else results
        names = [name, *(self.program.name(name) for _ in wanted[1:])]
        outputs = [ir.Value(name=name) for name in names]
        inputs = [None if operand is None else self.value(operand) for operand in operands]
        node = ir.node(op_type, inputs, attributes or {}, domain=domain, outputs=outputs, name=name)
        if isinstance(self._place, ir.Node):
            self._place.prepend(node)
        else:
            self._place.append(node)
        self.nodes.append(node)
        for value, keep in zip(outputs, wanted, strict=True):
            value.name = value.name if keep else ""
        if like is None:
            self._infer(node)
        for value, (dtype, shape) in zip(outputs, like or (), strict=False):
            value.type = ir.TensorType(dtype) if dtype else None
            set_shape(value, shape)
        return outputs

    def _infer(self, node: ir.Node) -> None:
        self.program.inference.infer(node)

    def value(self, operand: Operand) -> ir.Value:
        assert operand is not None
        if isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, np.ndarray):
            return self.program.constant(operand)
        if isinstance(operand, Sequence):
            return self._arithmetic.vector(operand)
        return self._arithmetic.scalar(operand)

    def number(self, number: float | Size, like: ir.Value) -> ir.Value:
        """A scalar with the element type of `like`."""
        assert like.dtype is not None
        if isinstance(number, int | float):
            return self.value(np.array(number).astype(like.dtype.numpy()))
        return self.cast(self.value(number), like.dtype)

    def cast(self, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        assert dtype is not None
        return value if value.dtype == dtype else self.Cast(value, to=dtype)

    def widen(self, value: ir.Value) -> ir.Value:
        """`value` in a type that every arithmetic op has a kernel for, and that casts back."""
        assert value.dtype is not None
        return self.cast(value, _WIDER.get(value.dtype, value.dtype))

    def reshape(self, value: ir.Value, shape: Sequence[Size]) -> ir.Value:
        """A Reshape that is right for empty tensors too."""
        if shape_of(value) == tuple(shape):
            return value
        like = [(value.dtype, tuple(shape))]
        return self.node("Reshape", [value, shape], {"allowzero": 1}, like=like)[0]

    def full(self, shape: Sequence[Size], number: float, dtype: ir.DataType | None) -> ir.Value:
        assert dtype is not None
        stored = _WIDER[dtype] if dtype == ir.DataType.BFLOAT16 else dtype
        fill = ir.tensor(np.array([number]).astype(stored.numpy()))
        return self.cast(self.ConstantOfShape(list(shape), value=fill), dtype)

    def where(self, condition: ir.Value, value: ir.Value, other: ir.Value | float) -> ir.Value:
        """A Where for every numeric type."""
        wide = value if value.dtype == ir.DataType.FLOAT16 else self.widen(value)
        if isinstance(other, ir.Value):
            other = self.cast(other, wide.dtype)
        else:
            other = self.number(other, wide)
        return self.cast(self.Where(condition, wide, other), value.dtype)

    def branch(
        self,
        condition: ir.Value,
        then: Callable[[Builder], Sequence[ir.Value]],
        otherwise: Callable[[Builder], Sequence[ir.Value]],
    ) -> Sequence[ir.Value]:
        """An If, whose results have the types and shapes of those of `otherwise`."""
        graphs = {}
        for key, build in ("then_branch", then), ("else_branch", otherwise):
            graph = graphs[key] = ir.Graph([], [], nodes=[], name=self.program.name(key))
            inner = Builder(self.program, graph, self._hint)
            graph.outputs.extend([inner.Identity(value) for value in build(inner)])
        like = [(value.dtype, shape_of(value)) for value in graph.outputs]
        return self.node("If", [condition], graphs, like=like)

    def branch_on_size(
        self,
        size: Size,
        positive: Callable[[Builder], Sequence[ir.Value]],
        otherwise: Callable[[Builder], Sequence[ir.Value]],
    ) -> Sequence[ir.Value]:
        """An If of which the planner can tell the branch. Its branches' shapes may differ."""
        if isinstance(size, int):
            return (positive if size > 0 else otherwise)(self)
        results = self.branch(self.Greater(size, 0), positive, otherwise)
        node, taken = self.nodes[-1], clamp(size, 0, 1)
        node.metadata_props[ops.THEN_IF_POSITIVE] = str(size)
        for result, end in zip(results, node.attributes["then_branch"].value.outputs, strict=True):
            pairs = zip(known_shape(end), known_shape(result), strict=True)
            set_shape(result, tuple(other + taken * (own - other) for own, other in pairs))
        return results

    def require(self, holds: ir.Value, sentence: str) -> None:
        """Make the run fail, also in stock onnxruntime, unless the one bool in `holds` is true."""
        first = len(self.nodes)
        index = self.Cast(self.Not(holds), to=ir.DataType.INT64)
        self.Gather(np.zeros(1, np.int64), index)
        check = self.nodes[-1]
        check.name = self.program.name(f"graphshard requires that {sentence}")
        check.metadata_props[ops.REQUIRES] = sentence
        if (source := holds.producer()) and is_arithmetic(source):
            for node in self.nodes[first:]:
                mark_arithmetic(node)


class Draft(Builder):
    """Adds nodes before types and shapes are inferred."""

    def _infer(self, node: ir.Node) -> None:
        pass
