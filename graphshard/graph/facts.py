"""What is known about a value before the model runs.

Every pass calls these for every node, so they go straight to the `data` of onnx_ir's mappings.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from graphshard.sharding.size import Shape

# A small tensor's elements as objects: sizes, floats, ratios of sizes, or None where unknown.
Contents = NDArray[Any]
MAX_CONTENTS = 64
_SHAPE, _CONTENTS, _ARITHMETIC = "shape", "contents", "arithmetic"


def shape_of(value: ir.Value) -> Shape | None:
    """The symbolic shape; None for an unknown rank or a value that is no tensor."""
    known = value.meta.data
    if _SHAPE not in known and value.const_value is not None:
        known[_SHAPE] = value.const_value.shape.numpy()
    return known.get(_SHAPE)


def known_shape(value: ir.Value) -> Shape:
    shape = shape_of(value)
    assert shape is not None, f"{value.name!r} has no shape"
    return shape


def set_shape(value: ir.Value, shape: Shape | None) -> None:
    value.meta.data[_SHAPE] = shape


def contents_of(value: ir.Value) -> Contents | None:
    known = value.meta.data
    if _CONTENTS not in known:
        tensor = value.const_value
        small = tensor is not None and tensor.size <= MAX_CONTENTS and tensor.dtype in _PLAIN
        known[_CONTENTS] = as_contents(tensor.numpy()) if tensor and small else None
    contents: Contents | None = known[_CONTENTS]
    return contents


def set_contents(value: ir.Value, contents: Contents | None) -> None:
    value.meta.data[_CONTENTS] = contents


def as_contents(array: NDArray[Any]) -> Contents:
    return np.asarray(array.astype(int) if array.dtype == bool else array).astype(object)


def constant_of(value: ir.Value) -> NDArray[Any] | None:
    """The elements of a small value that never changes."""
    contents = contents_of(value)
    if contents is None or value.dtype is None:
        return None
    if not all(isinstance(element, int | float) for element in contents.flat):
        return None
    return contents.astype(value.dtype.numpy())


def is_arithmetic(node: ir.Node) -> bool:
    """Whether the node computes or checks sizes: every rank runs it as it is, on the host."""
    return _ARITHMETIC in node.meta.data


def mark_arithmetic(node: ir.Node) -> None:
    node.meta[_ARITHMETIC] = True


def is_floating(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def element_bytes(value: ir.Value) -> float:
    return (
        1 if value.dtype in (None, ir.DataType.STRING) else ir.DataType(value.dtype or 0).itemsize
    )


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.data.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def foreign_graphs(graph: ir.Graph) -> list[ir.Graph]:
    """The subgraphs of ops such as BeamSearch, which read their inputs' and outputs' names."""
    return [inner for node in all_nodes(graph) if node.domain for inner in subgraphs(node)]


def all_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """As `graph.all_nodes()`, in a third of the time."""
    for node in graph:
        yield node
        for inner in subgraphs(node) if node.attributes.data else ():
            yield from all_nodes(inner)


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """The node's inputs, and those of every node inside it."""
    yield from filter(None, node.inputs)
    for graph in subgraphs(node):
        for inner in graph:
            yield from reads(inner)


def reached(
    starts: Iterable[ir.Value], step: Callable[[ir.Value], Iterable[ir.Value]]
) -> set[ir.Value]:
    """The `starts`, and all that any number of steps lead to."""
    stack = list(found := set(starts))
    while stack:
        stack += (new := set(step(stack.pop())) - found)
        found |= new
    return found


def values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Every named value of the graph and its subgraphs, each before its uses."""
    yield from graph.inputs
    yield from graph.initializers.values()
    for node in graph:
        for inner in subgraphs(node):
            yield from values(inner)
        for output in node.outputs:
            if output.name:
                yield output


_PLAIN = {
    ir.DataType[name]
    for name in "BOOL INT8 UINT8 INT16 UINT16 INT32 INT64 FLOAT16 FLOAT DOUBLE".split()  # noqa: SIM905
}
