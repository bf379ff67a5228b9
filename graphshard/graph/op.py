"""A node as rules see it."""

from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from graphshard.graph.facts import Contents, constant_of, contents_of, shape_of
from graphshard.sharding.size import Shape

# On a node in a form that no rule was written for: the words that follow its op's name.
UNFAMILIAR = "unfamiliar"


class NoRule(Exception):
    """Raised by a rule that cannot speak for this node. The message says why."""


class Op:
    """A node's attributes, and its values' global shapes and known contents.

    Inputs and outputs go by position. Asking for something unknown raises `NoRule`.
    """

    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self.type: str = node.op_type + node.meta.data.get(UNFAMILIAR, "")
        self.inputs = node.inputs
        self.outputs = node.outputs
        self._shapes = [shape_of(value) if value else None for value in node.inputs]
        self._result_shapes = [shape_of(value) for value in node.outputs]

    def has(self, index: int) -> bool:
        """Whether an optional input is given."""
        return index < len(self.inputs) and self.inputs[index] is not None

    def has_result(self, index: int) -> bool:
        return index < len(self.outputs) and bool(self.outputs[index].name)

    def input(self, index: int = 0) -> ir.Value:
        if not self.has(index) or (value := self.inputs[index]) is None:
            raise NoRule(f"it has no input {index}")
        return value

    def dtype(self, index: int = 0) -> ir.DataType:
        if (dtype := self.input(index).dtype) is None:
            raise NoRule(f"the type of {self.input(index).name!r} is unknown")
        return dtype

    def shape(self, index: int = 0) -> Shape:
        return _known(self.input(index), self._shapes[index])

    def shapes(self) -> list[Shape]:
        """The shapes of all inputs that are given."""
        return [self.shape(index) for index in range(len(self.inputs)) if self.has(index)]

    def result_shape(self, index: int = 0) -> Shape:
        return _known(self.outputs[index], self._result_shapes[index])

    def rank(self, index: int = 0) -> int:
        return len(self.shape(index))

    def attribute(self, name: str, default: Any = None) -> Any:
        attribute = self.node.attributes.get(name)
        return default if attribute is None else attribute.value

    def axis(self, default: int = 0, rank: int | None = None) -> int:
        """The `axis` attribute, counted from the front of the first input."""
        axis: int = self.attribute("axis", default)
        return axis + (self.rank() if rank is None else rank) if axis < 0 else axis

    def contents(self, index: int = 0) -> Contents:
        """The elements of a small input: sizes, or None for those that are unknown."""
        if (contents := contents_of(self.input(index))) is None:
            raise NoRule(f"{self.input(index).name!r} is known only at run time")
        return contents

    def sizes(self, index: int) -> Shape:
        """The elements of a small integer input, as sizes."""
        sizes = tuple(self.contents(index).flat)
        if None in sizes:
            raise NoRule(f"{self.input(index).name!r} is known only at run time")
        return sizes

    def constant(self, index: int) -> NDArray[Any]:
        if (array := constant_of(self.input(index))) is None:
            raise NoRule(f"{self.input(index).name!r} is not a small constant")
        return array

    def axes(self, index: int, rank: int | None = None) -> list[int] | None:
        """An optional input of axes, counted from the front."""
        if not self.has(index):
            return None
        rank = self.rank() if rank is None else rank
        return [axis + rank if axis < 0 else axis for axis in map(int, self.constant(index).flat)]


def op_name(node: ir.Node) -> str:
    """The name that rules are registered under: `MatMul`, `com.microsoft.FastGelu`.

    An unfamiliar node has a name that no table has: `MatMul at opset 40`.
    """
    name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    novelty: str = node.meta.data.get(UNFAMILIAR, "")
    return name + novelty


def _known(value: ir.Value, shape: Shape | None) -> Shape:
    if shape is None:
        raise NoRule(f"{value.name!r} is not a tensor of known rank")
    return shape
