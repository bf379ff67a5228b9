"""Decide how each node's work is split, and so how each value is made and each use needs it.

    a: [5:x, 5]                                y = MatMul (a as [5:x, 5], a as [5, 5])
    y = MatMul (a, a)                    →     y: [5:x, 5]

Nodes go in order, each taking the cheapest layout that its operands and constraints suggest.
Weights, masks and whatever else any rank can make by itself come last, as their uses need them.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from graphshard.analysis.late_sums import LateSums
from graphshard.analysis.workload import Workload
from graphshard.format.manifest import Fallback
from graphshard.graph.facts import all_nodes, is_arithmetic, is_floating, subgraphs
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import BoundRules, Layouts, TypicalSizes
from graphshard.plan.constraints import Constraints
from graphshard.rules.op_sharding import Kind, OpSharding, Port, uses_by_value
from graphshard.sharding import ShardingSpec, Split, reshard_cost
from graphshard.strategies.shortfall import Shortfalls


class ChooseLayouts(Pass):
    name = "choose_layouts"
    requires, ensures = GraphState.PROPAGATED, GraphState.LAID_OUT

    bound: BoundRules
    constraints: Constraints
    sizes: TypicalSizes

    def run(self) -> Layouts:
        self.layouts = Layouts(self.mesh)
        constraints = self.constraints
        self._uses = uses_by_value(self.bound.op_shardings)
        # How each value reaches its uses. One that is missing can be had in any form.
        self._arrives = {value: constraints.of(value) for value in constraints.pinned}

        self._late = LateSums(self.bound.op_shardings, self._arrives, self._expected)

        on_demand = self._on_demand()
        for sharding in self.bound.op_shardings:
            if sharding not in on_demand:
                self._adopt(sharding, self._cheapest(sharding))
                self._note_fallback(sharding)
        for sharding in reversed(on_demand):
            self._adopt(sharding, self._demanded(sharding))
        for weight in self.graph.initializers.values():
            stored = constraints.at_rest.get(weight) or self._arrives.get(weight)
            self.layouts.specs[weight] = stored or self._common_need(weight)
        self._warn_of_shortfalls()
        return self.layouts

    def _on_demand(self) -> dict[OpSharding, None]:
        """Light nodes that depend only on weights, sizes and integer inputs."""
        constraints = self.constraints
        light = {value for value in self.graph.inputs if not is_floating(value)}
        light |= {v for n in all_nodes(self.graph) if is_arithmetic(n) for v in n.outputs}
        light = (
            (light | set(self.graph.initializers.values()))
            - constraints.pinned
            - set(constraints.at_rest)
        )
        found: dict[OpSharding, None] = {}
        for sharding in self.bound.op_shardings:
            results = {port.value for port in sharding.results}
            heavy = (
                sharding.rule.flops
                or sharding in constraints.layouts
                or any(subgraphs(sharding.node))
            )
            if heavy or not constraints.pinned.isdisjoint(results):
                continue
            if all(port.value in light for port in sharding.operands):
                found[sharding] = None
                light |= results
        return found

    def _expected(self, sharding: OpSharding) -> ShardingSpec:
        """The layout that the constraints suggest, before the operands are known."""
        asked = (sharding.free_splits(p, self.constraints.of(p.value)) for p in sharding.ports)
        return self.constraints.layout(sharding).merging([s for some in asked for s in some])

    def _cheapest(self, sharding: OpSharding) -> ShardingSpec:
        constraints = self.constraints
        start = constraints.layout(sharding)
        given = [port for port in sharding.operands if port.value in self._arrives]
        given.sort(key=lambda port: -self.sizes.bytes(port.value))
        suggestions = [sharding.allowed_splits(p, self._arrives[p.value]) for p in given]
        suggestions += [
            sharding.free_splits(p, constraints.of(p.value))
            for p in sharding.ports
            if p not in given
        ]
        everything = [split for splits in suggestions for split in splits]
        layouts = dict.fromkeys(start.merging(first + everything) for first in suggestions if first)
        if len(layouts) > 1:
            start = min(layouts, key=lambda layout: self._cost(sharding, layout))
        return self._with_partial_sums(
            sharding, next(iter(layouts)) if len(layouts) == 1 else start
        )

    def _cost(self, sharding: OpSharding, layout: ShardingSpec) -> float:
        total = 0.0
        for port in sharding.ports:
            if port.shape is None or (port.slot and port.value not in self._arrives):
                continue
            spec = sharding.spec(port, layout)
            route = (
                (self._arrives[port.value], spec)
                if port.slot
                else (spec, self.constraints.of(port.value))
            )
            total += reshard_cost(*route) * self.sizes.bytes(port.value)
        return total

    def _with_partial_sums(self, sharding: OpSharding, layout: ShardingSpec) -> ShardingSpec:
        """Put off a reduction where that moves no more: two partial sums are added first."""
        ports = [port for port in sharding.operands if port.position in sharding.rule.linear]
        specs = [spec for port in ports if (spec := self._arrives.get(port.value))]
        if not specs or len(specs) < len(ports) or any(s.reduction != "sum" for s in specs):
            return layout
        axes = frozenset.intersection(*(spec.partial for spec in specs)) - layout.axes
        if not axes or sharding.rule.reduction != "sum":
            return layout
        before, after = (
            sum(self.sizes.bytes(p.value) for p in ps) for ps in (ports, sharding.results)
        )
        grows = after > before and not any(map(self._is_routed, sharding.ports))
        return layout if grows or any(map(self._is_shared, ports)) else layout.as_partial(axes)

    def _is_routed(self, port: Port) -> bool:
        """Whether only the run tells its size. Experts' tokens together are at least all tokens."""
        return any(map(self.program.symbols.age, port.shape or ()))

    def _is_shared(self, port: Port) -> bool:
        """Whether another use would complete the sum anyway. `y[rows] += z` is one use."""
        uses = sorted((s.node.op_type, p.position) for s, p in self._uses[port.value])
        updates = uses in ([(read, 0), ("ScatterND", 0)] for read in ("Gather", "GatherND"))
        return port.value.is_graph_output() or (len(uses) > 1 and not updates)

    def _demanded(self, sharding: OpSharding) -> ShardingSpec:
        wanted = {port: self._common_need(port.value) for port in sharding.results if port.shape}
        layout = sharding.unsplit(self.mesh)
        for source, need in wanted.items():
            for split in sharding.free_splits(source, need):
                wider = layout.adding(split)
                if wider is not None and all(
                    _within(sharding.spec(p, wider), wanted.get(p)) for p in sharding.results
                ):
                    layout = wider
        return layout

    def _common_need(self, value: ir.Value) -> ShardingSpec:
        """The splits that every use of a value has."""
        needs = [
            self.layouts.needs[p.slot]
            for _, p in self._uses[value]
            if p.slot and p.shape is not None
        ]
        if value.is_graph_output() or not needs:
            needs.append(self.constraints.of(value))
        return replace(needs[0], splits=frozenset.intersection(*(need.splits for need in needs)))

    def _adopt(self, sharding: OpSharding, layout: ShardingSpec) -> None:
        self.layouts.ops[sharding] = layout
        carrier, late = self._late.carried(sharding) or (None, frozenset[str]())
        if carrier:
            late = (late & self._arrives[carrier.value].partial) - layout.axes
        for port in (port for port in sharding.ports if port.shape is not None):
            spec = sharding.spec(port, layout)
            if late and (port is carrier or not port.slot):
                spec = spec.as_partial(spec.partial | late)
            if port.slot:
                self.layouts.needs[port.slot] = spec
            else:
                self.layouts.specs[port.value] = spec
                self._arrives.setdefault(port.value, self.constraints.spreading(port.value, spec))
                self._late.note(port.value)

    def _note_fallback(self, sharding: OpSharding) -> None:
        for port in sharding.operands:
            spec = self._arrives.get(port.value)
            if spec is None or port.slot not in self.layouts.needs:
                continue
            kept = self.layouts.needs[port.slot].axes
            gathered = [split for split in spec.ordered_splits if split.axis not in kept]
            if reason := _why_whole(sharding, port, spec, gathered):
                self.layouts.fallbacks.append(
                    Fallback(sharding.node.name or "", sharding.node.op_type, reason)
                )
                return

    def _warn_of_shortfalls(self) -> None:
        workload = Workload(self.graph, self.bound.op_shardings, self.sizes.given)
        structure = partial(self.bound.structure, self.graph)
        shortfalls = Shortfalls(
            workload, structure, self.constraints, self.layouts.ops, self.layouts.specs
        )
        self.context.warnings.extend(shortfalls.warnings())


def _within(spec: ShardingSpec, need: ShardingSpec | None) -> bool:
    return not spec.partial and spec.splits <= (need.splits if need else frozenset())


def _why_whole(
    sharding: OpSharding, port: Port, spec: ShardingSpec, gathered: Iterable[Split]
) -> str | None:
    """Why a rule is to blame for a gather, if one is. A clash of two specs is no fallback."""
    labels = {split.axis: split.dim for split in sharding.project(port, spec)}
    for split in gathered:
        label = labels.get(split.axis)
        if label is not None and sharding.kinds[label] is Kind.WHOLE:
            doubt = f": {sharding.doubts[label]}" if label in sharding.doubts else ""
            needs = f"it needs dimension {split.dim} of {port.value.name!r} whole{doubt}"
            return sharding.reason or needs
    return None
