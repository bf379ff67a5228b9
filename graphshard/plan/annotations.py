"""A plan as ONNX's multi-device annotations, with the rest in metadata (docs/sharding.md)."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.stages import AXIS
from graphshard.plan.devices import cut_axes, cuts, derive_mesh, shard_holders, within_stage
from graphshard.plan.syntax import CP_ATTENTION, Annotation, Plan, StageEntry
from graphshard.sharding import Mesh, ShardingSpec
from graphshard.sharding.mesh import MAX_RANKS
from graphshard.sharding.size import Size, parse
from graphshard.sharding.spec import Factor

METADATA = "graphshard.plan"
VERSION = 1
CONFIGURATION = "graphshard"
IR_VERSION = 11  # the first with multi-device annotations


def write_plan(
    model: onnx.ModelProto,
    plan: Plan,
    specs: Mapping[str, ShardingSpec],
    pinned: Collection[str],
    stages: Mapping[str, int | None],
) -> None:
    """Store `specs` and `stages`, by value, in place of an earlier plan.

    The specs that are not `pinned` are a strategy's. None is every stage.
    """
    _remove_plan(model)
    model.ir_version = max(model.ir_version, IR_VERSION)
    configuration = ir.ModelConfiguration(CONFIGURATION, plan.mesh.size)
    model.configuration.append(ir.serde.serialize_model_configuration(configuration))
    unique, written = _unique_names(model.graph), set()
    staged = set()
    for node in ops.walk(model.graph.node):
        names = [
            n for n in dict.fromkeys((*node.input, *node.output)) if n in specs and n in unique
        ]
        made = [name for name in node.output if stages.get(name) is not None and name in unique]
        if names or made:
            own = tuple(_to_onnx(name, specs[name]) for name in names)
            stage = stages[made[0]] if made else None
            node.device_configurations.append(
                ir.serde.serialize_node_device_configuration(
                    ir.NodeDeviceConfiguration(configuration, own, stage)
                )
            )
            written.update(names)
            staged.update(made)
    rest = {
        "version": VERSION,
        "mesh": str(plan.mesh),
        "cp_attention": plan.cp_attention,
        "pinned": [name for name in pinned if name in written],
        # No node of the file has these: they lie inside functions, or are parts of packed weights.
        "others": {name: _axes_by_dim(specs[name]) for name in pinned if name not in written},
        "stages": {name: stage for name, stage in stages.items() if name not in staged},
    }
    model.metadata_props.add(key=METADATA, value=json.dumps(rest))


def _remove_plan(model: onnx.ModelProto) -> None:
    lists: list[tuple[Any, str, str]] = [
        (model.metadata_props, "key", METADATA),
        (model.configuration, "name", CONFIGURATION),
        *(
            (n.device_configurations, "configuration_id", CONFIGURATION)
            for n in ops.walk(model.graph.node)
        ),
    ]
    for entries, key, ours in lists:
        for at in reversed(range(len(entries))):
            if getattr(entries[at], key) == ours:
                del entries[at]


def _unique_names(graph: onnx.GraphProto) -> set[str]:
    counts: Counter[str] = Counter()
    for part in ops.graphs(graph):
        made = (name for node in part.node for name in node.output)
        counts.update({*made, *(v.name for v in part.input), *(t.name for t in part.initializer)})
    return {name for name, count in counts.items() if count == 1}


def _axes_by_dim(spec: ShardingSpec) -> list[list[str]]:
    splits = spec.ordered_splits
    return [[split.axis for split in splits if split.dim == dim] for dim in range(len(spec.shape))]


def _to_onnx(name: str, spec: ShardingSpec) -> ir.ShardingSpec:
    mesh, dims = spec.mesh, []
    for dim in sorted({split.dim for split in spec.splits}):
        factors = [
            ir.SimpleShardedDim(
                size if isinstance(size, int) else ir.SymbolicDim(str(size)), mesh.group_size(axes)
            )
            for size, axes in _fewest_factors(spec, dim)
        ]
        dims.append(ir.ShardedDim(dim, tuple(factors)))
    devices, groups = _devices(mesh, tuple(split.axis for split in spec.ordered_splits))
    return ir.ShardingSpec(ir.Value(name=name), devices, groups, tuple(dims))


def _fewest_factors(spec: ShardingSpec, dim: int) -> list[Factor]:
    axes = tuple(_axes_by_dim(spec)[dim])
    by_elements = ShardingSpec(spec.mesh, spec.shape).split(dim, axes)
    return (
        [Factor(spec.shape[dim], axes)] if by_elements.splits <= spec.splits else spec.factors(dim)
    )


@cache
def _devices(
    mesh: Mesh, axes: tuple[str, ...]
) -> tuple[tuple[int, ...], tuple[ir.IndexToDeviceGroupMapEntry, ...]]:
    holders = shard_holders(mesh, axes)
    if len(holders) == mesh.size:
        return tuple(rank for (rank,) in holders), ()
    groups = tuple(
        ir.IndexToDeviceGroupMapEntry(-1 - at, ranks) for at, ranks in enumerate(holders)
    )
    return tuple(group.key for group in groups), groups


def annotated_plan(model: ir.Model, warn: Callable[[str], None]) -> Plan | None:
    """The plan in the model's annotations, whoever wrote them, if it has any."""
    configuration = _choose_configuration(model, warn)
    if configuration is None:
        return None
    devices = configuration.num_devices
    if not 1 <= devices <= MAX_RANKS:
        raise InputError(
            f"the model's annotations are for {devices} devices: give 1 to {MAX_RANKS}"
        )
    ours = configuration.name == CONFIGURATION and METADATA in model.metadata_props
    stages = _stages(model, configuration, renumber=not ours)
    count = 1 if ours else max(1, len({entry.stage for entry in stages}))
    if devices % count:
        raise InputError(
            f"the model's annotations have {count} pipeline stages, which do not share its "
            f"{devices} devices evenly: give a plan instead"
        )
    found = []
    for node, own in _node_configurations(model, configuration):
        for spec in own.sharding_specs:
            with _following(node, spec):
                local = within_stage(spec) if count > 1 else spec
                found.append((node, spec, cuts(local, devices // count)))
    pinned: Collection[str] | None = None
    if ours:
        plan, pinned = _read_metadata(model.metadata_props[METADATA], devices)
        mesh, plan = plan.mesh, replace(plan, stages=plan.stages + stages)
    else:
        mesh = derive_mesh((cut for *_, own in found for cut in own), devices // count)
        inner = mesh if mesh.size > 1 else {}
        plan = Plan(Mesh({AXIS: count, **inner}), stages=stages) if count > 1 else Plan(mesh)
    annotations, axes_of = list(plan.annotations), cache(cut_axes)
    for node, spec, own_cuts in found:
        with _following(node, spec):
            if spec.value is None or spec.value not in (*node.inputs, *node.outputs):
                raise InputError("the node has no such input or output")
            name = spec.value.name or ""
            dims = _factors(spec, (axes_of(cut, mesh) for cut in own_cuts))
            user = None if spec.value in node.outputs else node
            annotations.append(Annotation(name, dims, pinned is None or name in pinned, user))
    return replace(plan, annotations=tuple(annotations))


def _stages(
    model: ir.Model, configuration: ir.ModelConfiguration, *, renumber: bool
) -> tuple[StageEntry, ...]:
    """ONNX does not say where the numbers of stages start, so only their order counts."""
    given = {
        value.name: own.pipeline_stage
        for node, own in _node_configurations(model, configuration)
        for value in node.outputs
        if own.pipeline_stage is not None and value.name
    }
    numbers = {
        stage: at if renumber else stage for at, stage in enumerate(sorted({*given.values()}))
    }
    return tuple(StageEntry(name, numbers[stage], from_model=True) for name, stage in given.items())


def _choose_configuration(
    model: ir.Model, warn: Callable[[str], None]
) -> ir.ModelConfiguration | None:
    declared = {each.name: each for each in model.device_configurations}
    if CONFIGURATION in declared:
        return declared[CONFIGURATION]
    if any(node.device_configurations for f in model.functions.values() for node in f.all_nodes()):
        warn("annotations inside functions are not followed: inline the functions first")
    owns = (own for node in model.graph.all_nodes() for own in node.device_configurations)
    used = list(dict.fromkeys(own.configuration.name for own in owns if own.configuration))
    if undeclared := [name for name in used if name not in declared]:
        raise InputError(
            f"the model's annotations use the device configuration {undeclared[0]!r}, "
            "which it does not declare: give a plan instead"
        )
    if len(used) > 1:
        warn(f"the model has {len(used)} device configurations: following {used[0]!r}")
    return declared[used[0]] if used else None


def _node_configurations(
    model: ir.Model, configuration: ir.ModelConfiguration
) -> Iterator[tuple[ir.Node, ir.NodeDeviceConfiguration]]:
    for node in model.graph.all_nodes():
        for own in node.device_configurations:
            if own.configuration == configuration:
                yield node, own


@contextmanager
def _following(node: ir.Node, spec: ir.ShardingSpec) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(
            f"cannot follow the annotation of {spec.value and spec.value.name!r} on node "
            f"{node.name or node.op_type!r}: {error}; give a plan instead"
        ) from None


def _factors(spec: ir.ShardingSpec, axes: Iterator[tuple[str, ...]]) -> dict[int, list[Factor]]:
    return {
        dim.axis: [Factor(_size(each.dim), next(axes)) for each in dim.simple_shardings]
        for dim in spec.sharded_dims
    }


def _size(dim: int | ir.SymbolicDim) -> Size:
    """0 for a size that is not given, or not in terms that can be read."""
    try:
        return dim if isinstance(dim, int) else parse(dim.value or "")
    except (ValueError, RecursionError):
        return 0


def _read_metadata(text: str, devices: int) -> tuple[Plan, set[str]]:
    try:
        rest = json.loads(text)
        if rest["version"] != VERSION:
            raise InputError(
                f"it has version {rest['version']}, and this graphshard reads {VERSION}"
            )
        mesh = Mesh(str(rest["mesh"]))
        if mesh.size != devices:
            raise InputError(f"its mesh {mesh} does not have the annotations' {devices} devices")
        others = [
            Annotation(name, {at: [Factor(0, mesh.check_axes(a))] for at, a in enumerate(axes)})
            for name, axes in rest["others"].items()
        ]
        attention = CP_ATTENTION[CP_ATTENTION.index(rest["cp_attention"])]
        stages = tuple(
            StageEntry(name, None if stage is None else int(stage), from_model=True)
            for name, stage in rest["stages"].items()
        )
        return Plan(mesh, (), attention, tuple(others), stages), set(rest["pinned"])
    except (InputError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        why = error if isinstance(error, InputError) else "it is damaged"
        raise InputError(
            f"cannot follow the plan in the model's metadata: {why}; give a plan instead"
        ) from None
