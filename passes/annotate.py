"""Turn the plan into wishes: first the strategies' seeds, then the entries, which outrank them.

--mesh x=2 --shard wq=_,x            →     wq: [768, (12:x)(64)]
"""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.passes.job import Pass
from graphshard.plan.dimensions import Dimension
from graphshard.plan.names import resolve
from graphshard.plan.strategies import seed_strategies
from graphshard.plan.structure import Structure
from graphshard.sharding import ShardingSpec
from graphshard.sharding.size import Size, product


class Annotate(Pass):
    name = "annotate"

    def run(self) -> None:
        job = self.job
        seed_strategies(job.plan, Structure(self.graph, job.sites, job.dimensions), job.wishes)
        requests = resolve(job.plan, self.graph, job.original_names, job.warnings.append)
        for value, request in requests.items():
            job.wishes.pin(value, self._spec(value, request.axes))

    def _spec(self, value: ir.Value, axes: Sequence[tuple[str, ...]]) -> ShardingSpec:
        seeded, spec = self.job.wishes.of(value), self.job.spec(value)
        table = self.job.dimensions.of(value)
        for dim, wanted in enumerate(axes):
            agreed = [split for split in seeded.ordered_splits if split.dim == dim]
            if tuple(split.axis for split in agreed) == wanted:
                spec = spec.merging(agreed)
            else:
                outer, units = _units(table[dim] if table else [])
                spec = spec.split(dim, wanted, outer=outer, units=units)
        return spec


def _units(factors: Sequence[Dimension]) -> tuple[Size, Size | None]:
    """What lies outside the outermost factor that no op needs whole, and that factor's size."""
    usable = [at for at, factor in enumerate(factors) if not factor.whole]
    if not usable:
        return 1, None
    # The parts of a packed tensor are picked one by one, so the factor after them serves better.
    at = next((at for at in usable if not factors[at].crossed), usable[0])
    return product(factor.size for factor in factors[:at]), factors[at].size
