"""`explain`: working out an explanation from a sharded model's graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import onnx

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.files import PathLike, atomic, check_output
from graphshard.format.manifest import Manifest
from graphshard.format.sharded import ShardedModel
from graphshard.format.stages import stages_of
from graphshard.format.weights import weight_files
from graphshard.input_sizes import Inputs
from graphshard.lowering.program import lower
from graphshard.planner.cluster import Cluster, read_cluster
from graphshard.planner.costs import Costs
from graphshard.planner.ranks import RankSizes
from graphshard.planner.stage import lower_stages
from graphshard.report.explanation import CollectiveInfo, Explanation, RankShare
from graphshard.report.inputs import given_sizes
from graphshard.report.page import write_page
from graphshard.report.why import Teller
from graphshard.sharding import Mesh
from graphshard.sharding.size import DEFAULT_SIZE


def explain(
    model: PathLike,
    *,
    dims: Mapping[str, int] | None = None,
    inputs: Inputs | None = None,
    cluster: PathLike | None = None,
    why: str | None = None,
    html: PathLike | None = None,
    program: PathLike | None = None,
    rank: int = 0,
) -> Explanation:
    """Describe a sharded model at the sizes that `dims` or `inputs` give. Reads no weight file.

    The file `cluster` describes the links that collectives are timed for. `why` names a value or a
    torch parameter, whose spec is then traced back to the plan. `html` is a page to write, and
    `program` a file for the ONNX model that `rank` runs.
    """
    sharded = ShardedModel.load(model)
    taken = [cluster, None if isinstance(inputs, Mapping) else inputs]
    for output in filter(None, [html, program]):
        check_output(output, *sharded.files, *filter(None, taken))
        taken.append(output)
    if rank not in range(count := sharded.manifest.mesh.size):
        raise InputError(f"--rank is {rank}: give a number from 0 to {count - 1}")
    answer = None if why is None else Teller(sharded).answer(why)
    report = replace(_describe(sharded, given_sizes(sharded, dims, inputs), cluster), why=answer)
    if html is not None:
        write_page(html, report, sharded, cluster)
    if program is not None:
        with atomic(program) as scratch:
            lowered = lower(sharded.proto, sharded.manifest, rank)
            scratch.write_bytes(lowered.model.SerializeToString())
    return report


def _describe(
    sharded: ShardedModel, given: dict[str, int], cluster: PathLike | None
) -> Explanation:
    graph, manifest = sharded.proto.graph, sharded.manifest
    mesh, links = manifest.mesh, read_cluster(cluster)
    sizes = dict.fromkeys(manifest.symbols, DEFAULT_SIZE) | given
    stages = lower_stages(graph, manifest, accelerated=links.accelerated)
    costs = Costs([graph, *(stage.graph for stage in stages)], manifest, RankSizes(mesh, sizes))
    loads = (
        (costs.weight_bytes(stage), costs.peak_bytes(stage.graph), costs.flops(stage.graph))
        for stage in stages
    )
    columns = costs.by_stage(mesh, loads)
    flops = costs.sizes(manifest.flops)[0]
    # The compiler has replaced some symbols by others that must equal them.
    sizes = {name: size for name, size in sizes.items() if name in costs.sizes.used}
    return Explanation(
        mesh=mesh,
        sizes=sizes,
        assumed=[name for name in sizes if name not in given],
        weight_bytes=manifest.weight_bytes,
        flops=flops,
        ranks=list(map(RankShare, range(mesh.size), *columns, _files(manifest))),
        weights={weight.name: str(weight.spec) for weight in manifest.weights},
        collectives=[
            _collective(node, stages_of(outer), costs, mesh, links)
            for outer in graph.node
            for node in ops.walk([outer])
            if node.domain == ops.DOMAIN and node.op_type != ops.SCATTER
        ],
        fallbacks=manifest.fallbacks,
        locations=_locations(ops.values(graph), mesh),
    )


def _files(manifest: Manifest) -> list[list[str]]:
    # One weight from each kind of file gives the same names, and spares laying out all the others.
    samples = {(each.spec.axes, each.stages): each for each in manifest.weights}
    sampled = replace(manifest, weights=list(samples.values()))
    ranks = range(manifest.mesh.size)
    return [[file.name for file in weight_files(sampled, rank)] for rank in ranks]


def _collective(
    node: onnx.NodeProto, stages: Iterable[int], costs: Costs, mesh: Mesh, links: Cluster
) -> CollectiveInfo:
    def spec(name: str) -> str:
        return ops.metadata(costs.values.get(name, onnx.ValueInfoProto())).get(ops.SPEC, "whole")

    axes = list(ops.axes_of(node))
    size = sum(costs.value_bytes(name)[0] for name in node.input[: len(node.output)])
    return CollectiveInfo(
        op=node.op_type,
        axes=axes,
        value=ops.metadata(node).get(ops.CARRIES, node.input[0]),
        bytes=size,
        seconds=links.seconds(node.op_type, mesh, axes, size),
        source=spec(node.input[0]),
        target=spec(node.output[0]),
        stages=list(stages) or [0],
    )


def _locations(values: Iterable[onnx.ValueInfoProto], mesh: Mesh) -> dict[str, dict[str, Any]]:
    host = {"memory": "cpu", "device_ids": [0] * mesh.size}
    device = {"memory": "device", "device_ids": list(range(mesh.size))}
    return {
        value.name: device if ops.metadata(value).get(ops.LOCATION) == ops.DEVICE else host
        for value in values
    }
