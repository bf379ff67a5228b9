"""What the planner needs to know of a model, for inference or for training."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from graphshard.format.stages import Stages
from graphshard.graph.program import Program
from graphshard.passes.context import Context
from graphshard.passes.manager import PassManager
from graphshard.passes.pipeline import PASSES
from graphshard.passes.propagate.trace_causes import TraceCauses
from graphshard.plan.syntax import Plan
from graphshard.sharding import ShardingSpec
from graphshard.strategies.table import planned_axes


class WeightUpdate(NamedTuple):
    """A trained weight: how it rests, how its gradient is made, and how it is updated."""

    dtype: int
    resting: ShardingSpec
    gradient: ShardingSpec
    updating: ShardingSpec
    stages: Stages


@dataclass(frozen=True)
class StepSettings:
    """How a training step goes."""

    micro_batches: int
    state_copies: int  # of each trained weight, in the optimizer
    bucket_bytes: int  # so many of the gradients are reduced at a time, or else a single one
    updates: Callable[[PassManager], Iterable[WeightUpdate]]


@dataclass(frozen=True)
class Subject:
    model: ir.Model
    start: Callable[[Plan], PassManager]  # on a copy of the model
    step: StepSettings | None = None

    @classmethod
    def for_inference(cls, model: ir.Model) -> "Subject":
        passes = [each for each in PASSES if each is not TraceCauses]
        return cls(model, lambda plan: PassManager(passes, Context(Program(model.clone()), plan)))

    @property
    def strategies(self) -> tuple[str, ...]:
        return planned_axes(training=self.step is not None)
