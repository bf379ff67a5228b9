"""Putting the shards of a tensor of static shape together again."""

import math
from collections.abc import Callable

import numpy as np

from graphshard.runtime.collectives import all_gather
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Array
from graphshard.sharding import ShardingSpec
from graphshard.sharding.size import static


def split_axes(spec: ShardingSpec | None) -> list[str]:
    return [axis for axis in spec.mesh if axis in spec.axes] if spec else []


def holders(spec: ShardingSpec, rank: int = 0) -> tuple[int, ...]:
    """Ranks that hold each shard once between them, `rank` among them."""
    return spec.mesh.group(rank, split_axes(spec))


def assemble(
    spec: ShardingSpec, ranks: tuple[int, ...], shard_of: Callable[[int], Array], dtype: np.dtype
) -> Array:
    whole = np.empty(static(spec.shape), dtype)
    for rank in ranks:
        if (shard := shard_of(rank)).size:
            view, box = spec.window(rank)
            place = whole.reshape(view)[box or ...]
            place[...] = shard.reshape(place.shape)
    return whole


def gather_whole(rank: Rank, spec: ShardingSpec, own: Array) -> Array:
    """All ranks that hold a shard call this together."""
    members = holders(spec, rank.number)
    counts = [math.prod(static(spec.local_shape(member))) for member in members]
    (flat,) = all_gather(rank.group(split_axes(spec)), own.ravel(), counts, dim=0)
    shards = dict(zip(members, np.split(flat, np.cumsum(counts)[:-1]), strict=True))
    return assemble(spec, members, shards.__getitem__, own.dtype)
