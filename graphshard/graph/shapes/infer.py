"""The types, shapes and contents of one node's results."""

import math
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.graph.facts import (
    MAX_CONTENTS,
    contents_of,
    set_contents,
    set_shape,
    shape_of,
    subgraphs,
)
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.shapes.content_rules import infer_contents
from graphshard.graph.shapes.schemas import Inferred, Schemas, runtime_result_types
from graphshard.graph.shapes.size_rules import SIZE_RULES, Dims
from graphshard.graph.shapes.symbols import Origin, Symbols
from graphshard.sharding.size import Expr, Size, atoms, is_static

# Their results' rank or sizes follow from data in ways that ONNX's inference guesses at.
_UNTRUSTED = {"SequenceAt", "ConcatFromSequence", "OptionalGetElement"}

_MAX_ATOM_TEXT = 2000
_OBJECTIONS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ArithmeticError,
    LookupError,
    TypeError,
    ValueError,
)


class ShapeInference:
    """Asks ONNX first, then the size rules. A size that neither knows becomes a new symbol."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self.symbols = Symbols()
        self._schemas = Schemas(opsets)
        # The size behind each dimension name of the model's inputs.
        self.named: dict[str, Size] = {}
        # Whether a declared shape has proved wrong, as after an edit. Then none is trusted.
        self._stale = False
        # Values whose declared shapes would gain nothing.
        self.undeclared: set[ir.Value] = set()

    def infer(self, node: ir.Node) -> None:
        """Raises InputError for a node that breaks ONNX's rules, or that the size rules fail on."""
        for value in filter(None, node.inputs):
            self.refresh(value)
        try:
            self._infer(Op(node))
        except _OBJECTIONS as error:
            raise InputError(f"node {node.name!r} ({node.op_type}): {error}") from error

    def infer_types(self, node: ir.Node) -> None:
        """For a node that is not understood. Of its shapes, only what is declared is known."""
        types: list[ir.TypeProtocol | None]
        types = [ir.TensorType(dtype) if dtype else None for dtype in runtime_result_types(node)]
        if not any(subgraphs(node)):
            with suppress(*_OBJECTIONS):
                types = [result.type for result in self._schemas.infer(node) or ()] or types
        for value, kind in zip(node.outputs, types, strict=True):
            if value.name:
                value.type = value.type or kind
                self.give(value, None, trust_declared=True)

    def _infer(self, op: Op) -> None:
        node = op.node
        inferred = self._schemas.infer(node)
        opaque = inferred is None or node.op_type in _UNTRUSTED
        if inferred is None:
            types = runtime_result_types(node)
            inferred = [Inferred(ir.TensorType(dtype) if dtype else None, None) for dtype in types]
        shapes = [None if node.op_type in _UNTRUSTED else result.dims for result in inferred]
        for value, result in zip(node.outputs, inferred, strict=True):
            value.type = result.type or value.type
        if size_rule := SIZE_RULES.get(op_name(node)):
            with suppress(NoRule):
                found = size_rule(op, self.symbols)[: len(shapes)]
                shapes[: len(found)], opaque = found, False
        for value, dims in zip(node.outputs, shapes, strict=True):
            if value.name:
                self.give(value, dims, trust_declared=opaque)
        self._follow_contents(op)

    def give(self, value: ir.Value, dims: Dims | None, *, trust_declared: bool = False) -> None:
        """Set a value's shape. What is taken from its declared shape is checked at run time."""
        symbols = self.symbols
        self._stale = self._stale or self._contradicts(value.shape, dims)
        declared = None if self._stale or value in self.undeclared else value.shape
        if dims is None and declared is not None and isinstance(value.type, ir.TensorType):
            dims = [None] * len(declared)
            symbols.equate(symbols.new(Origin(value, None)), len(declared), always=True)
        set_contents(value, None)
        if dims is None or not isinstance(value.type, ir.TensorType):
            set_shape(value, None)
            return
        shape = [
            symbols.new(Origin(value, dim)) if size is None or _is_unwieldy(size) else size
            for dim, size in enumerate(dims)
        ]
        for dim, claim in enumerate(declared or ()) if trust_declared else ():
            claimed = claim if isinstance(claim, int) else self.named.get(claim.value or "")
            doubtful = isinstance(claim, int) and (claim < 0 or _varies(value, dim))
            if claimed is not None and not doubtful:
                symbols.equate(shape[dim], claimed)
        set_shape(value, symbols.note(shape))

    def _contradicts(self, declared: ir.Shape | None, dims: Dims | None) -> bool:
        """Whether the ranks differ, or a number is declared where the inputs give another size."""
        if declared is None or dims is None:
            return False
        return len(declared) != len(dims) or any(
            size is not None and self.symbols.resolve(size) != claim and not self.symbols.age(size)
            for claim, size in zip(declared, dims, strict=True)
            if isinstance(claim, int) and claim >= 0
        )

    def refresh(self, value: ir.Value) -> None:
        """Bring a value's sizes up to date with the equalities found since it got them."""
        if (shape := shape_of(value)) is not None:
            set_shape(value, tuple(map(self.symbols.resolve, shape)))
        contents = contents_of(value)
        if contents is not None and any(isinstance(size, Expr) for size in contents.flat):
            sizes = [self.symbols.resolve(s) if isinstance(s, Expr) else s for s in contents.flat]
            set_contents(value, np.array(sizes, object).reshape(contents.shape))

    def _follow_contents(self, op: Op) -> None:
        shape = shape_of(op.outputs[0])
        if shape is None or op.node.domain or not is_static(shape):
            return
        if math.prod(shape) <= MAX_CONTENTS:
            with suppress(NoRule):
                contents = infer_contents(op, shape)
                if contents is not None and not any(map(_is_unwieldy, contents.flat)):
                    set_contents(op.outputs[0], contents)


def _varies(value: ir.Value, dim: int) -> bool:
    """Whether the dimension is dynamic in the first operand: a number may be an example's."""
    node = value.producer()
    shape = shape_of(node.inputs[0]) if node and node.inputs and node.inputs[0] else None
    return (
        shape is not None and len(shape) == len(value.shape or ()) and isinstance(shape[dim], Expr)
    )


def _is_unwieldy(size: object) -> bool:
    """Nested sizes can double at each node. Past a limit, the run tells them instead."""
    return isinstance(size, Expr) and any(len(a.text) > _MAX_ATOM_TEXT for a in atoms(size))
