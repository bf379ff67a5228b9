"""The meshes that the planner chooses among."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from graphshard.analysis.layers import STYLES
from graphshard.format.stages import AXIS as STAGES
from graphshard.plan.syntax import Plan
from graphshard.sharding.mesh import Mesh, axis_name
from graphshard.strategies.table import GRID, STRATEGIES

Axes = tuple[str, ...]
Sizes = dict[str, int]


class Space:
    """A *family* is a set of axes that combine. Each has the axes that the plan names."""

    def __init__(self, plan: Plan, fixed: Mapping[str, int], strategies: Sequence[str]) -> None:
        stages = [entry.stage for entry in plan.stages if entry.stage is not None]
        self.fixed = ({STAGES: max(1, *stages) + 1} if stages else {}) | dict(fixed)
        self._kept_order = list(fixed)
        self.named = dict.fromkeys([*self.fixed, *_entry_axes(plan)])
        if plan.stages:
            self.named[STAGES] = None
        if any(entry.word in STYLES for entry in plan.entries):
            # A style means the plan's one axis of its own, unless there is a `tp`.
            if len(self.named.keys() - STRATEGIES.keys()) == 1:
                strategies = [axis for axis in strategies if axis != "tp"]
            else:
                self.named["tp"] = None
        own = self.named.keys() - {STAGES}
        flat = [_in_order([*strategies, *self.named])]
        self.families = [*flat, GRID] if not own else [GRID] if own <= set(GRID) else flat

    def sizes(self, family: Axes, ranks: int) -> list[Sizes]:
        """Every way to give `ranks` to the family's axes. Those that the plan names come first."""
        free = [axis for axis in family if axis not in self.fixed]
        left, over = divmod(ranks, math.prod(self.fixed.values()))
        ways = [dict(zip(free, way, strict=True)) for way in _factorings(left, len(free))]
        found = [{axis: (way | self.fixed)[axis] for axis in family} for way in ways if not over]
        if family == GRID and self.named.keys() <= {STAGES}:
            return [sizes for sizes in found if sizes["row"] == sizes["col"] > 1]
        served = [sum(sizes[axis] > 1 for axis in self.named) for sizes in found]
        most = max(served, default=0)
        return [sizes for sizes, count in zip(found, served, strict=True) if count == most]

    def orders(self, sizes: Sizes, ranks_per_host: int) -> Iterator[Sizes]:
        """The usual order of the axes, then others that keep other axes within a host."""
        axes = [axis for axis in sizes if sizes[axis] > 1 or axis in self.named] or ["dp"]
        given = iter(self._kept_order)
        usual = [next(given) if axis in self._kept_order else axis for axis in axes]
        for count in range(len(usual) if math.prod(sizes.values()) > ranks_per_host else 1):
            for inner in itertools.combinations(usual, count):
                order = [*(axis for axis in usual if axis not in inner), *inner]
                kept = [axis for axis in order if axis in self._kept_order] == self._kept_order
                if kept and ranks_per_host % math.prod(sizes[axis] for axis in inner) == 0:
                    yield {axis: sizes.get(axis, 1) for axis in order}


def busy_axes(mesh: Mesh) -> frozenset[str]:
    return frozenset(axis for axis, size in mesh.items() if size > 1)


def _entry_axes(plan: Plan) -> Iterator[str]:
    for entry in plan.entries:
        if entry.word not in (*STYLES, "replicate"):
            words = map(axis_name, re.split("[,+]", entry.word))
            yield from (word for word in words if word.isidentifier() and word[0] != "_")


def _in_order(axes: Sequence[str]) -> Axes:
    return tuple(dict.fromkeys([*(axis for axis in STRATEGIES if axis in axes), *axes]))


def _factorings(number: int, count: int) -> Iterator[tuple[int, ...]]:
    """
    >>> list(_factorings(4, 2))
    [(4, 1), (2, 2), (1, 4)]
    """
    if count <= 1:
        yield from [(number,) * count] if count or number == 1 else []
        return
    for first in range(number, 0, -1):
        if number % first == 0:
            yield from ((first, *rest) for rest in _factorings(number // first, count - 1))
