"""`lower`: what one rank runs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx

from graphshard.format import ops
from graphshard.format.manifest import Boundary, Manifest
from graphshard.format.specialize import specialize
from graphshard.format.stages import stages_of
from graphshard.format.weights import weight_files
from graphshard.lowering import calls
from graphshard.lowering.appends import Append, find_appends
from graphshard.lowering.boundaries import open_boundaries
from graphshard.lowering.dataflow import declared_shape, upstream
from graphshard.lowering.kernels import (
    quicken_softmax_guards,
    spell_out_skip_norms,
    widen_rows_alone,
)
from graphshard.lowering.logits import logits_among, slice_positions
from graphshard.lowering.projections import pack_projections
from graphshard.lowering.sizes import InputSizes, take_input_sizes
from graphshard.lowering.weights import add_weights


@dataclass(frozen=True)
class RankProgram:
    """A plain ONNX model, and what a rank must know to feed it."""

    model: onnx.ModelProto  # its weights are external data, in the sharded model's folder
    calls: list[calls.Call]
    sizes: InputSizes
    inputs: dict[str, Boundary]  # the sharded model's inputs that it takes as shards
    outputs: dict[str, Boundary]  # and the outputs that it gives so
    appends: list[Append]
    append_conditions: onnx.GraphProto  # computes those, with no weight and no collective
    # All ranks make a group together, so these cover the other pipeline stages too.
    groups: list[tuple[str, ...]]  # each one's mesh axes
    routes: list[tuple[int, int]]  # a stage that sends, and one that receives

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in _lines(self.model.graph))


def lower(
    sharded: onnx.ModelProto,
    manifest: Manifest,
    rank: int,
    *,
    entropy: int = 0,
    accelerated: bool = False,
) -> RankProgram:
    """A pure function: it reads no file, and leaves its arguments as they are.

    `entropy` seeds the random ops that have no seed, and must be the same on all ranks.
    """
    spmd = ops.copy(sharded.graph)
    inputs, outputs = open_boundaries(spmd, manifest)
    collectives = (n for n in ops.walk(spmd.node) if n.domain == ops.DOMAIN)
    groups = dict.fromkeys(ops.axes_of(n) for n in collectives if n.op_type in ops.COLLECTIVES)
    model = onnx.ModelProto(
        ir_version=max(sharded.ir_version, 4),
        opset_import=[*sharded.opset_import, onnx.helper.make_opsetid(calls.DOMAIN, 1)],
        functions=sharded.functions,
        graph=specialize(spmd, manifest.mesh, rank, entropy),
    )
    graph = model.graph
    shards = [shard for file in weight_files(manifest, rank) for shard in file.shards]
    add_weights(graph, shards, accelerated)
    sizes, appends = streamline(graph, manifest, accelerated)
    if (logits := logits_among(end.name for end in manifest.outputs)) is not None:
        end = outputs.get(logits, Boundary(logits))
        if not end.spec or all(split.dim != 1 for split in end.spec.splits):
            slice_positions(graph, end.shard or logits)
    conditions = upstream(graph, sorted({name for each in appends for name in each.conditions}))
    is_stored = any(tensor.external_data for tensor in conditions.initializer)
    if is_stored or any(map(ops.communicates, conditions.node)):
        appends, conditions = [], onnx.GraphProto()
    made = calls.make_calls(graph, accelerated)
    return RankProgram(
        model, made, sizes, inputs, outputs, appends, conditions, list(groups), _routes(spmd)
    )


def streamline(
    graph: onnx.GraphProto, manifest: Manifest, accelerated: bool
) -> tuple[InputSizes, list[Append]]:
    """The steps that are the same on all ranks of a stage. The planner prices their result."""
    sizes = take_input_sizes(graph)
    appends = []
    if not accelerated:
        quicken_softmax_guards(graph)
        spell_out_skip_norms(graph)
        widen_rows_alone(graph)
        appends = list(find_appends(graph, manifest))
        pack_projections(graph)
    return sizes, appends


def _lines(graph: onnx.GraphProto) -> Iterator[str]:
    def declared(infos: Iterable[onnx.ValueInfoProto]) -> str:
        return ", ".join(f"{info.name} {declared_shape(info)}".replace("'", "") for info in infos)

    yield f"takes {declared(graph.input) or 'nothing'}"
    for tensor in graph.initializer:
        content = "stored" if tensor.external_data else onnx.numpy_helper.to_array(tensor).tolist()
        yield f"{tensor.name} {list(tensor.dims)} = {content}"
    for node in graph.node:
        op = ".".join(filter(None, [node.domain, node.op_type]))
        yield f"{', '.join(node.output)} = {op} ({', '.join(node.input)})"
        yield from (f"    {line}" for body in ops.subgraphs(node) for line in _lines(body))
    yield f"gives {declared(graph.output)}"


def _routes(graph: onnx.GraphProto) -> list[tuple[int, int]]:
    pairs = {
        (stages_of(node)[0], target)
        for node in graph.node
        if ops.is_op(node, ops.SEND)
        for target in onnx.helper.get_node_attr_value(node, "targets")
    }
    return sorted(pair for pair in pairs if pair[0] != pair[1])
