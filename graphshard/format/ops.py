"""The names that a sharded graph uses. docs/format.md gives each op's meaning."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import onnx
from google.protobuf.message import Message

_Proto = TypeVar("_Proto", bound=Message)

DOMAIN = "ai.graphshard"
DOMAIN_VERSION = 1

COLLECTIVES = frozenset({"AllReduce", "AllGather", "ReduceScatter", "AllToAll", "Permute"})
SCATTER = "Scatter"
SEND, RECV = "Send", "Recv"
RANDOM = frozenset({"Bernoulli", "Multinomial"}).union(
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
)
# onnxruntime gives their result the memory of their operand.
VIEWS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})

# Metadata of the model.
MANIFEST = "graphshard"
# Metadata of values.
SPEC = "graphshard.spec"
LOCATION = "graphshard.location"
# Metadata of nodes.
FLOPS = "graphshard.flops"
CARRIES = "graphshard.carries"
REQUIRES = "graphshard.requires"
RANK_ATTRIBUTES = "graphshard.attributes"
STREAM = "graphshard.stream"
STAGES = "graphshard.stages"
THEN_IF_POSITIVE = "graphshard.then"  # only in a training program
BACKWARD = "graphshard.backward"  # only in a pipeline's training program
SEGMENT = "graphshard.segment"  # only in a training program that recomputes

HOST = "cpu:0"
PINNED = "pinned:0"
DEVICE = "device:local"
LOCATIONS = frozenset({HOST, PINNED, DEVICE})


def is_op(node: onnx.NodeProto, op_type: str) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, op_type)


def is_message(node: onnx.NodeProto) -> bool:
    return node.domain == DOMAIN and node.op_type in (SEND, RECV)


def is_backward(node: onnx.NodeProto) -> bool:
    return BACKWARD in metadata(node)


def segment_of(node: onnx.NodeProto) -> tuple[bool, str]:
    """Neighbours that differ in it run in different sessions."""
    own = metadata(node)
    return BACKWARD in own, own.get(SEGMENT, "")


def draws(node: onnx.NodeProto) -> bool:
    """Whether the node may draw random numbers."""
    return not node.domain and (
        node.op_type in RANDOM or (node.op_type == "Dropout" and any(node.input[2:]))
    )


def axes_of(node: onnx.NodeProto) -> tuple[str, ...]:
    return tuple(axis.decode() for axis in onnx.helper.get_node_attr_value(node, "axes"))


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield attribute.g
        yield from attribute.graphs


def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from walk(graph.node)


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph and its subgraphs."""
    yield graph
    for node in walk(graph.node):
        yield from subgraphs(node)


def values(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    """What the graph and its subgraphs declare."""
    for part in graphs(graph):
        yield from (*part.input, *part.value_info, *part.output)


def tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    for part in graphs(graph):
        yield from (*part.initializer, *(sparse.values for sparse in part.sparse_initializer))


def copy(message: _Proto) -> _Proto:
    made = type(message)()
    made.CopyFrom(message)
    return made


def communicates(node: onnx.NodeProto) -> bool:
    """Whether the node, or one inside it, moves data between ranks."""
    return any(inner.domain == DOMAIN and inner.op_type != SCATTER for inner in walk([node]))


def metadata(proto: onnx.ModelProto | onnx.NodeProto | onnx.ValueInfoProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.metadata_props}
