"""The order of the passes, and the graph after any of them."""

import onnx
import onnx_ir as ir

from graphshard.analysis.dimensions import Dimension
from graphshard.format import ops
from graphshard.graph.facts import values
from graphshard.graph.publish import is_large, publish
from graphshard.passes.context import Job, Pass
from graphshard.passes.partition.connect_stages import ConnectStages
from graphshard.passes.partition.insert_reshards import InsertReshards
from graphshard.passes.partition.localize import Localize
from graphshard.passes.partition.lower_collectives import LowerCollectives
from graphshard.passes.partition.place import Place
from graphshard.passes.partition.schedule import Schedule
from graphshard.passes.partition.seed_random import SeedRandom
from graphshard.passes.partition.spell_out_axes import SpellOutAxes
from graphshard.passes.partition.widen_vectors import WidenVectors
from graphshard.passes.prepare.canonicalize import Canonicalize
from graphshard.passes.prepare.find_dimensions import FindDimensions
from graphshard.passes.prepare.fold_sizes import FoldSizes
from graphshard.passes.prepare.infer_sizes import InferSizes
from graphshard.passes.prepare.simplify import Simplify
from graphshard.passes.prepare.unpack import Unpack
from graphshard.passes.propagate.annotate import Annotate
from graphshard.passes.propagate.assign_stages import AssignStages
from graphshard.passes.propagate.choose_layouts import ChooseLayouts
from graphshard.passes.propagate.propagate import Propagate
from graphshard.passes.propagate.route_attention import RouteAttention
from graphshard.passes.propagate.shard_at_rest import ShardAtRest
from graphshard.passes.propagate.trace_causes import TraceCauses

PASSES: tuple[type[Pass], ...] = (
    Canonicalize,
    InferSizes,
    Simplify,
    FoldSizes,
    Unpack,
    FindDimensions,
    Annotate,
    AssignStages,
    Propagate,
    RouteAttention,
    ChooseLayouts,
    ShardAtRest,
    TraceCauses,
    InsertReshards,
    LowerCollectives,
    SeedRandom,
    Localize,
    WidenVectors,
    SpellOutAxes,
    Schedule,
    Place,
    ConnectStages,
)
FACTORS = "graphshard.factors"
NEEDS = "graphshard.needs"


def stored_weights(job: Job) -> list[ir.Value]:
    """The initializers that go to weight files."""
    weights = job.program.graph.initializers.values()
    stored = (w for w in weights if is_large(w) or job.spec(w).splits or w.name in job.resident)
    return [w for w in stored if not w.is_graph_input()]


def snapshot(job: Job) -> onnx.ModelProto:
    """The graph as it stands, with what the last pass decided in its metadata, and no weights."""
    graph = job.program.graph
    specs = job.specs if job.layouts else job.constraints.specs
    notes: list[tuple[ir.Value | ir.Node, str, str]] = [
        (value, ops.SPEC, str(spec)) for value, spec in specs.items() if spec.axes
    ]
    if not job.layouts:
        numbers: dict[Dimension, int] = {}
        for value in filter(job.dimensions.of, values(graph)):
            dims = (
                "".join(f"({f.size}#{numbers.setdefault(f, len(numbers))})" for f in factors) or "1"
                for factors in job.dimensions.of(value)
            )
            notes.append((value, FACTORS, f"[{', '.join(dims)}]"))
    for slot, need in job.needs.items() if not job.outputs else ():
        if need != job.spec(slot.value):
            notes.append((slot.node, f"{NEEDS}.{slot.position}", str(need)))
    for holder, key, text in notes:
        holder.metadata_props[key] = text
    proto = publish(job.program, stored_weights(job))
    for holder, key, _ in notes:
        del holder.metadata_props[key]
    return proto
