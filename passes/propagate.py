"""Spread wishes through the rules, forwards and backwards, until nothing changes.

    w1: [4, 16:x]                              h:  [2, 16:x]
    h = MatMul (a, w1)                   →     w2: [16:x, 4]
    y = MatMul (h, w2)

A wish only ever gains axes, so the first to arrive wins: the strategies' and the inputs' go first,
then the weights', then the rest. At one node, the result's comes before the operands'.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

import onnx_ir as ir

from graphshard.passes.job import Pass
from graphshard.rules.site import Kind, Site
from graphshard.sharding import ShardingSpec


class Propagate(Pass):
    name = "propagate"

    def run(self) -> None:
        wishes = self.job.wishes
        weights = {value for value in wishes.pinned if value.is_initializer()}
        results = wishes.pinned - weights - set(self.graph.inputs)
        for held_back in dict.fromkeys(map(frozenset, (weights | results, results, ()))):
            self._settle(held_back)

    def _settle(self, held_back: frozenset[ir.Value]) -> None:
        touching = defaultdict(list)
        for site in self.job.sites:
            for port in site.ports:
                touching[port.value].append(site)
        # Backwards first: what a result needs tells a mask's queries from its keys.
        queue, queued = deque(reversed(self.job.sites)), set(self.job.sites)
        while queue:
            site = queue.popleft()
            queued.remove(site)
            for value in self._spread(site, held_back):
                waiting = [other for other in dict.fromkeys(touching[value]) if other not in queued]
                queue.extend(waiting)
                queued.update(waiting)

    def _spread(self, site: Site, held_back: frozenset[ir.Value]) -> Iterator[ir.Value]:
        wishes = self.job.wishes
        ports = [p for p in site.ports if p.value in wishes.specs and p.value not in held_back]
        if not ports:
            return
        layout = wishes.layouts.get(site) or ShardingSpec(self.job.mesh, tuple(site.sizes))
        for port in ports:
            splits = site.project(port, wishes.of(port.value))
            layout = layout.merging(s for s in splits if site.kinds[s.dim] is Kind.FREE)
        # Only an operand that is split already makes a node cross the mesh.
        forwards = layout.merging(
            split
            for port in ports
            for split in (site.project(port, wishes.of(port.value)) if port.slot else ())
            if site.kinds[split.dim] is not Kind.WHOLE
        )
        for port in site.ports if forwards.splits else ():
            if port.shape is not None and port.value not in wishes.pinned:
                implied = site.lift(port, layout if port.slot else forwards)
                old = wishes.of(port.value)
                if (new := old.merging(implied.ordered_splits)) != old:
                    wishes.specs[port.value] = new
                    yield port.value
