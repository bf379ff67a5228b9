"""Putting the shards of a tensor of static shape together again."""

import math

import numpy as np

from graphshard.runtime.comm.collectives import all_gather
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Array
from graphshard.sharding import ShardingSpec
from graphshard.sharding.size import static


def split_axes(spec: ShardingSpec | None) -> list[str]:
    return [axis for axis in spec.mesh if axis in spec.axes] if spec else []


def holders(spec: ShardingSpec, rank: int = 0) -> tuple[int, ...]:
    """Ranks that hold each shard once between them, `rank` among them."""
    return spec.mesh.group(rank, split_axes(spec))


def gather_whole(rank: Rank, spec: ShardingSpec, own: Array) -> Array:
    """All ranks that hold a shard call this together."""
    members = holders(spec, rank.number)
    counts = [math.prod(static(spec.local_shape(member))) for member in members]
    (flat,) = all_gather(rank.group(split_axes(spec)), own.ravel(), counts, dim=0)
    whole = np.empty(static(spec.shape), own.dtype)
    for member, shard in zip(members, np.split(flat, np.cumsum(counts)[:-1]), strict=True):
        if shard.size:
            view, box = spec.window(member)
            place = whole.reshape(view)[box or ...]
            place[...] = shard.reshape(place.shape)
    return whole
