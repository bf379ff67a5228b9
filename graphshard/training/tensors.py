"""The tensors that one rank holds between steps: shards of weights and of optimizer state."""

import math
from collections.abc import Callable

import numpy as np

from graphshard.runtime.collectives import all_gather
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Array, Value, to_host
from graphshard.sharding import ShardingSpec


class Tensors(dict[str, Value]):
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.specs: dict[str, ShardingSpec] = {}

    def put(self, key: str, spec: ShardingSpec, shard: Array) -> None:
        self.specs[key] = spec
        self[key] = np.array(shard, order="C")

    def whole(self, key: str) -> Array:
        """All ranks call this together."""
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
