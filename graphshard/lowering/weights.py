"""Make a rank's weights initializers, in the forms in which onnxruntime holds least.

It maps external data, and packs a copy of a constant for each product that reads it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum

import onnx

from graphshard.format import ops
from graphshard.format.weights import StoredShard
from graphshard.lowering.dataflow import declarations, declared_shape, discard, nodes_of, prune

_SHARED_BYTES = 1 << 20  # a smaller weight may be packed for each reader
_PRODUCTS = {"Gemm", "MatMul", "MatMulNBits"}


class Holding(Enum):
    PLAIN = "as onnxruntime likes"
    SHARED = "mapped once and never packed, since several products read it"
    TIED = "packed for one product, and mapped apart for rows that are looked up"


def holding(readers: Sequence[onnx.NodeProto], dtype: int, length: int) -> Holding:
    """How the CPU holds a weight of `length` bytes."""
    others = [node.op_type for node in readers if not _looks_up_rows(node)]
    large = dtype == onnx.TensorProto.FLOAT and length >= _SHARED_BYTES
    if large and len(others) > 1 and set(others) <= {"Gather", "Gemm", "MatMul"}:
        return Holding.SHARED
    tied = len(others) < len(readers) and not _PRODUCTS.isdisjoint(others)
    return Holding.TIED if tied else Holding.PLAIN


def readers_of(graph: onnx.GraphProto, names: Iterable[str]) -> dict[str, list[onnx.NodeProto]]:
    found = defaultdict(list)
    for node in nodes_of(graph):
        for name in node.input:
            found[name].append(node)
    return {name: found[name] for name in names}


def add_weights(graph: onnx.GraphProto, shards: Sequence[StoredShard], accelerated: bool) -> None:
    stored = {shard.weight.name: shard for shard in shards}
    tensors = {name: shard.as_external_tensor() for name, shard in stored.items()}
    shared = {name for name, shard in stored.items() if shard.weight.overridable}
    for name, readers in () if accelerated else readers_of(graph, stored).items():
        kind = holding(readers, stored[name].weight.dtype, stored[name].length)
        if kind is Holding.SHARED or name in shared:
            shared.add(name)  # it stays an input, with a default, and so is no constant
        elif kind is Holding.TIED:
            # Packing touches every page of a mapping, and a look-up would keep them all resident.
            rows = f"{name}/rows"
            tensors[rows] = _alias(tensors[name], rows, tensors[name].dims)
            for node in filter(_looks_up_rows, readers):
                node.input[:] = [rows if each == name else each for each in node.input]
    _map_reshaped(graph, tensors, {n for n in shared if stored[n].weight.overridable})
    discard(graph.input, lambda info: info.name in stored and info.name not in shared)
    graph.initializer.extend(tensors.values())
    prune(graph)


def _map_reshaped(
    graph: onnx.GraphProto, tensors: dict[str, onnx.TensorProto], fed: set[str]
) -> None:
    """onnxruntime would fold a table's Reshape into a copy."""
    infos, stored = declarations(graph), set(tensors)
    reshapes = {
        node.output[0]: tensors[node.input[0]]
        for node in graph.node
        if (node.domain, node.op_type) == ("", "Reshape") and node.input[0] in tensors
        if node.input[0] not in fed
    }
    for name, readers in readers_of(graph, reshapes).items():
        dims = declared_shape(infos.get(name)) or [""]
        sizes = [size for size in dims if isinstance(size, int)]
        if readers and sizes == dims and all(map(_looks_up_rows, readers)):
            tensors[name] = _alias(reshapes[name], name, sizes)
    discard(graph.node, lambda node: any(n in tensors and n not in stored for n in node.output))


def _alias(tensor: onnx.TensorProto, name: str, dims: Iterable[int]) -> onnx.TensorProto:
    alias = ops.copy(tensor)
    alias.name, alias.dims[:] = name, list(dims)
    return alias


def _looks_up_rows(node: onnx.NodeProto) -> bool:
    axes = (each.i for each in node.attribute if each.name in ("axis", "gather_axis"))
    return node.op_type in ("Gather", "GatherBlockQuantized") and not any(axes)
