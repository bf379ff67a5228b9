"""`inspect`: what can be sharded in a model, and under which names."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import onnx_ir as ir

from graphshard.format.files import PathLike
from graphshard.graph.facts import shape_of
from graphshard.graph.op import op_name
from graphshard.graph.packed import PART_OF
from graphshard.graph.torch_names import Parameter, TorchNames, owner
from graphshard.passes.annotate import Annotate
from graphshard.plan.dimensions import Dimension
from graphshard.plan.strategies import seed_strategies
from graphshard.plan.structure import Structure, weight_bytes
from graphshard.plan.syntax import Plan
from graphshard.plan.tensor_parallel import heads
from graphshard.plan.wishes import Wishes
from graphshard.rewriting import load_job, run_passes_before
from graphshard.sharding import Mesh
from graphshard.sharding.size import Size, divide, product

_AXES = ("dp", "cp", "tp")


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
    job, _ = load_job(source, mesh=dict.fromkeys(_AXES, 2), rules=rules)
    run_passes_before(job, Annotate)
    graph = job.program.graph
    structure, torch = Structure(graph, job.sites, job.dimensions), TorchNames.of(graph)
    paths: defaultdict[str, dict[str, Parameter]] = defaultdict(dict)
    for path, parameters in torch.parameters.items():
        for parameter in parameters:
            paths[parameter.weight][path] = parameter
    weights = {
        value: _weight(value, paths[name])
        for value in graph.initializers.values()
        if (name := value.meta.get(PART_OF, value.name)) in job.original_names
        and (paths[name] or len(shape_of(value) or ()) > 1 or weight_bytes(value) >= 1024)
    }
    order = {module: at for at, module in enumerate(torch.modules)}
    missing = Counter((op_name(site.node), site.reason) for site in job.sites if site.reason)
    return Inspection(
        [_tensor(value) for value in graph.inputs if value.name in job.original_names],
        [_tensor(value) for value in graph.outputs],
        job.weight_bytes,
        _dimensions(structure, weights),
        sorted(weights.values(), key=lambda weight: order.get(weight.module or "", -1)),
        list(torch.modules),
        [MissingRule(op, count, reason) for (op, reason), count in missing.most_common()],
    )


def _plain(size: Size) -> int | str:
    return size if isinstance(size, int) else str(size)


def _tensor(value: ir.Value) -> TensorInfo:
    shape = shape_of(value)
    dtype = None if value.dtype is None else value.dtype.name.lower()
    return TensorInfo(value.name or "", dtype, None if shape is None else list(map(_plain, shape)))


def _weight(value: ir.Value, paths: Mapping[str, Parameter]) -> WeightInfo:
    tensor, first = _tensor(value), next(iter(paths), None)
    shape = tensor.shape or []
    return WeightInfo(
        value.meta.get(PART_OF, tensor.name),
        tensor.dtype,
        shape,
        weight_bytes(value),
        list(paths),
        first and owner(first),
        [shape[dim] for dim in paths[first].dims] if first else shape,
    )


def _dimensions(
    structure: Structure, weights: Mapping[ir.Value, WeightInfo]
) -> list[DimensionInfo]:
    """Those that a strategy splits, and all others that the inputs or the weights have."""
    axes = {factor: axis for axis in reversed(_AXES) for factor in _split_by(structure, axis)}
    shown = *structure.graph.inputs, *weights
    held = (f for value in shown for factors in structure.dimensions.of(value) for f in factors)
    of_heads = set(heads(structure, 2))
    groups: defaultdict[tuple[str, Size, str | None], list[Dimension]] = defaultdict(list)
    for factor in dict.fromkeys([*axes, *held]):
        kind = _kind(structure, factor, axes.get(factor), factor in of_heads)
        groups[kind, factor.size, axes.get(factor)].append(factor)

    def example(factor: Dimension) -> str:
        value = min(factor.holders, key=lambda v: (not v.is_graph_input(), -weight_bytes(v)))
        return [*(weights[value].paths if value in weights else ()), value.name or ""][0]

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
    wishes = Wishes(Mesh({axis: 2}))
    seed_strategies(Plan(wishes.mesh), structure, wishes)
    for value, spec in wishes.specs.items():
        for split in spec.splits:
            factors = structure.dimensions.of(value)[split.dim]
            for at, factor in enumerate(factors):
                inside = divide(product(each.size for each in factors[:at]), split.outer)
                if inside is not None and divide(split.units, inside) not in (None, 1):
                    yield factor


def _kind(structure: Structure, factor: Dimension, axis: str | None, is_heads: bool) -> str:
    if axis == "tp":
        usage = structure.usage[factor]
        is_width = usage.contracted_at and not usage.tables
        return "heads" if is_heads else "width" if is_width else "vocabulary"
    return {"dp": "batch", "cp": "tokens"}.get(axis or "", "whole" if factor.whole else "other")
