"""Say in which form weights, gradients and running statistics stay on the ranks.

    --zero          weight        gradient                  optimizer state
    1               [4, 8]        [4, 8] partial over fsdp  [4:fsdp, 8]
    2               [4, 8]        [4:fsdp, 8]               [4:fsdp, 8]
    3               [4:fsdp, 8]   [4:fsdp, 8]               [4:fsdp, 8]

Along other axes, a gradient stays as partial as it is made.
"""

import onnx_ir as ir

from graphshard.passes.context import GraphState, Pass
from graphshard.passes.propagate.shard_at_rest import ShardAtRest
from graphshard.passes.results import Layouts
from graphshard.passes.training.results import (
    BackwardPass,
    RunningStatistics,
    TrainingSetup,
    UpdateSpecs,
)
from graphshard.plan.constraints import Constraints
from graphshard.rules.op_sharding import Slot
from graphshard.sharding import ShardingSpec
from graphshard.strategies.fully_sharded import spec_at_rest


class KeepOnRanks(Pass):
    name = "keep_on_ranks"
    requires = GraphState.LAID_OUT

    setup: TrainingSetup
    statistics: RunningStatistics
    backward: BackwardPass
    constraints: Constraints
    layouts: Layouts

    def run(self) -> UpdateSpecs:
        trained = self.backward.trained
        updating = {w: spec_at_rest(w, self.layouts.spec(w), self.constraints) for w in trained}
        if self.setup.zero == 3:
            ShardAtRest(self.context, self.constraints, self.layouts).run()
        self._adopt_stored_specs()
        for weight in trained:
            spec = updating[weight] if self.setup.zero > 1 else self.layouts.spec(weight)
            self._keep(self.backward.gradients[weight], spec, may_be_partial=True)
        for statistic, new in self.statistics.updated.items():
            self._keep(new, self.layouts.spec(statistic), may_be_partial=False)
        return UpdateSpecs(updating)

    def _adopt_stored_specs(self) -> None:
        for name, weight in self.graph.initializers.items():
            if name in self.setup.stored_specs:
                self.context.resident.add(name)
                if self.setup.stored_specs[name] != self.layouts.spec(weight):
                    self.layouts.specs[weight] = self.constraints.at_rest[weight] = (
                        self.setup.stored_specs[name]
                    )

    def _keep(self, output: ir.Value, spec: ShardingSpec, *, may_be_partial: bool) -> None:
        """`output` comes from an Identity, so any spec that it reads is the one that it gives."""
        end = output.producer()
        assert end is not None
        made = self.layouts.spec(Slot(end, 0).value)
        if may_be_partial and made.reduction == "sum":
            spec = spec.as_partial(made.partial - spec.axes)
        self.layouts.needs[Slot(end, 0)] = self.layouts.specs[output] = spec
        self.context.resident.add(output.name or "")
