"""Turn the plan into constraints: the strategies' seeds, then the entries, which outrank them.

--mesh x=2 --shard wq=_,x            →     wq: [768, (12:x)(64)]
"""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.analysis.dimensions import Dimension
from graphshard.analysis.layers import Layers
from graphshard.analysis.structure import Structure
from graphshard.errors import InputError
from graphshard.format.causes import Why
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import BoundRules, Original, TypicalSizes
from graphshard.plan.constraints import Constraints, caused
from graphshard.plan.names import Names
from graphshard.plan.requests import AxisRequest, resolve
from graphshard.plan.syntax import Annotation
from graphshard.rules.op_sharding import OpSharding, shardable_shape
from graphshard.sharding import ShardingSpec
from graphshard.sharding.size import Size, product
from graphshard.strategies.table import purpose, seed_strategies, style_axis


class Annotate(Pass):
    name = "annotate"
    requires, ensures = GraphState.BOUND, GraphState.ANNOTATED

    original: Original
    bound: BoundRules

    def run(self) -> tuple[Constraints, TypicalSizes]:
        sizes = self._typical_sizes()
        structure = self.bound.structure(self.graph, sizes.given)
        self._requests: dict[ir.Value, AxisRequest] = {}
        if self.plan.entries or self.plan.annotations:
            self._names = Names(self.graph, self.original.names)
            layers = Layers(structure)
            self._requests = resolve(self.plan, self._names, layers, style_axis, self.warn)
        self._gather_requests(structure)
        if overridden := frozenset(filter(self._contradicts, self.constraints.topped_up)):
            self._gather_requests(structure, overridden)
        for value, spec in self._asked.items():
            self.constraints.pin(value, spec)
            self.constraints.causes |= {
                (value, split): self.constraints.asked[value] for split in spec.splits
            }
        return self.constraints, sizes

    def _gather_requests(
        self, structure: Structure, overridden: frozenset[str] = frozenset()
    ) -> None:
        self.constraints = Constraints(self.mesh, overridden=overridden)
        seed_strategies(self.plan, structure, self.constraints)
        self._note_seeds(structure)
        # The values that the plan itself asks for, and not through a strategy.
        self._asked: dict[ir.Value, ShardingSpec] = {}
        if self.plan.annotations:
            self._follow_annotations(self._names)
        for value, request in self._requests.items():
            self._ask(value, self._spec(value, request.axes), Why.ENTRY, str(request.entry))

    def _contradicts(self, axis: str) -> bool:
        """Whether the plan uses an axis otherwise than its strategy does."""
        return any(
            split.axis == axis
            for value, spec in self._asked.items()
            for split in spec.splits ^ self.constraints.of(value).splits
        )

    def _ask(self, value: ir.Value, spec: ShardingSpec, why: Why, detail: str = "") -> None:
        self._asked[value] = spec
        self.constraints.asked[value] = caused(why, value, detail=detail)

    def _note_seeds(self, structure: Structure) -> None:
        constraints = self.constraints
        for value, spec in constraints.specs.items():
            for split in spec.splits:
                factor = constraints.seeds.get((value, split))
                what = purpose(structure, factor, split.axis) if factor else "features"
                constraints.causes[value, split] = caused(Why.STRATEGY, value, detail=f"the {what}")

    def _typical_sizes(self) -> TypicalSizes:
        given = self.plan.input_sizes
        sizes = {
            symbol: given[value.name, dim]
            for symbol, (value, dim) in self.program.symbols.origins.items()
            if value.name and dim is not None and (value.name, dim) in given
        }
        return TypicalSizes(sizes)

    def _spec(self, value: ir.Value, axes: Sequence[tuple[str, ...]]) -> ShardingSpec:
        seeded, spec = (
            self.constraints.of(value),
            ShardingSpec(self.mesh, shardable_shape(value) or ()),
        )
        table = self.bound.dimensions.of(value)
        for dim, wanted in enumerate(axes):
            agreed = [split for split in seeded.ordered_splits if split.dim == dim]
            cutting = [axis for axis in wanted if self.mesh[axis] > 1]
            if [split.axis for split in agreed] == cutting:
                spec = spec.merging(agreed)
            else:
                outer, units = _units(table[dim] if table else [])
                spec = spec.split(dim, wanted, outer=outer, units=units)
        return spec

    def _follow_annotations(self, names: Names) -> None:
        """A value is pinned as its producer has it, or else its first user. Other users reshard."""
        constraints = self.constraints
        op_shardings = {sharding.node: sharding for sharding in self.bound.op_shardings}
        for annotation in sorted(self.plan.annotations, key=lambda a: a.user is not None):
            for value in filter(shardable_shape, names.values(annotation.name)):
                spec = self._annotated_spec(value, annotation)
                if value not in self._asked and (
                    annotation.pinned or spec != constraints.of(value)
                ):
                    self._ask(value, spec, Why.ANNOTATION)
                elif annotation.user in op_shardings and spec != self._asked.get(value, spec):
                    self._lay_out(op_shardings[annotation.user], value, spec)

    def _annotated_spec(self, value: ir.Value, annotation: Annotation) -> ShardingSpec:
        shape = shardable_shape(value) or ()
        if stray := [dim for dim in annotation.dims if not -len(shape) <= dim < len(shape)]:
            raise InputError(
                f"the model's annotations split axis {stray[0]} of {value.name!r}, "
                f"which has shape {list(shape)}: give a plan instead"
            )
        dims = {dim % len(shape): factors for dim, factors in annotation.dims.items()}
        # Only a dimension that is spelled out as a product says which of its factors is cut.
        spelled = {
            dim: factors
            for dim, factors in dims.items()
            if len(factors) > 1 and product(factor.size for factor in factors) == shape[dim]
        }
        axes = [
            () if dim in spelled else tuple(a for f in dims.get(dim, ()) for a in f.axes)
            for dim in range(len(shape))
        ]
        spec = self._spec(value, axes)
        for dim, factors in spelled.items():
            for at, (size, cutting) in enumerate(factors):
                outer = product(factor.size for factor in factors[:at])
                spec = spec.split(dim, cutting, outer=outer, units=size)
        return spec

    def _lay_out(self, sharding: OpSharding, value: ir.Value, spec: ShardingSpec) -> None:
        constraints = self.constraints
        for port in (port for port in sharding.operands if port.value is value):
            constraints.layouts[sharding] = constraints.layout(sharding).merging(
                sharding.allowed_splits(port, spec)
            )
        constraints.annotated.add(sharding)


def _units(factors: Sequence[Dimension]) -> tuple[Size, Size | None]:
    """What lies outside the outermost factor that no op needs whole, and that factor's size."""
    usable = [at for at, factor in enumerate(factors) if not factor.whole]
    if not usable:
        return 1, None
    # The parts of a packed tensor are picked one by one, so the factor after them serves better.
    at = next((at for at in usable if not factors[at].crossed), usable[0])
    return product(factor.size for factor in factors[:at]), factors[at].size
