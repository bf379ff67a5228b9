"""Turning a program back into a ModelProto."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir

from graphshard.garbage import paused_collection
from graphshard.graph.facts import shape_of, values
from graphshard.graph.load import SMALL_BYTES
from graphshard.graph.maps import restore_maps
from graphshard.graph.program import Program
from graphshard.graph.shapes.symbols import Origin

IR_VERSION = 10  # the first with metadata on nodes and values


def is_large(value: ir.Value) -> bool:
    tensor = value.const_value
    return (
        tensor is not None and tensor.dtype != ir.DataType.STRING and tensor.nbytes >= SMALL_BYTES
    )


@paused_collection()
def publish(program: Program, weights: Collection[ir.Value]) -> onnx.ModelProto:
    """The model with the shapes that are known of its values, and with `weights` as inputs.

    The model's own inputs and outputs keep their declared shapes.
    """
    program.sort()
    program.model.ir_version = max(program.model.ir_version, IR_VERSION)
    with _known_shapes(program), _as_inputs(program.graph, weights):
        proto = ir.serde.serialize_model(program.model)
    restore_maps(proto)
    return proto


@contextmanager
def _known_shapes(program: Program) -> Iterator[None]:
    graph = program.graph
    # Told the number that a measured size is assumed to be, onnxruntime would drop the check.
    measured = {origin: name for name, origin in program.symbols.origins.items()}
    boundary = {*graph.inputs, *graph.outputs}
    declared = {value: value.shape for value in values(graph) if value not in boundary}
    for value in declared:
        if "shape" in value.meta or value.const_value is not None:
            shape = shape_of(value)
            dims = (
                measured.get(Origin(value, dim), size) if isinstance(size, int) else str(size)
                for dim, size in enumerate(shape or ())
            )
            value.shape = None if shape is None else ir.Shape(dims)
    yield
    for value, shape_before in declared.items():
        value.shape = shape_before


@contextmanager
def _as_inputs(graph: ir.Graph, weights: Collection[ir.Value]) -> Iterator[None]:
    initializers, inputs = dict(graph.initializers), len(graph.inputs)
    for weight in weights:
        del graph.initializers[weight.name or ""]
    graph.inputs.extend(weights)
    yield
    while len(graph.inputs) > inputs:
        graph.inputs.pop()
    graph.initializers.clear()
    graph.initializers.update(initializers)
