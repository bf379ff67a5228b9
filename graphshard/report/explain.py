"""What each rank of a sharded model holds, computes and sends."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import onnx

from graphshard.format import ops
from graphshard.format.files import PathLike
from graphshard.format.manifest import Fallback, Manifest
from graphshard.format.sharded import ShardedModel
from graphshard.format.stages import stages_of
from graphshard.format.weights import weight_files
from graphshard.input_sizes import DEFAULT_SIZE, Inputs
from graphshard.planner.costs import Costs, rank_loads
from graphshard.planner.ranks import RankSizes
from graphshard.report.inputs import given_sizes
from graphshard.sharding import Mesh


@dataclass(frozen=True)
class RankShare:
    rank: int
    weight_bytes: int
    activation_bytes: int  # at the peak
    flops: int
    files: list[str]


@dataclass(frozen=True)
class Collective:
    """A communicating node. It takes `value` from the spec `source` to the spec `target`."""

    op: str
    axes: list[str]
    value: str
    bytes: int  # of its operands on the first rank that runs it
    source: str
    target: str
    stages: list[int]  # the pipeline stages that run it


@dataclass(frozen=True)
class Explanation:
    """`weight_bytes` and `flops` are the unsharded model's. `sizes` are those of its symbols."""

    mesh: Mesh
    sizes: dict[str, int]
    assumed: list[str]  # the symbols whose size nobody gave
    weight_bytes: int
    flops: int
    ranks: list[RankShare]
    weights: dict[str, str]  # each weight's spec
    collectives: list[Collective]
    fallbacks: list[Fallback]
    locations: dict[str, dict[str, Any]]

    def to_dict(self) -> dict[str, Any]:
        """What `explain --json` prints."""
        return vars(self) | {
            "mesh": dict(self.mesh),
            "ranks": list(map(asdict, self.ranks)),
            "collectives": list(map(asdict, self.collectives)),
            "fallbacks": list(map(asdict, self.fallbacks)),
        }


def explain(
    model: PathLike, *, dims: Mapping[str, int] | None = None, inputs: Inputs | None = None
) -> Explanation:
    """Describe a sharded model at the sizes that `dims` or `inputs` give. Reads no weight file."""
    sharded = ShardedModel.load(model)
    graph, manifest = sharded.proto.graph, sharded.manifest
    mesh = manifest.mesh
    given = given_sizes(sharded, dims, inputs)
    sizes = dict.fromkeys(manifest.symbols, DEFAULT_SIZE) | given
    costs = Costs(graph, manifest, RankSizes(mesh, sizes))
    columns = rank_loads(costs, graph, manifest).tolist()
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
            _collective(node, stages_of(outer), costs)
            for outer in graph.node
            for node in ops.walk([outer])
            if node.domain == ops.DOMAIN and node.op_type != ops.SCATTER
        ],
        fallbacks=manifest.fallbacks,
        locations=_locations(costs.values, mesh),
    )


def _files(manifest: Manifest) -> list[list[str]]:
    # One weight from each kind of file gives the same names, and spares laying out all the others.
    samples = {(each.spec.axes, each.stages): each for each in manifest.weights}
    sampled = replace(manifest, weights=list(samples.values()))
    ranks = range(manifest.mesh.size)
    return [[file.name for file in weight_files(sampled, rank)] for rank in ranks]


def _collective(node: onnx.NodeProto, stages: Iterable[int], costs: Costs) -> Collective:
    def spec(name: str) -> str:
        return ops.metadata(costs.values.get(name, onnx.ValueInfoProto())).get(ops.SPEC, "whole")

    return Collective(
        op=node.op_type,
        axes=[axis.decode() for axis in onnx.helper.get_node_attr_value(node, "axes")],
        value=ops.metadata(node).get(ops.CARRIES, node.input[0]),
        bytes=sum(costs.value_bytes(name)[0] for name in node.input[: len(node.output)]),
        source=spec(node.input[0]),
        target=spec(node.output[0]),
        stages=list(stages) or [0],
    )


def _locations(values: Mapping[str, onnx.ValueInfoProto], mesh: Mesh) -> dict[str, dict[str, Any]]:
    host = {"memory": "cpu", "device_ids": [0] * mesh.size}
    device = {"memory": "device", "device_ids": list(range(mesh.size))}
    return {
        name: device if ops.metadata(value).get(ops.LOCATION) == ops.DEVICE else host
        for name, value in values.items()
    }
