"""What passes hand on to later ones, in the order in which they make it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from graphshard.analysis.dimensions import Dimensions
from graphshard.analysis.structure import Structure
from graphshard.format.manifest import Boundary, Fallback
from graphshard.format.stages import Stages
from graphshard.graph.facts import element_bytes
from graphshard.graph.program import replace_value
from graphshard.rules.op_sharding import OpSharding, Slot, shardable_shape
from graphshard.sharding import Mesh, ShardingSpec
from graphshard.sharding.size import DEFAULT_SIZE, Size, evaluate, product


@dataclass(frozen=True)
class Original:
    """The model as the user knows it."""

    names: dict[str, None]  # of its values, in order
    weight_bytes: int


@dataclass(frozen=True)
class BoundRules:
    op_shardings: list[OpSharding]
    dimensions: Dimensions

    def structure(self, graph: ir.Graph, sizes: Mapping[str, int] | None = None) -> Structure:
        return Structure(graph, self.op_shardings, self.dimensions, sizes)


@dataclass(frozen=True)
class TypicalSizes:
    """For comparing costs. The sharded model serves any sizes."""

    given: Mapping[str, int]  # by symbol

    def of(self, size: Size) -> int:
        return evaluate(size, self.given, DEFAULT_SIZE)

    def bytes(self, value: ir.Value) -> float:
        return self.of(product(shardable_shape(value) or ())) * element_bytes(value)


@dataclass(frozen=True)
class Staging:
    """What a pipeline needs beside the phases that its nodes carry."""

    count: int
    # Until `connect_stages`, only the weights that the plan puts on every stage.
    weights: Mapping[ir.Value, Stages] = field(default_factory=dict)
    # The symbol along which inputs may be cut into micro-batches.
    batch: str | None = None

    def holders(self, weight: ir.Value) -> Stages:
        """The stages that hold a weight, unless all do."""
        stages = self.weights.get(weight, ())
        return stages if len(stages) < self.count else ()


@dataclass(frozen=True)
class Layouts:
    """How each op's work is split, how each value is made or stored, and how each use needs it.

    Sizes stay global here. A pass that adds a split value adds its spec.
    """

    mesh: Mesh
    ops: dict[OpSharding, ShardingSpec] = field(default_factory=dict)
    specs: dict[ir.Value, ShardingSpec] = field(default_factory=dict)
    needs: dict[Slot, ShardingSpec] = field(default_factory=dict)
    fallbacks: list[Fallback] = field(default_factory=list)

    def spec(self, value: ir.Value) -> ShardingSpec:
        return self.specs.get(value) or ShardingSpec(self.mesh, shardable_shape(value) or ())

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Put `new` in the place of `old`, spec and all."""
        replace_value(old, new)
        if old in self.specs:
            self.specs[new] = self.specs.pop(old)


@dataclass(frozen=True)
class ModelBoundaries:
    inputs: list[Boundary]
    outputs: list[Boundary]


@dataclass(frozen=True)
class Flops:
    total: Size  # of the unsharded model
