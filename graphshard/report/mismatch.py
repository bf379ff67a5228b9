"""Finding the first value that a sharded model gets wrong, by way of its unrolled form."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from graphshard.format import ops
from graphshard.format.files import read_model
from graphshard.format.sharded import ShardedModel
from graphshard.format.stages import includes, makers, stage_of
from graphshard.format.unroll import output_ranks, rank_prefixes, unroll_stored
from graphshard.input_sizes import Arrays
from graphshard.report.compare import Comparison, Tolerance, compare, largest
from graphshard.report.inputs import given_sizes
from graphshard.report.printed_spec import read_spec
from graphshard.report.stock import Stock
from graphshard.sharding import Mesh, ShardingSpec

_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": np.sum,
    "max": np.max,
    "min": np.min,
    "prod": np.prod,
}


def first_difference(
    source: Path,
    sharded: ShardedModel,
    inputs: Arrays,
    wrong: Collection[str],
    tolerance: Tolerance,
) -> Comparison | None:
    """The earliest value of the main graph that differs, among those that feed `wrong`."""
    model, graph, mesh = read_model(source), sharded.proto.graph, sharded.manifest.mesh
    computed = {name for node in graph.node for name in node.output if name}
    producers = {
        n: node for node in _feeding(model.graph, wrong) for n in node.output if n in computed
    }
    expected = Stock.exposing(source, model, producers).run(inputs)
    copies = _copies(graph, mesh, producers)
    exposed = [copy for by_rank in copies.values() for copy in by_rank.values()]
    actual = Stock.exposing(sharded.path, unroll_stored(sharded), exposed).run(inputs)

    specs = {value.name: ops.metadata(value).get(ops.SPEC) for value in graph.value_info}
    sizes = given_sizes(sharded, None, inputs)
    for name, node in producers.items():
        if not isinstance(whole := expected[name], np.ndarray):
            continue
        text = specs.get(name)
        spec = read_spec(text, mesh, sizes) if text else ShardingSpec(mesh, whole.shape)
        if spec is None or spec.shape != whole.shape:
            continue  # its size depends on data
        shards = {rank: actual[copy] for rank, copy in copies[name].items()}
        for result in _compare_ranks(shards, whole, spec, tolerance):
            if result.problem:
                return replace(result, name=f"{name!r} (of {node.op_type}) {result.name}")
    return None


def _copies(
    graph: onnx.GraphProto, mesh: Mesh, names: Collection[str]
) -> dict[str, dict[int, str]]:
    """What the unrolled model calls each value, on each rank that makes it."""
    prefixes, givers, stages = rank_prefixes(graph, mesh), output_ranks(graph, mesh), makers(graph)
    return {
        name: {
            rank: name if givers.get(name) == rank else prefix + name
            for rank, prefix in enumerate(prefixes)
            if includes(stages.get(name, ()), stage_of(mesh, rank))
        }
        for name in names
    }


def _feeding(graph: onnx.GraphProto, outputs: Collection[str]) -> list[onnx.NodeProto]:
    needed, nodes = set(outputs), []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(name for inner in ops.walk([node]) for name in inner.input if name)
            nodes.append(node)
    return nodes[::-1]


def _compare_ranks(
    shards: Mapping[int, NDArray[Any]],
    whole: NDArray[Any],
    spec: ShardingSpec,
    tolerance: Tolerance,
) -> Iterator[Comparison]:
    if whole.dtype.kind == "f":  # a shard is held to the scale of the whole
        tolerance = Tolerance(0, tolerance.atol + tolerance.rtol * largest(whole))
    for first, *others in spec.mesh.groups(sorted(spec.partial)):
        if (shard := shards.get(first)) is None:
            continue
        if others:
            parts = [shard, *(shards[rank] for rank in others)]
            shard = np.asarray(_REDUCTIONS[spec.reduction](parts, axis=0), shard.dtype)
        where = f"on ranks {[first, *others]}" if others else f"on rank {first}"
        yield compare(where, shard, spec.shard(whole, first), tolerance)
