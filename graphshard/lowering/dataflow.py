"""Which nodes of a graph read and write which values."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, MutableSequence
from typing import Any

import onnx

from graphshard.format import ops

Declarations = dict[str, onnx.ValueInfoProto]


def reads(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    """The values that `nodes` and their subgraphs take from outside, in order of first use."""
    found: dict[str, None] = {}
    made = {""}
    for node in nodes:
        captured = (name for graph in ops.subgraphs(node) for name in _captures(graph))
        found |= {name: None for name in (*node.input, *captured) if name not in made}
        made.update(node.output)
    return list(found)


def writes(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    return [name for node in nodes for name in node.output if name]


def bodies(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and those of If and Loop. Names are unique among these, but not in BeamSearch."""
    yield graph
    for node in filter(is_control_flow, graph.node):
        for body in ops.subgraphs(node):
            yield from bodies(body)


def nodes_of(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The nodes of its `bodies`."""
    return (node for body in bodies(graph) for node in body.node)


def is_control_flow(node: onnx.NodeProto) -> bool:
    return not node.domain and node.op_type in ("If", "Loop")


def count_readers(graph: onnx.GraphProto) -> Counter[str]:
    """Being an output counts as being read."""
    readers = Counter(info.name for part in ops.graphs(graph) for info in part.output)
    readers.update(name for node in ops.walk(graph.node) for name in node.input)
    return readers


def declarations(graph: onnx.GraphProto) -> Declarations:
    """The typed values of its `bodies`."""
    return {
        info.name: info
        for part in bodies(graph)
        for info in (*part.output, *part.value_info, *part.input)
        if info.type.WhichOneof("value")
    }


def initializers(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    return {tensor.name: tensor for body in bodies(graph) for tensor in body.initializer}


def declared_shape(info: onnx.ValueInfoProto | None) -> list[int | str] | None:
    """A dimension that is not static is its name, which may be empty."""
    if info is None or not info.type.tensor_type.HasField("shape"):
        return None
    dims = info.type.tensor_type.shape.dim
    return [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in dims
    ]


def constants(graph: onnx.GraphProto) -> set[str]:
    """The values that are the same in every run."""
    fixed = {"", *initializers(graph)} - {info.name for info in graph.input}
    for node in nodes_of(graph):
        varies = node.op_type == ops.RECV or ops.draws(node) or any(ops.subgraphs(node))
        if not varies and fixed.issuperset(node.input):
            fixed.update(node.output)
    return fixed


def upstream(graph: onnx.GraphProto, names: Collection[str]) -> onnx.GraphProto:
    """A copy of the part of `graph` that computes `names`, which are its outputs."""
    needed, nodes = set(names), []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            nodes.append(node)
            needed.update(reads([node]))
    return onnx.GraphProto(
        name=graph.name,
        node=nodes[::-1],
        input=[info for info in graph.input if info.name in needed],
        initializer=[tensor for tensor in graph.initializer if tensor.name in needed],
        value_info=[info for info in (*graph.value_info, *graph.output) if info.name in needed],
        output=[onnx.ValueInfoProto(name=name) for name in names],
    )


def prune(graph: onnx.GraphProto) -> None:
    """Drop what no output, check or message needs: onnxruntime would run it all the same."""
    needed, idle = {info.name for info in graph.output}, []
    for at, node in reversed(list(enumerate(graph.node))):
        if needed.isdisjoint(node.output) and not any(map(_has_effect, ops.walk([node]))):
            idle.append(at)
        else:
            needed.update(reads([node]))
    for at in idle:
        del graph.node[at]
    needed.update(writes(graph.node))
    for items in graph.input, graph.initializer, graph.value_info:
        discard(items, lambda item: item.name not in needed)


def discard(items: Any, unwanted: Callable[[Any], object]) -> None:
    """Remove from a repeated field, in place."""
    field: MutableSequence[Any] = items
    for at in reversed([at for at, item in enumerate(field) if unwanted(item)]):
        del field[at]


def _has_effect(node: onnx.NodeProto) -> bool:
    """No stage knows what another needs, so a Send always runs, and its Recv too."""
    return ops.is_message(node) or ops.REQUIRES in ops.metadata(node)


def _captures(graph: onnx.GraphProto) -> Iterator[str]:
    own = {*(i.name for i in graph.input), *(t.name for t in graph.initializer)}
    own.update(writes(graph.node), (sparse.values.name for sparse in graph.sparse_initializer))
    used = (*reads(graph.node), *(info.name for info in graph.output))
    return (name for name in used if name not in own)
