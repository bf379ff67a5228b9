"""What the passes of one rewrite share."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import onnx_ir as ir

from graphshard.analysis.dimensions import Dimensions
from graphshard.format.manifest import Boundary, Fallback
from graphshard.format.stages import Stages, stage_count
from graphshard.garbage import paused_collection
from graphshard.graph.facts import element_bytes, values
from graphshard.graph.program import Program, replace_value
from graphshard.plan.constraints import Constraints
from graphshard.plan.syntax import Plan
from graphshard.rules.op_sharding import OpSharding, Slot, shardable_shape
from graphshard.sharding import ShardingSpec
from graphshard.sharding.size import Size, evaluate, product

TYPICAL_SIZE = 32  # what a dynamic size counts as when costs are compared, unless it is given


@dataclass
class Job:
    program: Program
    plan: Plan
    # The sizes of symbols, for comparing costs. The result serves any sizes.
    typical_sizes: Mapping[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # The names of the weights that change between runs, and of the outputs that stay on the ranks
    # as they are made, sharded or partial.
    resident: set[str] = field(default_factory=set)

    # From canonicalize.
    weight_bytes: int = 0
    # From find_dimensions.
    op_shardings: list[OpSharding] = field(default_factory=list)
    dimensions: Dimensions = field(default_factory=lambda: Dimensions([]))
    # From assign_stages: the symbol along which inputs may be cut into micro-batches.
    batch: str | None = None
    # From choose_layouts: how each op's work is split, how each value is made or stored, and
    # how each use needs it. Sizes stay global here.
    layouts: dict[OpSharding, ShardingSpec] = field(default_factory=dict)
    specs: dict[ir.Value, ShardingSpec] = field(default_factory=dict)
    needs: dict[Slot, ShardingSpec] = field(default_factory=dict)
    fallbacks: list[Fallback] = field(default_factory=list)
    # From insert_reshards.
    inputs: list[Boundary] = field(default_factory=list)
    outputs: list[Boundary] = field(default_factory=list)
    # From localize.
    flops: Size = 0
    # From connect_stages.
    weight_stages: dict[ir.Value, Stages] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.mesh = self.plan.mesh
        self.constraints = Constraints(self.mesh)
        self.original_names = dict.fromkeys(v.name or "" for v in values(self.program.graph))

    def spec(self, value: ir.Value) -> ShardingSpec:
        return self.specs.get(value) or ShardingSpec(self.mesh, shardable_shape(value) or ())

    def stages(self, weight: ir.Value) -> Stages:
        """The pipeline stages that hold a weight, unless all do."""
        stages = self.weight_stages.get(weight, ())
        return stages if len(stages) < stage_count(self.mesh) else ()

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Put `new` in the place of `old`, spec and all."""
        replace_value(old, new)
        if old in self.specs:
            self.specs[new] = self.specs.pop(old)

    def typical_bytes(self, value: ir.Value) -> float:
        elements = product(shardable_shape(value) or ())
        return evaluate(elements, self.typical_sizes, TYPICAL_SIZE) * element_bytes(value)


class Pass(ir.passes.InPlacePass):
    """A pass over the model of a job."""

    name: ClassVar[str]

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, self.program, self.graph = job, job.program, job.program.graph

    @abc.abstractmethod
    def run(self) -> None: ...

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        with paused_collection():
            self.run()
        return ir.passes.PassResult(model, modified=True)
