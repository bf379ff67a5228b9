"""What the ranks of each pipeline stage run, with their coordinates left as symbols.

The steps are those of `lower`, but for the ones that need a rank's number.
"""

from dataclasses import dataclass

import onnx

from graphshard.format import ops
from graphshard.format.manifest import Manifest
from graphshard.format.stages import includes, stage_count, stage_graph
from graphshard.lowering.boundaries import open_boundaries
from graphshard.lowering.dataflow import bodies, discard, prune
from graphshard.lowering.program import streamline
from graphshard.sharding.spec import COORDINATE_PREFIX


@dataclass(frozen=True)
class Stage:
    number: int
    graph: onnx.GraphProto  # the nodes of each run. Its inputs are neither weights nor constants
    folded: list[onnx.NodeProto]  # the nodes that onnxruntime computes once, as it loads
    weights: list[str]  # those that it reads from files, or that training holds
    inline: list[onnx.TensorProto]  # the small constants
    sharded_outputs: list[str]  # the model's outputs that it gives in shards


def lower_stages(
    whole: onnx.GraphProto, manifest: Manifest, *, training: bool = False, accelerated: bool = False
) -> list[Stage]:
    """A training program has no boundaries to open, and is fed its weights."""
    spmd, known = ops.copy(whole), Manifest(manifest.mesh) if training else manifest
    _, outputs = open_boundaries(spmd, known)
    stages = []
    for number in range(stage_count(manifest.mesh)):
        graph = stage_graph(spmd, number)
        inline = list(map(ops.copy, graph.initializer))
        weights = [weight for weight in manifest.weights if includes(weight.stages, number)]
        for weight in () if training else weights:
            _add_constant(graph, weight.name, weight.dtype, len(weight.spec.shape))
        for axis in manifest.mesh:
            _add_constant(graph, COORDINATE_PREFIX + axis, onnx.TensorProto.INT64, 1)
        constant = {tensor.name for tensor in graph.initializer[len(inline) :]}
        _drop_inputs(graph, constant)
        prune(graph)
        streamline(graph, known, accelerated)
        folded = _take_folded(graph)
        _drop_inputs(graph, {weight.name for weight in manifest.weights})
        given = {info.name for info in graph.output}
        own = [name for name, end in outputs.items() if end.shard in given]
        stages.append(Stage(number, graph, folded, [w.name for w in weights], inline, own))
    return stages


def _add_constant(graph: onnx.GraphProto, name: str, dtype: int, dimensions: int) -> None:
    """One that differs from rank to rank, so it has neither data nor lengths."""
    elsewhere = onnx.TensorProto.EXTERNAL
    graph.initializer.add(
        name=name, data_type=dtype, dims=[0] * dimensions, data_location=elsewhere
    )


def _drop_inputs(graph: onnx.GraphProto, names: set[str]) -> None:
    discard(graph.input, lambda info: info.name in names)


def _take_folded(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    fixed = {"", *(tensor.name for tensor in ops.tensors(graph))}
    fixed -= {info.name for info in graph.input}
    folded = []
    for body in list(bodies(graph)):
        for node in body.node:
            if fixed.issuperset(node.input) and _can_fold(node):
                fixed.update(node.output)
                folded.append(ops.copy(node))
        discard(body.node, lambda node: fixed.issuperset(node.output))
    return folded


def _can_fold(node: onnx.NodeProto) -> bool:
    """onnxruntime keeps quantized weights as they are."""
    varies = ops.communicates(node) or ops.draws(node) or any(ops.subgraphs(node))
    return not varies and node.op_type != "DequantizeLinear"
