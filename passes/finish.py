"""What the passes have made of a model, in the form in which it is saved."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from graphshard.analysis.dimensions import Dimension
from graphshard.format import ops
from graphshard.format.manifest import Manifest, Weight
from graphshard.graph.defaults import OVERRIDABLE, defaults_of
from graphshard.graph.facts import values
from graphshard.graph.publish import is_large, publish
from graphshard.passes.manager import PassManager
from graphshard.passes.results import BoundRules, Flops, Layouts, ModelBoundaries, Original, Staging
from graphshard.plan.constraints import Constraints

FACTORS = "graphshard.factors"
NEEDS = "graphshard.needs"


def finish(manager: PassManager) -> tuple[onnx.ModelProto, Manifest]:
    """The SPMD graph and the manifest, after the last pass."""
    layouts, staging, ends = manager[Layouts], manager[Staging], manager[ModelBoundaries]
    manifest = Manifest(
        layouts.mesh,
        ends.inputs,
        ends.outputs,
        [
            Weight(
                w.name or "",
                int(w.dtype or 0),
                layouts.spec(w),
                staging.holders(w),
                OVERRIDABLE in w.meta,
            )
            for w in stored_weights(manager)
        ],
        layouts.fallbacks,
        {
            name: (value.name or "", dim)
            for name, (value, dim) in manager.context.program.symbols.origins.items()
            if dim is not None and value.is_graph_input() and value.graph is manager.graph
        },
        manager[Original].weight_bytes,
        manager[Flops].total,
        staging.batch,
        frozen=defaults_of(manager.graph).frozen,
    )
    return snapshot(manager), manifest


def stored_weights(manager: PassManager) -> list[ir.Value]:
    """The initializers that go to weight files."""
    layouts, resident = manager.get(Layouts), manager.context.resident
    return [
        weight
        for weight in manager.graph.initializers.values()
        if is_large(weight)
        or (layouts and layouts.spec(weight).splits)
        or weight.name in resident
        or OVERRIDABLE in weight.meta
        if not weight.is_graph_input()
    ]


def snapshot(manager: PassManager) -> onnx.ModelProto:
    """The graph as it stands, with what the last pass decided in its metadata, and no weights."""
    notes = list(_notes(manager))
    for holder, key, text in notes:
        holder.metadata_props[key] = text
    proto = publish(manager.context.program, stored_weights(manager))
    proto.graph.initializer.extend(defaults_of(manager.graph).of_inputs)
    for holder, key, _ in notes:
        del holder.metadata_props[key]
    return proto


def _notes(manager: PassManager) -> Iterator[tuple[ir.Value | ir.Node, str, str]]:
    layouts = manager.get(Layouts)
    if decided := layouts or manager.get(Constraints):
        yield from ((v, ops.SPEC, str(spec)) for v, spec in decided.specs.items() if spec.axes)
    if not layouts and (bound := manager.get(BoundRules)):
        numbers: dict[Dimension, int] = {}
        for value in filter(bound.dimensions.of, values(manager.graph)):
            dims = (
                "".join(f"({f.size}#{numbers.setdefault(f, len(numbers))})" for f in factors) or "1"
                for factors in bound.dimensions.of(value)
            )
            yield value, FACTORS, f"[{', '.join(dims)}]"
    if layouts and not manager.get(ModelBoundaries):
        for slot, need in layouts.needs.items():
            if need != layouts.spec(slot.value):
                yield slot.node, f"{NEEDS}.{slot.position}", str(need)
