"""Spread constraints through the rules, forwards and backwards, until nothing changes.

    w1: [4, 16:x]                              h:  [2, 16:x]
    h = MatMul (a, w1)                   →     w2: [16:x, 4]
    y = MatMul (h, w2)

A constraint only ever gains axes, so the first to arrive wins: the strategies' and the inputs' go
first, then the weights', then the rest. At one node, the result's comes before the operands'.
"""

from collections import deque
from collections.abc import Iterator

import onnx_ir as ir

from graphshard.format.causes import Cause, Why
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import BoundRules
from graphshard.plan.constraints import Constraints, caused
from graphshard.rules.op_sharding import Kind, OpSharding, Port, ports_by_value
from graphshard.sharding import Split


class Propagate(Pass):
    name = "propagate"
    requires, ensures = GraphState.ANNOTATED, GraphState.PROPAGATED

    bound: BoundRules
    constraints: Constraints

    def run(self) -> None:
        constraints = self.constraints
        weights = {value for value in constraints.pinned if value.is_initializer()}
        results = constraints.pinned - weights - set(self.graph.inputs)
        for held_back in dict.fromkeys(map(frozenset, (weights | results, results, ()))):
            self._settle(held_back)

    def _settle(self, held_back: frozenset[ir.Value]) -> None:
        touching = ports_by_value(self.bound.op_shardings)
        # Backwards first: what a result needs tells a mask's queries from its keys.
        queue, queued = deque(reversed(self.bound.op_shardings)), set(self.bound.op_shardings)
        while queue:
            sharding = queue.popleft()
            queued.remove(sharding)
            for value in self._spread(sharding, held_back):
                waiting = dict.fromkeys(
                    other for other, _ in touching[value] if other not in queued
                )
                queue.extend(waiting)
                queued.update(waiting)

    def _spread(self, sharding: OpSharding, held_back: frozenset[ir.Value]) -> Iterator[ir.Value]:
        constraints, specs = self.constraints, self.constraints.specs
        ports = [p for p in sharding.ports if p.value in specs and p.value not in held_back]
        if not ports:
            return
        offers = {
            port: sharding.project(port, constraints.spreading(port.value, specs[port.value]))
            for port in ports
        }
        layout = constraints.layout(sharding)
        for splits in offers.values():
            layout = layout.merging(s for s in splits if sharding.kinds[s.dim] is Kind.FREE)
        # Only an operand that is split already makes a node cross the mesh.
        forwards = layout.merging(
            split
            for port, splits in offers.items()
            for split in (splits if port.slot else ())
            if sharding.kinds[split.dim] is not Kind.WHOLE
        )
        for port in sharding.ports if forwards.splits else ():
            if port.shape is not None and port.value not in constraints.pinned:
                implied = sharding.lift(port, layout if port.slot else forwards)
                old, implied = (
                    constraints.of(port.value),
                    constraints.spreading(port.value, implied),
                )
                if (new := old.merging(implied.ordered_splits)) != old:
                    for split in new.splits - old.splits:
                        taken = {each for each in forwards.splits if each.axis == split.axis}
                        source = next((p for p in ports if taken.intersection(offers[p])), None)
                        constraints.causes[port.value, split] = self._cause(
                            sharding, port, source, split
                        )
                    constraints.specs[port.value] = new
                    yield port.value

    def _cause(self, sharding: OpSharding, port: Port, source: Port | None, split: Split) -> Cause:
        constraints = self.constraints
        if source is None:
            return constraints.layout_cause(port.value, sharding)
        why = Why.MADE if not port.slot else Why.MEETS if source.slot else Why.FEEDS
        return caused(
            why, port.value, sharding.node, after=constraints.cause(source.value, split.axis)
        )
