"""The cheapest collectives from one spec of a tensor to another.

Whatever shrinks the shard comes first and whatever grows it last: slices, then reductions, then
exchanges, then gathers.
"""

from __future__ import annotations

from typing import NamedTuple

from graphshard.sharding.sharing import memoized
from graphshard.sharding.spec import ShardingSpec, Split


class ReshardStep(NamedTuple):
    """One collective, or a Scatter, over mesh `axes` (outermost first)."""

    op: str
    axes: tuple[str, ...]
    source: ShardingSpec
    target: ShardingSpec

    @property
    def cost(self) -> float:
        """What each rank receives, as a fraction of the whole tensor."""
        mesh = self.source.mesh
        held = 1 / mesh.group_size(split.axis for split in self.source.splits)
        members = mesh.group_size(self.axes)
        others = (members - 1) / members
        multiple = {
            "Scatter": 0,
            "Permute": 1,
            "AllToAll": others,
            "ReduceScatter": others,
            "AllReduce": 2 * others,
            "AllGather": members - 1,
        }
        return held * multiple[self.op]


@memoized
def reshard_steps(source: ShardingSpec, target: ShardingSpec) -> tuple[ReshardStep, ...]:
    """The steps from `source` to `target`, which may be partial only where `source` is."""
    if source.shape != target.shape or not target.partial <= source.partial:
        raise ValueError(f"no collective takes {source} to {target}")
    steps: list[ReshardStep] = []
    while source != target:
        step = _next_step(source, target)
        source = step.target
        if steps and (joined := _join(steps[-1], step)):
            steps[-1] = joined
        else:
            steps.append(step)
    return tuple(steps)


@memoized
def reshard_cost(source: ShardingSpec, target: ShardingSpec) -> float:
    return sum(step.cost for step in reshard_steps(source, target))


def _next_step(now: ShardingSpec, target: ShardingSpec) -> ReshardStep:
    missing = [split for split in target.ordered_splits if split not in now.splits]
    settled = now.splits & target.splits

    def add(spec: ShardingSpec, split: Split) -> ShardingSpec | None:
        return spec.adding(split) if _rests_on(split, settled) else None

    for split in missing:
        if after := add(now, split):
            return ReshardStep("Scatter", (split.axis,), now, after)
    if unreduced := now.partial - target.partial:
        for split in missing:
            if split.axis in unreduced and (after := add(now.without([split.axis]), split)):
                return ReshardStep("ReduceScatter", (split.axis,), now, after)
        axes = tuple(axis for axis in now.mesh if axis in unreduced)
        return ReshardStep("AllReduce", axes, now, now.without(axes))
    if renamed := axis_renaming(now, target):
        return ReshardStep(
            "Permute", tuple(axis for axis in now.mesh if axis in renamed), now, target
        )

    nesting = {axis for split in now.splits for axis in split.within}
    spare = [s for s in reversed(now.ordered_splits) if s not in settled and s.axis not in nesting]
    for old in spare:
        for new in missing:
            moves = new.axis == old.axis and (new.dim != old.dim or _shifts(now, old, new))
            if moves and (after := add(now.without([old.axis]), new)):
                return ReshardStep("AllToAll", (old.axis,), now, after)
    # Gather first what stands in the way, and what no exchange could move later.
    wanted_dims = {split.dim for split in missing}
    spare = spare or [s for s in reversed(now.ordered_splits) if s.axis not in nesting]
    old = min(spare, key=lambda s: (s.dim not in wanted_dims, s.axis in target.axes))
    return ReshardStep("AllGather", (old.axis,), now, now.without([old.axis]))


def _shifts(now: ShardingSpec, old: Split, new: Split) -> bool:
    """Whether only the borders between ranks move, as from (5:x)(2) to 10:x."""
    is_alone = all(split == old for split in now.splits if split.dim == old.dim)
    return is_alone and old.outer == new.outer


def _rests_on(split: Split, settled: frozenset[Split]) -> bool:
    return set(split.within) <= {other.axis for other in settled}


def axis_renaming(source: ShardingSpec, target: ShardingSpec) -> dict[str, str]:
    """Each source axis's name in `target`, if the specs differ only by swapping equal axes."""
    if len(source.splits) != len(target.splits):
        return {}
    pairs = list(zip(source.ordered_splits, target.ordered_splits, strict=True))
    names = {old.axis: new.axis for old, new in pairs}
    mesh = source.mesh
    if any(old[1:4] != new[1:4] or mesh[old.axis] != mesh[new.axis] for old, new in pairs):
        return {}
    # An axis that only the target uses hands its ranks to the axis that starts its chain.
    for first in [axis for axis in names if axis not in names.values()]:
        last = first
        while last in names:
            last = names[last]
        names[last] = first
    return {old: new for old, new in names.items() if old != new}


def _join(first: ReshardStep, second: ReshardStep) -> ReshardStep | None:
    """One step for two, where both axes cut one contiguous run."""
    if first.op != second.op or first.op not in ("Scatter", "ReduceScatter", "AllGather"):
        return None
    gathers = first.op == "AllGather"
    axes = second.axes + first.axes if gathers else first.axes + second.axes
    split_spec = first.source if gathers else second.target
    by_axis = {split.axis: split for split in split_spec.splits}
    seam = len(second.axes if gathers else first.axes)
    outer, inner = by_axis[axes[seam - 1]], by_axis[axes[seam]]
    nested = inner.within[-1:] == (outer.axis,)
    adjacent = (
        (inner.dim, inner.outer) == (outer.dim, outer.outer * outer.units)
        and outer.units == split_spec.mesh[outer.axis]
        and not (outer.within or inner.within)
    )
    if not nested and not adjacent:
        return None
    return ReshardStep(first.op, axes, first.source, second.target)
