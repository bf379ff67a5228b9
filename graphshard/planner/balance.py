"""A quick guess at how evenly a model cuts into pipeline stages."""

import itertools
from collections import Counter
from functools import cache

import numpy as np
import onnx_ir as ir

from graphshard.analysis.structure import Structure, weight_bytes
from graphshard.analysis.trunk import Trunk
from graphshard.passes.propagate.assign_stages import MAX_STAGES
from graphshard.passes.results import Original, TypicalSizes
from graphshard.sharding import Mesh, ShardingSpec


class Balance:
    def __init__(
        self, structure: Structure, mesh: Mesh, original: Original, sizes: TypicalSizes
    ) -> None:
        trunk = Trunk(structure.graph, structure.op_shardings, original.names, set())
        #: The most stages that the model can be cut into.
        self.most = max(1, min(len(trunk.named), MAX_STAGES))
        behind, first = structure.weight_behind, mesh.coordinates(0)
        self._reads: list[set[ir.Value]] = []
        work = [0]
        for node in trunk.nodes:
            op_shardings = trunk.op_shardings.get(node, [])
            products = (sharding for sharding in op_shardings if sharding.rule.flops)
            flops = sum(s.flops(ShardingSpec(mesh, tuple(s.sizes)), first) for s in products)
            work.append(1 + sizes.of(flops))
            operands = (port.value for sharding in op_shardings for port in sharding.operands)
            self._reads.append({behind[value] for value in operands if value in behind})
        uses = Counter(weight for read in self._reads for weight in read)
        held = [0, *(sum(weight_bytes(w) / uses[w] for w in read) for read in self._reads)]
        self._total = original.weight_bytes or 1
        # The shares that come before each node.
        self._work = np.cumsum(np.array(work, float)) / (sum(work) or 1)
        self._progress = self._work + np.cumsum(held) / self._total
        self.shares = cache(self._shares)

    def _shares(self, stages: int) -> tuple[float, float]:
        """The largest share of the work on any stage, and of the weights."""
        if stages == 1 or not self._reads:
            return 1, 1
        halfway = (self._progress[:-1] + self._progress[1:]) / 2
        cuts = np.searchsorted(halfway, np.linspace(0, self._progress[-1], stages + 1))
        held = (set().union(*self._reads[a:b]) for a, b in itertools.pairwise(cuts))
        fullest = max(sum(map(weight_bytes, weights)) for weights in held)
        return float(np.diff(self._work[cuts]).max()), fullest / self._total
