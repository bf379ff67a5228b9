"""A graph that has been through the passes, and the parts of its price."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx

from graphshard.analysis.structure import Structure
from graphshard.format.kv_cache import find_caches
from graphshard.format.manifest import Manifest
from graphshard.format.stages import includes
from graphshard.passes.finish import finish
from graphshard.passes.manager import PassManager
from graphshard.planner.costs import Costs
from graphshard.planner.ranks import ByRank, RankSizes, same
from graphshard.planner.stage import Stage, lower_stages
from graphshard.planner.subject import StepSettings, WeightUpdate
from graphshard.planner.work import Work
from graphshard.runtime.execute.streaming import Stream
from graphshard.sharding import Mesh, ShardingSpec, reshard_steps
from graphshard.sharding.size import DEFAULT_SIZE, product, symbols
from graphshard.strategies.data_parallel import find_batch

_FIRST_RANK = Mesh("x=1")  # under it every coordinate counts as 0


class Batching(NamedTuple):
    """How many rows a run takes, and in how many micro-batches."""

    rows: int
    parts: int

    @property
    def part_rows(self) -> int:
        return -(-self.rows // self.parts)


class Closing(NamedTuple):
    """What training adds, once a step and for each stage."""

    work: Work
    gradients: ByRank
    state: ByRank
    bucket: ByRank  # the most that is on its way at once


@dataclass
class Priceable:
    graph: onnx.GraphProto
    manifest: Manifest
    given: dict[str, int]  # the symbols whose size the user gave
    batch: str | None
    step: StepSettings | None
    updates: list[WeightUpdate]
    accelerated: bool

    @classmethod
    def of(
        cls, manager: PassManager, batch: str | None, step: StepSettings | None, accelerated: bool
    ) -> "Priceable":
        proto, manifest = finish(manager)
        lengths = manager.context.plan.input_sizes
        given = {name: lengths[at] for name, at in manifest.symbols.items() if at in lengths}
        updates = list(step.updates(manager)) if step else []
        return cls(proto.graph, manifest, given, batch, step, updates, accelerated)

    @cached_property
    def stages(self) -> list[Stage]:
        training = self.step is not None
        return lower_stages(
            self.graph, self.manifest, training=training, accelerated=self.accelerated
        )

    @cached_property
    def caches(self) -> set[str]:
        """The inputs and outputs that count as kept on the ranks."""
        ends = (
            [end.name for end in side] for side in (self.manifest.inputs, self.manifest.outputs)
        )
        return {name for pair in find_caches(*ends).items() for name in pair if name}

    def resident(self, batching: Batching) -> Batching:
        """The batching that takes most memory: a run that keeps a cache is not cut up."""
        return Batching(batching.rows, 1) if self.caches and not self.step else batching

    @property
    def sizes(self) -> dict[str, int]:
        return dict.fromkeys(self.manifest.symbols, DEFAULT_SIZE) | self.given

    def batching(self, mesh: Mesh, objective: str) -> Batching:
        """For throughput, the batch is rounded up so that no replica idles."""
        rows = self.sizes.get(self.batch or "", self._fixed_rows())
        if self.step:
            return Batching(rows, max(1, min(self.step.micro_batches, rows)) if self.batch else 1)
        if objective == "throughput" and self.batch:
            rows += -rows % mesh.group_size(mesh.keys() & {"dp", "depth"})
        if not self.manifest.batch or mesh.get("pp", 1) == 1:
            return Batching(rows, 1)
        ends = [
            replace(e, spec=e.spec and replace(e.spec, mesh=mesh)) for e in self.manifest.inputs
        ]
        stream = Stream(replace(self.manifest, mesh=mesh, inputs=ends))
        return Batching(rows, stream.count(self.sizes | {self.manifest.batch: rows}))

    def _fixed_rows(self) -> int:
        leading = (size for end in self.manifest.inputs if end.spec for size in end.spec.shape[:1])
        return rows if isinstance(rows := next(leading, 1), int) else 1

    def costs(
        self,
        rows: Sequence[int],
        more: Mapping[str, Sequence[int]] | None = None,
        mesh: Mesh = _FIRST_RANK,
    ) -> Costs:
        """With a batch of `rows`, and `more` symbols. Each has a column for every mesh."""
        varying = dict(more or {}) | ({self.batch: rows} if self.batch else {})
        graphs = [self.graph, *(stage.graph for stage in self.stages)]
        return Costs(graphs, self.manifest, RankSizes(mesh, self.sizes | varying))

    def closing(self, costs: Costs, stage: int = 0) -> Closing:
        work, gradients, updated = Work(), same(0), same(0)
        largest = same(self.step.bucket_bytes if self.step else 0)
        for dtype, resting, gradient, updating, stages in self.updates:
            if not includes(stages, stage):
                continue
            gradients = gradients + costs.shard_bytes(dtype, self.on_mesh(gradient))
            updated = updated + costs.shard_bytes(dtype, self.on_mesh(updating))
            for step in (*reshard_steps(gradient, updating), *reshard_steps(updating, resting)):
                kind = step.op, step.axes
                work.messages[kind] = 1  # weights travel in buckets
                size = costs.shard_bytes(dtype, self.on_mesh(step.source))
                work.sent[kind], largest = work.sent[kind] + size, np.maximum(largest, size)
        copies = self.step.state_copies if self.step else 0
        # The optimizer reads the gradient, and reads and writes the weight and its state.
        work.traffic = updated * (3 + 2 * copies)
        bucket = np.minimum(largest, sum(work.sent.values(), same(0)))
        return Closing(work, gradients, updated * copies, bucket)

    def stays_full(self, objective: str) -> bool:
        """Whether a pipeline is priced as if more rows kept coming."""
        return objective == "throughput" and bool(self.manifest.batch) and not self.step

    def on_mesh(self, spec: ShardingSpec) -> ShardingSpec:
        return replace(spec, mesh=self.manifest.mesh)


def batch_symbol(structure: Structure) -> str | None:
    size = product(factor.size for factor in find_batch(structure))
    return str(size) if symbols(size) == {str(size)} else None
