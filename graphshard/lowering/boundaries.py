"""Let the graph take and give shards, in place of the model's whole inputs and outputs.

    g (x) => (y) {                             g (x_shard) => (y_shard, y_shape) {
        x_shard = Scatter (x, start, stop)
        y_shard = Relu (x_shard)         →         y_shard = Relu (x_shard)
        y = AllGather (y_shard, counts)
    }                                          }

So a value that stays on the ranks is never gathered, and a caller collects the shards itself.
"""

from dataclasses import replace
from typing import NamedTuple

import onnx

from graphshard.format.element_types import DTYPES
from graphshard.format.manifest import Boundary, Manifest
from graphshard.lowering.dataflow import Declarations, declarations, discard, prune, writes
from graphshard.sharding.size import symbols


class Boundaries(NamedTuple):
    """Those that are shards now, by the model's names."""

    inputs: dict[str, Boundary]
    outputs: dict[str, Boundary]


def open_boundaries(graph: onnx.GraphProto, manifest: Manifest) -> Boundaries:
    """A whole value stays an input or an output too, if other nodes read it."""
    infos, defaults = declarations(graph), {tensor.name for tensor in graph.initializer}
    producers = {node.output[0]: node for node in graph.node if len(node.output) == 1}
    sharded = [b for b in (*manifest.inputs, *manifest.outputs) if _has_shard(b, manifest, infos)]
    inputs = {
        b.name: b
        for b in manifest.inputs
        if b in sharded and b.shard in producers and b.name not in defaults
    }
    outputs = {
        # All layers' caches have copies of one shape.
        b.name: replace(b, shape=_source(b.shape, producers))
        for b in manifest.outputs
        if b in sharded and b.shape
    }

    def declare(name: str | None, code: int) -> onnx.ValueInfoProto:
        return infos.get(name or "") or onnx.helper.make_tensor_value_info(name or "", code, None)

    def shard_of(b: Boundary) -> onnx.ValueInfoProto:
        return declare(b.shard, infos[b.name].type.tensor_type.elem_type)

    fed = {b.shard: shard_of(b) for b in inputs.values()}
    given = {b.shard: shard_of(b) for b in outputs.values()}
    given |= {b.shape: declare(b.shape, onnx.TensorProto.INT64) for b in outputs.values()}
    discard(graph.node, lambda node: not fed.keys().isdisjoint(node.output))
    graph.input.extend(fed.values())
    discard(graph.output, lambda info: info.name in outputs or info.name in given)
    graph.output.extend(given.values())
    discard(graph.value_info, lambda info: info.name in fed or info.name in given)
    prune(graph)
    graph.output.extend(infos[n] for n in writes(graph.node) if n in outputs and n not in given)
    return Boundaries(inputs, outputs)


def _has_shard(boundary: Boundary, manifest: Manifest, infos: Declarations) -> bool:
    """Whether the value has a shard of numbers, whose layout follows from the inputs' shapes."""
    spec, info = boundary.spec, infos.get(boundary.name)
    if not (spec and spec.splits and info) or spec.partial:
        return False
    sizes = (size for split in spec.splits for size in (split.outer, split.units))
    return (
        boundary.shard not in (None, boundary.name)
        and info.type.tensor_type.elem_type in DTYPES
        and all(symbols(size) <= manifest.symbols.keys() for size in sizes)
    )


def _source(name: str, producers: dict[str, onnx.NodeProto]) -> str:
    node = producers.get(name)
    return node.input[0] if node and (node.domain, node.op_type) == ("", "Identity") else name
