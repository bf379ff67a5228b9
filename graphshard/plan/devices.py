"""Between ONNX's lists of devices and the axes of a mesh.

A *cut* is one factor's division into shards, given as the shard that each device holds.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.sharding import Mesh

Cut = tuple[int, ...]


def shard_holders(mesh: Mesh, axes: Sequence[str]) -> list[tuple[int, ...]]:
    """For each shard of a tensor that `axes` cut, outermost first, the ranks that hold it."""
    others = [axis for axis in mesh if axis not in axes]
    return [mesh.group(rank, others) for rank in mesh.group(0, axes)]


def cuts(spec: ir.ShardingSpec, devices: int) -> list[Cut]:
    """The cut of each factor of each sharded dimension, in order."""
    counts = [each.num_shards for dim in spec.sharded_dims for each in dim.simple_shardings]
    total = math.prod(counts)
    if min(counts, default=1) < 1 or devices % total:
        raise InputError(
            f"{'×'.join(map(str, counts))} shards do not fill {devices} devices evenly"
        )
    shard_of = [device % total for device in range(devices)]
    if spec.device and total > 1:
        groups = {entry.key: entry.value for entry in spec.index_to_device_group_map}
        holders = [groups.get(key, (key,)) for key in spec.device]
        if len(holders) != total:
            raise InputError(f"it lists {len(holders)} devices or groups for {total} shards")
        if sorted(itertools.chain(*holders)) != list(range(devices)):
            raise InputError(f"it does not give each of the {devices} devices exactly one shard")
        for shard, group in enumerate(holders):
            for device in group:
                shard_of[device] = shard
    strides = [math.prod(counts[at + 1 :]) for at in range(len(counts))]
    return [
        tuple(shard // stride % count for shard in shard_of)
        for stride, count in zip(strides, counts, strict=True)
    ]


def within_stage(spec: ir.ShardingSpec) -> ir.ShardingSpec:
    """`spec`, which names the devices of one pipeline stage, with those numbered from 0."""
    groups = {entry.key: entry.value for entry in spec.index_to_device_group_map}
    holders = [groups.get(key, (key,)) for key in spec.device]
    numbers = {device: at for at, device in enumerate(sorted({*itertools.chain(*holders)}))}
    entries = tuple(
        ir.IndexToDeviceGroupMapEntry(-1 - at, tuple(numbers[device] for device in group))
        for at, group in enumerate(holders)
    )
    return replace(spec, device=tuple(e.key for e in entries), index_to_device_group_map=entries)


def derive_mesh(all_cuts: Iterable[Cut], devices: int) -> Mesh:
    """The mesh of fewest axes that could give these cuts. `cut_axes` tells whether it does."""
    strides = [1]
    for stride in sorted({devices, *(s for cut in set(all_cuts) for s in _strides(cut))}):
        if stride > strides[-1] and stride % strides[-1] == 0:
            strides.append(stride)
    sizes = [outer // inner for inner, outer in itertools.pairwise(strides)][::-1] or [1]
    return Mesh({f"axis{at}": size for at, size in enumerate(sizes)})


def _strides(cut: Cut) -> Iterable[int]:
    """The distances between devices at which the cut's pattern changes."""
    stride = 1
    while stride < len(cut):
        steps = cut[::stride]
        run = next((at for at, shard in enumerate(steps) if shard != at * steps[1]), len(steps))
        if run < 2 or len(steps) % run:
            return
        stride *= run
        yield stride


def cut_axes(cut: Cut, mesh: Mesh) -> tuple[str, ...]:
    """The mesh axes that make a cut, outermost first."""
    steps = {axis: cut[mesh.group(0, axis)[1]] for axis in mesh if mesh[axis] > 1}
    axes = tuple(sorted(filter(steps.__getitem__, steps), key=lambda axis: -steps[axis]))
    holders = enumerate(shard_holders(mesh, axes))
    if any(cut[rank] != shard for shard, ranks in holders for rank in ranks):
        raise InputError(
            f"the devices, in order, hold shards {list(cut[:16])}, which no axes of a row-major "
            f"mesh ({mesh}) give"
        )
    return axes
