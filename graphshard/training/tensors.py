"""The tensors that one rank holds between steps: shards of weights and of optimizer state."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from graphshard.format.stages import Stages, includes, on_stage
from graphshard.runtime.channel import broadcast
from graphshard.runtime.collectives import all_gather
from graphshard.runtime.rank import Rank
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
        self.rank.group(_axes(self.specs[key]))
        own = self._gather(key) if self.rank.stage == stages[0] else None
        whole: Array = broadcast(self.rank, stages[0], own)
        return whole

    def _gather(self, key: str) -> Array:
        spec, own = self.specs[key], to_host(self[key])
        if not spec.splits:
            return own.copy()
        members = holders(spec, self.rank.number)
        counts = [math.prod(local_shape(spec, member)) for member in members]
        (flat,) = all_gather(self.rank.group(_axes(spec)), own.ravel(), counts, dim=0)
        shards = dict(zip(members, np.split(flat, np.cumsum(counts)[:-1]), strict=True))
        return assemble(spec, members, shards.__getitem__, own.dtype)


def holders(spec: ShardingSpec, rank: int = 0) -> tuple[int, ...]:
    """Ranks that hold each shard once between them, `rank` among them."""
    return spec.mesh.group(rank, _axes(spec))


def local_shape(spec: ShardingSpec, rank: int) -> tuple[int, ...]:
    return tuple(int(str(size)) for size in spec.local_shape(rank))


def assemble(
    spec: ShardingSpec, ranks: tuple[int, ...], shard_of: Callable[[int], Array], dtype: np.dtype
) -> Array:
    whole = np.empty([int(str(size)) for size in spec.shape], dtype)
    for rank in ranks:
        view, box = spec.window(rank)
        factored = whole.reshape(view)
        factored[box] = shard_of(rank).reshape(factored[box].shape)
    return whole


def _axes(spec: ShardingSpec) -> list[str]:
    return [axis for axis in spec.mesh if axis in spec.axes]
