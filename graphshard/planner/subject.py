"""What the planner needs to know of a model, for inference or for training."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from graphshard.format.stages import Stages
from graphshard.passes.context import Job, Pass
from graphshard.passes.pipeline import PASSES
from graphshard.passes.propagate.trace_causes import TraceCauses
from graphshard.plan.syntax import Plan
from graphshard.sharding import ShardingSpec


class Update(NamedTuple):
    """A trained weight: how it rests, how its gradient is made, and how it is updated."""

    dtype: int
    resting: ShardingSpec
    gradient: ShardingSpec
    updating: ShardingSpec
    stages: Stages


@dataclass(frozen=True)
class Step:
    """How a training step goes."""

    micro_batches: int
    state_copies: int  # of each trained weight, in the optimizer
    updates: Callable[[Job], Iterable[Update]]


@dataclass(frozen=True)
class Subject:
    model: ir.Model
    start: Callable[[Plan], Job]  # a new job, which `passes` complete
    passes: Sequence[type[Pass]] = tuple(each for each in PASSES if each is not TraceCauses)
    step: Step | None = None

    @property
    def strategies(self) -> tuple[str, ...]:
        return "dp", "pp", "cp", "tp", *(["fsdp"] if self.step else [])
