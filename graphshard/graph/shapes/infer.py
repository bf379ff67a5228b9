"""The types, shapes and contents of one node's results."""

import math
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.graph.facts import MAX_CONTENTS, contents_of, set_contents, set_shape, shape_of
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.shapes.content_rules import infer_contents
from graphshard.graph.shapes.schemas import Inferred, Schemas, runtime_result_types
from graphshard.graph.shapes.size_rules import SIZE_RULES, Dims
from graphshard.graph.shapes.symbols import Origin, Symbols
from graphshard.sharding.size import Expr, Size, atoms, is_static

# Their results' rank or sizes follow from data in ways that ONNX's inference guesses at.
_UNTRUSTED = {"SequenceAt", "ConcatFromSequence", "OptionalGetElement"}

_MAX_ATOM_TEXT = 2000


class Inference:
    """Asks ONNX first, then the size rules. A size that neither knows becomes a new symbol."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self.symbols = Symbols()
        self._schemas = Schemas(opsets)
        # The size behind each dimension name of the model's inputs.
        self.named: dict[str, Size] = {}

    def infer(self, node: ir.Node) -> None:
        """Raises InputError for a node that cannot run."""
        for value in filter(None, node.inputs):
            self.refresh(value)
        op = Op(node)
        try:
            inferred = self._schemas.infer(node)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise InputError(f"node {node.name!r} ({node.op_type}) is invalid: {error}") from None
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
        symbols, declared = self.symbols, value.shape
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
        for size, claim in zip(shape, declared or (), strict=False) if trust_declared else ():
            claimed = claim if isinstance(claim, int) else self.named.get(claim.value or "")
            if claimed is not None and claimed != -1:
                symbols.equate(size, claimed)
        set_shape(value, symbols.note(shape))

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


def _is_unwieldy(size: object) -> bool:
    """Nested sizes can double at each node. Past a limit, the run tells them instead."""
    return isinstance(size, Expr) and any(len(a.text) > _MAX_ATOM_TEXT for a in atoms(size))
