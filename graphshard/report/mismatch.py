"""Finding the first value that a sharded model gets wrong, by way of its unrolled form."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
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
from graphshard.report.compare import QUANTIZED_OP, Comparison, Tolerance, compare, is_float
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


@dataclass(frozen=True)
class Difference:
    comparison: Comparison
    certain: bool  # that some value differs where no quantization has magnified rounding


def first_difference(
    source: Path,
    sharded: ShardedModel,
    inputs: Arrays,
    wrong: Collection[str],
    tolerance: Tolerance,
) -> Difference | None:
    """The earliest value of the main graph that differs, among those that feed `wrong`."""
    model, graph, mesh = read_model(source), sharded.proto.graph, sharded.manifest.mesh
    computed = {name for node in graph.node for name in node.output if name}
    nodes = feeding(model.graph, wrong)
    producers = [name for node in nodes for name in node.output if name in computed]
    expected = Stock.exposing(source, model, producers).run(inputs)
    copies = _copies(graph, mesh, producers)
    exposed = [copy for by_rank in copies.values() for copy in by_rank.values()]
    actual = Stock.exposing(sharded.path, unroll_stored(sharded), exposed).run(inputs)

    specs = {value.name: ops.metadata(value).get(ops.SPEC) for value in graph.value_info}
    sizes = given_sizes(sharded, None, inputs)
    drift = _Drift(model.graph, computed)
    first = None
    for node in nodes:
        noisy = drift.enters(node)
        for name in node.output:
            whole, text = expected.get(name), specs.get(name)
            if not isinstance(whole, np.ndarray):
                continue
            spec = read_spec(text, mesh, sizes) if text else ShardingSpec(mesh, whole.shape)
            if spec is None or spec.shape != whole.shape:
                continue  # its size depends on data
            shards = {rank: actual[copy] for rank, copy in copies[name].items()}
            results = list(_compare_ranks(shards, whole, spec, tolerance))
            if not any(result.problem or result.error for result in results):
                drift.identical.add(name)
            if result := next((result for result in results if result.problem), None):
                result = replace(result, name=f"{name!r} (of {node.op_type}) {result.name}")
                # Other integers may be sizes, which are a rank's own, or ties.
                if not noisy and (is_float(whole) or QUANTIZED_OP.search(node.op_type)):
                    return Difference(first or result, certain=True)
                first = first or result
                drift.noisy.add(name)
    return Difference(first, certain=False) if first else None


class _Drift:
    """Follows which values lie behind a quantization of operands that were not quite the same."""

    def __init__(self, graph: onnx.GraphProto, exposed: Collection[str]) -> None:
        self._exposed = exposed
        self.identical = {"", *(v.name for v in graph.input), *(t.name for t in graph.initializer)}
        self.noisy: set[str] = set()

    def enters(self, node: onnx.NodeProto) -> bool:
        inner = list(ops.walk([node]))
        inputs = {name for each in inner for name in each.input}
        if node.op_type == "Constant":
            self.identical.update(node.output)
        # Unless its result is exposed, a node may be fused into a kernel that quantizes more.
        exact = inputs <= self.identical and node.output[0] in self._exposed
        quantizes = any(QUANTIZED_OP.search(each.op_type) for each in inner)
        if noisy := (quantizes and not exact) or not self.noisy.isdisjoint(inputs):
            self.noisy.update(node.output)
        return noisy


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


def feeding(graph: onnx.GraphProto, outputs: Collection[str]) -> list[onnx.NodeProto]:
    """The nodes that `outputs` are computed by, in order."""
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
    scale = tolerance.scale(whole) if is_float(whole) else None
    for first, *others in spec.mesh.groups(sorted(spec.partial)):
        if (shard := shards.get(first)) is None:
            continue
        if others:
            parts = [shard, *(shards[rank] for rank in others)]
            shard = np.asarray(_REDUCTIONS[spec.reduction](parts, axis=0), shard.dtype)
        where = f"on ranks {[first, *others]}" if others else f"on rank {first}"
        yield compare(where, shard, spec.shard(whole, first), tolerance, scale=scale)
