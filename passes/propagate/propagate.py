"""Spread wishes through the rules, forwards and backwards, until nothing changes.

    w1: [4, 16:x]                              h:  [2, 16:x]
    h = MatMul (a, w1)                   →     w2: [16:x, 4]
    y = MatMul (h, w2)

A wish only ever gains axes, so the first to arrive wins: the strategies' and the inputs' go first,
then the weights', then the rest. At one node, the result's comes before the operands'.
"""

from collections import deque
from collections.abc import Iterator

import onnx_ir as ir

from graphshard.format.causes import Cause, Why
from graphshard.passes.context import Pass
from graphshard.plan.wishes import caused
from graphshard.rules.site import Kind, Port, Site, ports_by_value
from graphshard.sharding import Split


class Propagate(Pass):
    name = "propagate"

    def run(self) -> None:
        wishes = self.job.wishes
        weights = {value for value in wishes.pinned if value.is_initializer()}
        results = wishes.pinned - weights - set(self.graph.inputs)
        for held_back in dict.fromkeys(map(frozenset, (weights | results, results, ()))):
            self._settle(held_back)

    def _settle(self, held_back: frozenset[ir.Value]) -> None:
        touching = ports_by_value(self.job.sites)
        # Backwards first: what a result needs tells a mask's queries from its keys.
        queue, queued = deque(reversed(self.job.sites)), set(self.job.sites)
        while queue:
            site = queue.popleft()
            queued.remove(site)
            for value in self._spread(site, held_back):
                waiting = dict.fromkeys(
                    other for other, _ in touching[value] if other not in queued
                )
                queue.extend(waiting)
                queued.update(waiting)

    def _spread(self, site: Site, held_back: frozenset[ir.Value]) -> Iterator[ir.Value]:
        wishes = self.job.wishes
        ports = [p for p in site.ports if p.value in wishes.specs and p.value not in held_back]
        if not ports:
            return
        offers = {port: site.project(port, wishes.of(port.value)) for port in ports}
        layout = wishes.layout(site)
        for splits in offers.values():
            layout = layout.merging(s for s in splits if site.kinds[s.dim] is Kind.FREE)
        # Only an operand that is split already makes a node cross the mesh.
        forwards = layout.merging(
            split
            for port, splits in offers.items()
            for split in (splits if port.slot else ())
            if site.kinds[split.dim] is not Kind.WHOLE
        )
        for port in site.ports if forwards.splits else ():
            if port.shape is not None and port.value not in wishes.pinned:
                implied = site.lift(port, layout if port.slot else forwards)
                old = wishes.of(port.value)
                if (new := old.merging(implied.ordered_splits)) != old:
                    for split in new.splits - old.splits:
                        taken = {each for each in forwards.splits if each.axis == split.axis}
                        source = next((p for p in ports if taken.intersection(offers[p])), None)
                        wishes.causes[port.value, split] = self._cause(site, port, source, split)
                    wishes.specs[port.value] = new
                    yield port.value

    def _cause(self, site: Site, port: Port, source: Port | None, split: Split) -> Cause:
        wishes = self.job.wishes
        if source is None:
            return wishes.layout_cause(port.value, site)
        why = Why.MADE if not port.slot else Why.MEETS if source.slot else Why.FEEDS
        return caused(why, port.value, site.node, after=wishes.cause(source.value, split.axis))
