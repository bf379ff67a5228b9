"""A quick guess at how evenly a model cuts into pipeline stages."""

import numpy as np

from graphshard.input_sizes import DEFAULT_SIZE
from graphshard.passes.assign_stages import MAX_STAGES
from graphshard.passes.job import Job
from graphshard.plan.structure import Structure, weight_bytes
from graphshard.plan.trunk import Trunk
from graphshard.sharding import ShardingSpec
from graphshard.sharding.size import evaluate


class Balance:
    def __init__(self, job: Job, structure: Structure) -> None:
        trunk = Trunk(structure.graph, job.sites, job.original_names, set())
        #: The most stages that the model can be cut into.
        self.most = max(1, min(len(trunk.named), MAX_STAGES))
        behind, first = structure.weight_behind, job.mesh.coordinates(0)
        loads = [(0.0, 0.0)]
        for node in trunk.nodes:
            sites = trunk.sites.get(node, [])
            products = (site for site in sites if site.rule.flops)
            flops = sum(s.flops(ShardingSpec(job.mesh, tuple(s.sizes)), first) for s in products)
            read = {behind[p.value] for site in sites for p in site.operands if p.value in behind}
            work = 1 + evaluate(flops, job.typical_sizes, DEFAULT_SIZE)
            loads.append((work, sum(map(weight_bytes, read))))
        # The shares of the work and of the weights before each node. A tied weight counts twice.
        self._before = np.cumsum(np.array(loads, float), 0)
        self._before /= self._before[-1, 0] or 1, job.weight_bytes or 1

    def shares(self, stages: int) -> tuple[float, float]:
        """The largest share of the work on any stage, and of the weights."""
        if stages == 1 or len(self._before) == 1:
            return 1, 1
        progress = self._before.sum(1)
        halfway = (progress[:-1] + progress[1:]) / 2
        cuts = np.searchsorted(halfway, np.linspace(0, progress[-1], stages + 1))
        work, weights = np.diff(self._before[cuts], axis=0).max(0).tolist()
        return work, min(weights, 1)
