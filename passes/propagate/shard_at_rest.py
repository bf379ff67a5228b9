"""Under `fsdp`, store each weight in finer shards than its uses need.

    w: [4, 16:tp]                        →     w: [4:fsdp, 16:tp]

No layout changes, so `insert_reshards` gathers the weight again for each use.
"""

from graphshard.passes.context import Pass
from graphshard.strategies.fully_sharded import spec_at_rest


class ShardAtRest(Pass):
    name = "shard_at_rest"

    def run(self) -> None:
        job = self.job
        for weight in self.graph.initializers.values():
            if (finer := spec_at_rest(weight, job.spec(weight), job.constraints)) != job.spec(
                weight
            ):
                job.specs[weight] = job.constraints.at_rest[weight] = finer
