"""Nodes that compute symbolic sizes at run time."""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from graphshard.graph.facts import mark_arithmetic, set_contents, set_shape
from graphshard.graph.program import Program
from graphshard.sharding.size import (
    Atom,
    Size,
    as_atom,
    at_least,
    is_static,
    maximum,
    product,
    terms,
)
from graphshard.sharding.spec import COORDINATE_PREFIX


class Arithmetic:
    """Each size is computed once, in the outermost graph that can know it.

    Nodes are appended, so the graph needs sorting afterwards.
    """

    def __init__(self, program: Program) -> None:
        self._program = program

    def vector(self, sizes: Sequence[Size]) -> ir.Value:
        """An int64 vector of `sizes`."""
        sizes = tuple(sizes)
        if is_static(sizes):
            return self._program.constant(np.array(sizes, np.int64))
        if len(sizes) == 1:
            return self._once(sizes, (1,), lambda: self._polynomial(sizes[0]))
        return self._once(sizes, (len(sizes),), lambda: self._node("Concat", *sizes, axis=0))

    def scalar(self, size: Size) -> ir.Value:
        """An int64 scalar."""
        if isinstance(size, int):
            return self._program.constant(np.array(size, np.int64))
        return self._once((size,), (), lambda: self._node("Squeeze", size, 0))

    def _once(
        self, sizes: tuple[Size, ...], shape: tuple[int, ...], make: Callable[[], ir.Value]
    ) -> ir.Value:
        key: Hashable = sizes, shape
        value = self._program.computed.get(key)
        if value is None or value.graph is None:
            value = self._program.computed[key] = make()
            set_shape(value, shape)
            set_contents(value, np.array(sizes, object).reshape(shape))
        return value

    def _polynomial(self, size: Size) -> ir.Value:
        if atom := as_atom(size):
            return self._atom(atom)
        parts = [count * product(a.size for a in m) for m, count in terms(size).items()]
        if len(parts) > 1:
            last = sum(parts[len(parts) // 2 :])  # by halves, so that a long sum stays shallow
            subtracts = all(count < 0 for count in terms(last).values())
            op_type = "Sub" if subtracts else "Add"
            return self._node(op_type, size - last, -last if subtracts else last)
        ((monomial, count),) = terms(size).items()
        factors: list[Size] = [atom.size for atom in monomial] + ([count] if count != 1 else [])
        return self._node("Mul", product(factors[:-1]), factors[-1])

    def _atom(self, atom: Atom) -> ir.Value:
        if not atom.function:
            return self._symbol(atom.text)
        left, right = atom.arguments
        if atom.function == "broadcast":
            is_one = self._node("Equal", left, 1)
            is_one.dtype = ir.DataType.BOOL
            return self._node("Where", is_one, right, left)
        if atom.function != "floordiv":
            return self._node(atom.function.title(), left, right)
        # This may stand outside the branch that made sure of a divisor above 0.
        divisor = maximum(right, 1)
        if at_least(left, 0):
            return self._node("Div", left, divisor)
        return self._node("Div", self._node("Sub", left, self._node("Mod", left, divisor)), divisor)

    def _symbol(self, name: str) -> ir.Value:
        if name.startswith(COORDINATE_PREFIX):
            coordinate = ir.val(name, ir.DataType.INT64, [1])
            self._program.graph.inputs.append(coordinate)
            return coordinate
        value, dim = self._program.symbols.origins[name]
        if dim is None:
            shape = self._node("Shape", value)
            set_shape(shape, None)
            return self._node("Shape", shape)
        return self._node("Shape", value, start=dim, end=dim + 1)

    def _node(self, op_type: str, *operands: Size | ir.Value, **attributes: int) -> ir.Value:
        inputs = [x if isinstance(x, ir.Value) else self.vector([x]) for x in operands]
        name = self._program.name("size")
        node = ir.node(
            op_type, inputs, attributes, outputs=[ir.val(name, ir.DataType.INT64)], name=name
        )
        mark_arithmetic(node)
        set_shape(node.outputs[0], (1,))
        reduce(self._inner, (value.graph for value in inputs), self._program.graph).append(node)
        return node.outputs[0]

    def _inner(self, first: ir.Graph, second: ir.Graph | None) -> ir.Graph:
        assert second is not None
        if first is second or second is self._program.graph:
            return first
        return second if first is self._program.graph or second in first.subgraphs() else first
