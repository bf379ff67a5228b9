"""Say in which form weights, gradients and running statistics stay on the ranks.

    --zero          weight        gradient                  optimizer state
    1               [4, 8]        [4, 8] partial over fsdp  [4:fsdp, 8]
    2               [4, 8]        [4:fsdp, 8]               [4:fsdp, 8]
    3               [4:fsdp, 8]   [4:fsdp, 8]               [4:fsdp, 8]

Along other axes, a gradient stays as partial as it is made.
"""

import onnx_ir as ir

from graphshard.passes.propagate.shard_at_rest import ShardAtRest
from graphshard.passes.training.context import TrainingPass
from graphshard.rules.op_sharding import Slot
from graphshard.sharding import ShardingSpec
from graphshard.strategies.fully_sharded import spec_at_rest


class KeepOnRanks(TrainingPass):
    name = "keep_on_ranks"

    def run(self) -> None:
        job = self.job
        for weight in job.trained:
            job.update_specs[weight] = spec_at_rest(weight, job.spec(weight), job.constraints)
        if job.zero == 3:
            ShardAtRest(job).run()
        self._adopt_stored_specs()
        for weight in job.trained:
            spec = job.update_specs[weight] if job.zero > 1 else job.spec(weight)
            self._keep(job.gradients[weight], spec, may_be_partial=True)
        for statistic, new in job.statistics.items():
            self._keep(new, job.spec(statistic), may_be_partial=False)

    def _adopt_stored_specs(self) -> None:
        job = self.job
        for name, weight in self.graph.initializers.items():
            if name in job.stored_specs:
                job.resident.add(name)
                if job.stored_specs[name] != job.spec(weight):
                    job.specs[weight] = job.constraints.at_rest[weight] = job.stored_specs[name]

    def _keep(self, output: ir.Value, spec: ShardingSpec, *, may_be_partial: bool) -> None:
        """`output` comes from an Identity, so any spec that it reads is the one that it gives."""
        job, end = self.job, output.producer()
        assert end is not None
        made = job.spec(Slot(end, 0).value)
        if may_be_partial and made.reduction == "sum":
            spec = spec.as_partial(made.partial - spec.axes)
        job.needs[Slot(end, 0)] = job.specs[output] = spec
        job.resident.add(output.name or "")
