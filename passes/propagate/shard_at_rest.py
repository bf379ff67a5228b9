"""Under `fsdp`, store each weight in finer shards than its uses need.

    w: [4, 16:tp]                        →     w: [4:fsdp, 16:tp]

No layout changes, so `insert_reshards` gathers the weight again for each use.
"""

from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import Layouts
from graphshard.plan.constraints import Constraints
from graphshard.strategies.fully_sharded import spec_at_rest


class ShardAtRest(Pass):
    name = "shard_at_rest"
    requires = GraphState.LAID_OUT

    constraints: Constraints
    layouts: Layouts

    def run(self) -> None:
        for weight in self.graph.initializers.values():
            spec = self.layouts.spec(weight)
            if (finer := spec_at_rest(weight, spec, self.constraints)) != spec:
                self.layouts.specs[weight] = self.constraints.at_rest[weight] = finer
