"""`inspect`: what can be sharded in a model, and under which names."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import onnx_ir as ir

from graphshard.analysis.dimensions import Dimension
from graphshard.analysis.structure import Structure, weight_bytes
from graphshard.api.choose_plan import PlanRequest
from graphshard.format.files import PathLike
from graphshard.graph.facts import shape_of
from graphshard.graph.op import op_name
from graphshard.graph.packed import PART_OF
from graphshard.graph.publish import is_large
from graphshard.graph.torch_names import Parameter, TorchNames, owner
from graphshard.passes.manager import PassManager
from graphshard.passes.pipeline import PASSES
from graphshard.passes.prepare.infer_sizes import InferSizes
from graphshard.passes.propagate.annotate import Annotate
from graphshard.passes.results import BoundRules, Original
from graphshard.plan.constraints import Constraints
from graphshard.plan.syntax import Plan
from graphshard.sharding import Mesh
from graphshard.sharding.size import Size, divide, product
from graphshard.strategies.table import STRATEGIES, planned_axes, purpose, seed_strategies

_AXES = tuple(axis for axis in planned_axes(training=False) if STRATEGIES[axis].seed)


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str | None
    shape: list[int | str] | None


@dataclass(frozen=True)
class DimensionInfo:
    """`count` dimensions that are alike, such as each layer's heads."""

    kind: str
    size: int | str
    count: int
    # The mesh axis whose strategy splits them. Without one it takes an entry.
    axis: str | None
    weight_bytes: int
    example: str


@dataclass(frozen=True)
class WeightInfo:
    name: str
    dtype: str | None
    shape: list[int | str]
    bytes: int
    # Torch's names for it, and the first one's module and shape.
    paths: list[str]
    module: str | None
    torch_shape: list[int | str]


@dataclass(frozen=True)
class MissingRule:
    op: str
    count: int
    reason: str


@dataclass(frozen=True)
class Inspection:
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    weight_bytes: int
    dimensions: list[DimensionInfo]
    weights: list[WeightInfo]
    modules: list[str]
    ops_without_rule: list[MissingRule]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def inspect(source: PathLike, *, rules: PathLike | None = None) -> Inspection:
    """The dimensions, the weights and the ops without a rule of the model at `source`."""
    request = PlanRequest(source, mesh=dict.fromkeys(_AXES, 2), rules=rules)
    manager = PassManager(PASSES, request.context())
    manager.run(until=InferSizes)
    graph, original = manager.graph, manager[Original]
    weights = _weights(graph)  # as the file has them: later passes cut packed ones
    manager.run(until=Annotate)
    structure = manager[BoundRules].structure(graph)
    missing = Counter(
        (op_name(sharding.node), sharding.reason)
        for sharding in structure.op_shardings
        if sharding.reason
    )
    return Inspection(
        [_tensor(value) for value in graph.inputs if value.name in original.names],
        [_tensor(value) for value in graph.outputs],
        original.weight_bytes,
        _dimensions(structure, weights),
        list(weights.values()),
        list(TorchNames.of(graph).modules),
        [MissingRule(op, count, reason) for (op, reason), count in missing.most_common()],
    )


def _plain(size: Size) -> int | str:
    return size if isinstance(size, int) else str(size)


def _tensor(value: ir.Value) -> TensorInfo:
    shape = shape_of(value)
    dtype = None if value.dtype is None else value.dtype.name.lower()
    return TensorInfo(value.name or "", dtype, None if shape is None else list(map(_plain, shape)))


def _weights(graph: ir.Graph) -> dict[str, WeightInfo]:
    """By name, in the order of their first use, and without small nameless constants."""
    paths: defaultdict[str | None, dict[str, Parameter]] = defaultdict(dict)
    for path, parameters in TorchNames.of(graph).parameters.items():
        for parameter in parameters:
            paths[parameter.weight][path] = parameter
    used = (v for node in graph.all_nodes() for v in node.inputs if v and v.is_initializer())
    return {
        value.name or "": _weight(value, paths[value.name])
        for value in dict.fromkeys(used)
        if paths[value.name] or len(shape_of(value) or ()) > 1 or is_large(value)
    }


def _weight(value: ir.Value, paths: Mapping[str, Parameter]) -> WeightInfo:
    tensor, first = _tensor(value), next(iter(paths), None)
    shape = tensor.shape or []
    # A weight in quantized blocks has a dimension more than torch's had.
    dims = paths[first].dims if first and len(paths[first].dims) == len(shape) else None
    return WeightInfo(
        tensor.name,
        tensor.dtype,
        shape,
        weight_bytes(value),
        list(paths),
        first and owner(first),
        shape if dims is None else [shape[dim] for dim in dims],
    )


def _dimensions(structure: Structure, weights: Mapping[str, WeightInfo]) -> list[DimensionInfo]:
    """Those that a strategy splits, the inputs' others, and those that an entry can split."""
    graph, dimensions = structure.graph, structure.dimensions
    axes = {factor: axis for axis in reversed(_AXES) for factor in _split_by(structure, axis)}

    def info(value: ir.Value) -> WeightInfo | None:
        return weights.get(value.meta.get(PART_OF, value.name))

    held = (
        factor
        for value in (*graph.inputs, *filter(info, graph.initializers.values()))
        for factor in itertools.chain(*dimensions.of(value))
        if value.is_graph_input() or not factor.whole
    )
    groups: defaultdict[tuple[str, Size, str | None], list[Dimension]] = defaultdict(list)
    for factor in dict.fromkeys([*axes, *held]):
        axis = axes.get(factor)
        kind = purpose(structure, factor, axis) if axis else "whole" if factor.whole else "other"
        groups[kind, factor.size, axis].append(factor)

    def example(factor: Dimension) -> str:
        value = min(factor.holders, key=lambda v: (not v.is_graph_input(), -weight_bytes(v)))
        weight = info(value)
        return [*weight.paths, weight.name][0] if weight else value.name or ""

    found = [
        DimensionInfo(
            kind,
            _plain(size),
            len(group),
            axis,
            sum(map(weight_bytes, {value for factor in group for value in factor.holders})),
            example(group[0]),
        )
        for (kind, size, axis), group in groups.items()
    ]
    return sorted(found, key=lambda d: ((*_AXES, None).index(d.axis), -d.weight_bytes))


def _split_by(structure: Structure, axis: str) -> Iterator[Dimension]:
    constraints = Constraints(Mesh({axis: 2}))
    seed_strategies(Plan(constraints.mesh), structure, constraints)
    for value, spec in constraints.specs.items():
        for split in spec.splits:
            factors = structure.dimensions.of(value)[split.dim]
            for at, factor in enumerate(factors):
                inside = divide(product(each.size for each in factors[:at]), split.outer)
                if inside is not None and divide(split.units, inside) not in (None, 1):
                    yield factor
