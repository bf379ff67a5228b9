"""A model under transformation, with the services that all of its passes share."""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from graphshard.format import ops
from graphshard.graph.facts import all_nodes, set_shape, shape_of, subgraphs, values
from graphshard.graph.shapes.infer import ShapeInference

KEPT = "kept"  # marks a node whose result the runtime reads


class Program:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.graph = model.graph
        self.inference = ShapeInference(model.opset_imports)
        self.symbols = self.inference.symbols
        # Values that `Arithmetic` has made, by what they hold.
        self.computed: dict[Hashable, ir.Value] = {}
        self._constants: dict[Hashable, ir.Value] = {}
        self._names: set[str | None] = set()
        self._suffixes: Counter[str] = Counter()
        self.reserve_names()

    def reserve_names(self) -> None:
        self._names |= {value.name for value in values(self.graph)}
        self._names |= {node.name for node in all_nodes(self.graph)}

    def name(self, hint: str) -> str:
        """A name that no value or node has."""
        name = hint
        while name in self._names:
            self._suffixes[hint] += 1
            name = f"{hint}_{self._suffixes[hint]}"
        self._names.add(name)
        return name

    def constant(self, array: NDArray[Any]) -> ir.Value:
        key = array.dtype, array.shape, array.tobytes()
        value = self._constants.get(key)
        # An earlier one may since have been removed, or split like any weight.
        if value is None or not value.is_initializer() or shape_of(value) != array.shape:
            value = self._constants[key] = self.initializer("constant", ir.tensor(array))
        return value

    def initializer(self, hint: str, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.Value(name=self.name(hint), type=ir.TensorType(tensor.dtype), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def graphs(self) -> Iterator[ir.Graph]:
        yield self.graph
        for node in all_nodes(self.graph):
            yield from subgraphs(node)

    def sort(self) -> None:
        """Put every node after those that it reads from. Raises ValueError for a cycle."""
        if not _is_sorted(self.graph, {None}):
            self.graph.sort()

    def remove_unused(self) -> None:
        """Remove what no output needs. Checks and collectives stay."""
        _remove_unused_nodes(self.graph)
        for name, value in list(self.graph.initializers.items()):
            if not value.uses() and not value.is_graph_output():
                del self.graph.initializers[name]


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Give the uses, name, shape and metadata of `old` to `new`, which has none of its own yet."""
    name, old.name = old.name, new.name
    new.name = name
    new.shape = old.shape
    set_shape(new, shape_of(old))
    new.metadata_props.update(old.metadata_props)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def remove_node(node: ir.Node) -> None:
    for graph in subgraphs(node):
        graph.outputs.clear()
        for inner in reversed(graph):
            remove_node(inner)
    assert node.graph is not None
    node.resize_inputs(0)
    node.graph.remove(node)


def _is_sorted(graph: ir.Graph, earlier: set[ir.Node | None]) -> bool:
    for node in graph:
        for value in node.inputs:
            if value is not None and value.producer() not in earlier:
                return False
        for inner in subgraphs(node):
            if not _is_sorted(inner, earlier):
                return False
        earlier.add(node)
    return True


def _remove_unused_nodes(graph: ir.Graph) -> None:
    for node in reversed(graph):
        needed = any(value.uses() or value.is_graph_output() for value in node.outputs)
        kept = node.domain == ops.DOMAIN or ops.REQUIRES in node.metadata_props or KEPT in node.meta
        if needed or kept:
            for inner in subgraphs(node):
                _remove_unused_nodes(inner)
        else:
            remove_node(node)
