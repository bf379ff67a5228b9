"""Cutting a tensor into its shards, and putting them together again."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from graphshard.runtime.comm.collectives import all_gather
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Array
from graphshard.sharding import ShardingSpec
from graphshard.sharding.size import evaluate, static, substitute


def split_axes(spec: ShardingSpec | None) -> list[str]:
    return [axis for axis in spec.mesh if axis in spec.axes] if spec else []


def holders(spec: ShardingSpec, rank: int = 0) -> tuple[int, ...]:
    """Ranks that hold each shard once between them, `rank` among them."""
    return spec.mesh.group(rank, split_axes(spec))


def concrete(spec: ShardingSpec, sizes: Mapping[str, int], shape: tuple[int, ...]) -> ShardingSpec:
    """The spec of a tensor of `shape`, in a run whose symbols have `sizes`."""
    return _concrete(spec, tuple(sizes.items()), shape)


def own_shard(spec: ShardingSpec, sizes: Mapping[str, int], whole: Array, rank: int) -> Array:
    if whole.size:
        return np.ascontiguousarray(concrete(spec, sizes, whole.shape).shard(whole, rank))
    shape = list(whole.shape)  # the factors of an empty dimension cannot be told from numbers
    for split in spec.splits:
        shape[split.dim] = evaluate(spec.local_shape(rank)[split.dim], sizes, 0)
    return np.empty(shape, whole.dtype)


def gather_whole(rank: Rank, spec: ShardingSpec, own: Array) -> Array:
    """All ranks that hold a shard call this together. The spec's sizes are numbers."""
    members, group = holders(spec, rank.number), rank.group(split_axes(spec))
    if 0 in spec.shape:
        return np.empty(static(spec.shape), own.dtype)
    shapes = [static(spec.local_shape(member)) for member in members]
    match spec.ordered_splits:
        case [split] if split.outer == 1:
            lengths = [shape[split.dim] for shape in shapes]
            return np.asarray(all_gather(group, own, lengths, dim=split.dim)[0])
    counts = list(map(math.prod, shapes))
    (flat,) = all_gather(group, own.ravel(), counts, dim=0)
    whole = np.empty(static(spec.shape), own.dtype)
    for member, shard in zip(members, np.split(flat, np.cumsum(counts)[:-1]), strict=True):
        if shard.size:
            view, box = spec.window(member)
            place = whole.reshape(view)[box or ...]
            place[...] = shard.reshape(place.shape)
    return whole


@lru_cache(1024)
def _concrete(
    spec: ShardingSpec, bound: tuple[tuple[str, int], ...], shape: tuple[int, ...]
) -> ShardingSpec:
    sizes = dict(bound)
    splits = frozenset(
        s._replace(outer=substitute(s.outer, sizes), units=substitute(s.units, sizes))
        for s in spec.splits
    )
    return replace(spec, shape=shape, splits=splits)
