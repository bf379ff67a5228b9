"""The tensors that one rank holds between steps: shards of weights and of optimizer state."""

from collections.abc import Sequence

import numpy as np

from graphshard.format.stages import Stages, includes, on_stage
from graphshard.runtime.channel import broadcast
from graphshard.runtime.rank import Rank
from graphshard.runtime.shards import gather_whole, holders, split_axes
from graphshard.runtime.values import Array, Value, to_host
from graphshard.sharding import ShardingSpec


class Tensors(dict[str, Value]):
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        # These two know of every key, also those that only other pipeline stages hold.
        self.specs: dict[str, ShardingSpec] = {}
        self.stages: dict[str, Stages] = {}

    def put(self, key: str, spec: ShardingSpec, stages: Sequence[int], shard: Array) -> None:
        self.specs[key], self.stages[key] = spec, tuple(stages)
        if includes(stages, self.rank.stage):
            self[key] = np.array(shard, order="C")

    def writers(self, key: str) -> tuple[int, ...]:
        """The first ranks that hold each shard once between them."""
        first = on_stage(self.rank.mesh, 0, min(self.stages[key], default=0))
        return holders(self.specs[key], first)

    def whole(self, key: str) -> Array:
        """All ranks call this together."""
        if not (stages := self.stages[key]):
            return self._gather(key)
        self.rank.group(split_axes(self.specs[key]))
        own = self._gather(key) if self.rank.stage == stages[0] else None
        whole: Array = broadcast(self.rank, stages[0], own)
        return whole

    def _gather(self, key: str) -> Array:
        spec, own = self.specs[key], to_host(self[key])
        return gather_whole(self.rank, spec, own) if spec.splits else own.copy()
