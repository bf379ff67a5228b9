"""What a gradient rule sees, what it builds with, and the tables that hold the rules."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import onnx_ir as ir

from graphshard.graph.builder import Builder, Operand
from graphshard.graph.facts import is_floating, shape_of
from graphshard.graph.op import NoRule, Op
from graphshard.sharding.size import Shape, Size

_BACKWARD, _TERMS = "backward", "gradient terms"


def is_backward(node: ir.Node) -> bool:
    """Whether `differentiate` added the node. Size arithmetic is shared, and does not count."""
    return _BACKWARD in node.meta


def forward_of(node: ir.Node) -> ir.Node | None:
    """The model's node that a backward node helps to differentiate, if there is one."""
    origin: ir.Node | None = node.meta.get(_BACKWARD)
    return origin


def gradient_terms(node: ir.Node) -> dict[ir.Value, list[ir.Value]]:
    """What a forward node adds to the gradient of each value that it reads, once for each use."""
    terms: dict[ir.Value, list[ir.Value]] = node.meta.setdefault(_TERMS, {})
    return terms


def known_shape(value: ir.Value) -> Shape:
    if (shape := shape_of(value)) is None:
        raise NoRule(f"{value.name!r} is not a tensor of known rank")
    return shape


class BackwardBuilder(Builder):
    """Marks its nodes, and gives a Python float the type of the operand beside it."""

    origin: ir.Node | None = None

    def node(
        self,
        op_type: str,
        operands: Sequence[Operand | float],
        attributes: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Sequence[ir.Value]:
        floating = [x for x in operands if isinstance(x, ir.Value) and is_floating(x)]
        typed = [self.number(x, floating[0]) if isinstance(x, float) else x for x in operands]
        results = super().node(op_type, typed, attributes, **options)
        if not isinstance(self, ForwardBuilder):
            self.nodes[-1].meta[_BACKWARD] = self.origin
        return results

    def shaped(
        self, shape: Sequence[Size], op_type: str, *operands: Operand, **attributes: Any
    ) -> ir.Value:
        """A node whose result has the type of its first operand and a shape that is known."""
        like = [(self.value(operands[0]).dtype, tuple(shape))]
        return self.node(op_type, operands, attributes, like=like)[0]

    def expand(self, value: ir.Value, shape: Sequence[Size]) -> ir.Value:
        if shape_of(value) == tuple(shape):
            return value
        return self.shaped(shape, "Expand", value, shape)

    def sum(self, value: ir.Value, dims: Collection[int], *, keep: bool = True) -> ir.Value:
        return self.ReduceSum(value, sorted(dims), keepdims=int(keep)) if dims else value

    def mean(self, value: ir.Value, dims: Collection[int]) -> ir.Value:
        return self.ReduceMean(value, sorted(dims), keepdims=1) if dims else value

    def scale(self, value: ir.Value, factor: float) -> ir.Value:
        return value if factor == 1 else self.Mul(value, float(factor))

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        return value if list(order) == sorted(order) else self.Transpose(value, perm=list(order))

    def along(self, vector: ir.Value, dim: int, rank: int) -> ir.Value:
        """`vector` as a tensor that broadcasts along `dim` of a tensor of `rank`."""
        return self.reshape(vector, [*known_shape(vector), *[1] * (rank - dim - 1)])

    def positions(self, length: Size, dim: int = 0, rank: int = 1) -> ir.Value:
        """0, 1, 2, ... along `dim` of a tensor of `rank`."""
        return self.along(self.shaped([length], "Range", 0, length, 1), dim, rank)


class ForwardBuilder(BackwardBuilder):
    """Builds a definition in its node's place, where it counts as the model's own nodes."""


class Backward(Op):
    """A forward node, with the gradients of its results. Nodes that nothing uses are dropped."""

    def __init__(
        self,
        node: ir.Node,
        b: BackwardBuilder,
        gradients: Mapping[ir.Value, ir.Value],
        varying: Collection[ir.Value],
    ) -> None:
        super().__init__(node)
        self.b, self._gradients, self._varying = b, gradients, varying

    @property
    def x(self) -> ir.Value:
        return self.input()

    @property
    def y(self) -> ir.Value:
        return self.outputs[0]

    @property
    def dy(self) -> ir.Value:
        return self.gradient(0)

    def gradient(self, index: int) -> ir.Value:
        """The gradient of a result; zeros if it has none."""
        result = self.outputs[index]
        return self._gradients.get(result) or self.b.full(self.result_shape(index), 0, result.dtype)

    def has_gradient(self, index: int) -> bool:
        return index < len(self.outputs) and self.outputs[index] in self._gradients

    def wants(self, index: int) -> bool:
        """Whether an input depends on what is being trained."""
        return self.has(index) and self.inputs[index] in self._varying


# The gradients of a node's leading inputs; None is zero. Each may still be as broadcasting made
# its input, and of any floating type: the walk sums and casts it.
GradientRule: TypeAlias = Callable[[Backward], Sequence[ir.Value | None]]
# A node's leading results, computed again by ops that have gradients.
Definition: TypeAlias = Callable[[BackwardBuilder, Op], Sequence[ir.Value]]
GRADIENTS: dict[str, GradientRule] = {}
DEFINITIONS: dict[str, Definition] = {}
_Function = TypeVar("_Function")


def gradient(names: str) -> Callable[[GradientRule], GradientRule]:
    """Register the gradient of the ops in `names`, separated by spaces."""
    return _registrar(GRADIENTS, names)


def definition(names: str) -> Callable[[Definition], Definition]:
    """Register what the ops in `names` compute. The walk then differentiates that."""
    return _registrar(DEFINITIONS, names)


def _registrar(table: dict[str, _Function], names: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        table.update(dict.fromkeys(names.split(), function))
        return function

    return register
