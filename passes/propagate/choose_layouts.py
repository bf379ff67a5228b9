"""Decide how each node's work is split, and so how each value is made and each use needs it.

    a: [5:x, 5]                                y = MatMul (a as [5:x, 5], a as [5, 5])
    y = MatMul (a, a)                    →     y: [5:x, 5]

Nodes go in order, each taking the cheapest layout that its operands and wishes suggest. Weights,
masks and whatever else any rank can make by itself come last, in the form that their uses need.
"""

from collections.abc import Iterable
from dataclasses import replace

import onnx_ir as ir

from graphshard.format import stages
from graphshard.format.manifest import Fallback
from graphshard.graph.facts import all_nodes, is_arithmetic, is_floating, subgraphs
from graphshard.passes.context import Pass
from graphshard.rules.site import Kind, Port, Site, uses_by_value
from graphshard.sharding import ShardingSpec, Split, reshard_cost


class ChooseLayouts(Pass):
    name = "choose_layouts"

    def run(self) -> None:
        job, wishes = self.job, self.job.wishes
        self._uses = uses_by_value(job.sites)
        # How each value reaches its uses. One that is missing can be had in any form.
        self._arrives = {value: wishes.of(value) for value in wishes.pinned}

        on_demand = self._sites_on_demand()
        for site in job.sites:
            if site not in on_demand:
                self._adopt(site, self._cheapest(site))
                self._note_fallback(site)
        for site in reversed(on_demand):
            self._adopt(site, self._demanded(site))
        for weight in self.graph.initializers.values():
            stored = wishes.at_rest.get(weight) or self._arrives.get(weight)
            job.specs[weight] = stored or self._common_need(weight)
        self._warn_of_idle_axes()

    def _sites_on_demand(self) -> dict[Site, None]:
        """Light nodes that depend only on weights, sizes and integer inputs."""
        wishes = self.job.wishes
        light = {value for value in self.graph.inputs if not is_floating(value)}
        light |= {v for n in all_nodes(self.graph) if is_arithmetic(n) for v in n.outputs}
        light = (
            (light | set(self.graph.initializers.values())) - wishes.pinned - set(wishes.at_rest)
        )
        found: dict[Site, None] = {}
        for site in self.job.sites:
            results = {port.value for port in site.results}
            heavy = site.rule.flops or site in wishes.layouts or any(subgraphs(site.node))
            if heavy or not wishes.pinned.isdisjoint(results):
                continue
            if all(port.value in light for port in site.operands):
                found[site] = None
                light |= results
        return found

    def _cheapest(self, site: Site) -> ShardingSpec:
        wishes = self.job.wishes
        start = wishes.layout(site)
        given = [port for port in site.operands if port.value in self._arrives]
        given.sort(key=lambda port: -self.job.typical_bytes(port.value))
        suggestions = [site.allowed_splits(p, self._arrives[p.value]) for p in given]
        suggestions += [
            site.free_splits(p, wishes.of(p.value)) for p in site.ports if p not in given
        ]
        everything = [split for splits in suggestions for split in splits]
        layouts = dict.fromkeys(start.merging(first + everything) for first in suggestions if first)
        if len(layouts) > 1:
            start = min(layouts, key=lambda layout: self._cost(site, layout))
        return self._with_partial_sums(site, next(iter(layouts)) if len(layouts) == 1 else start)

    def _cost(self, site: Site, layout: ShardingSpec) -> float:
        total = 0.0
        for port in site.ports:
            if port.shape is None or (port.slot and port.value not in self._arrives):
                continue
            spec = site.spec(port, layout)
            route = (
                (self._arrives[port.value], spec)
                if port.slot
                else (spec, self.job.wishes.of(port.value))
            )
            total += reshard_cost(*route) * self.job.typical_bytes(port.value)
        return total

    def _with_partial_sums(self, site: Site, layout: ShardingSpec) -> ShardingSpec:
        """Put off a reduction where that moves no more: two partial sums are added first."""
        ports = [port for port in site.operands if port.position in site.rule.linear]
        specs = [spec for port in ports if (spec := self._arrives.get(port.value))]
        if not specs or len(specs) < len(ports) or any(s.reduction != "sum" for s in specs):
            return layout
        axes = frozenset.intersection(*(spec.partial for spec in specs)) - layout.axes
        if not axes or site.rule.reduction != "sum":
            return layout
        shared = any(len(self._uses[p.value]) > 1 or p.value.is_graph_output() for p in ports)
        before, after = (
            sum(self.job.typical_bytes(p.value) for p in ps) for ps in (ports, site.results)
        )
        return layout if shared or after > before else layout.as_partial(axes)

    def _demanded(self, site: Site) -> ShardingSpec:
        wanted = {port: self._common_need(port.value) for port in site.results if port.shape}
        layout = site.unsplit(self.job.mesh)
        for source, need in wanted.items():
            for split in site.free_splits(source, need):
                wider = layout.adding(split)
                if wider is not None and all(
                    _within(site.spec(p, wider), wanted.get(p)) for p in site.results
                ):
                    layout = wider
        return layout

    def _common_need(self, value: ir.Value) -> ShardingSpec:
        """The splits that every use of a value has."""
        needs = [
            self.job.needs[p.slot] for _, p in self._uses[value] if p.slot and p.shape is not None
        ]
        if value.is_graph_output() or not needs:
            needs.append(self.job.wishes.of(value))
        return replace(needs[0], splits=frozenset.intersection(*(need.splits for need in needs)))

    def _adopt(self, site: Site, layout: ShardingSpec) -> None:
        job = self.job
        job.layouts[site] = layout
        for port in (port for port in site.ports if port.shape is not None):
            if port.slot:
                job.needs[port.slot] = site.spec(port, layout)
            else:
                job.specs[port.value] = site.spec(port, layout)
                self._arrives.setdefault(port.value, job.specs[port.value])

    def _note_fallback(self, site: Site) -> None:
        for port in site.operands:
            spec = self._arrives.get(port.value)
            if spec is None or port.slot not in self.job.needs:
                continue
            kept = self.job.needs[port.slot].axes
            gathered = [split for split in spec.ordered_splits if split.axis not in kept]
            if reason := _why_whole(site, port, spec, gathered):
                self.job.fallbacks.append(Fallback(site.node.name or "", site.node.op_type, reason))
                return

    def _warn_of_idle_axes(self) -> None:
        specs = (*self.job.layouts.values(), *self.job.specs.values(), *self._arrives.values())
        used = {axis for spec in specs for axis in spec.axes}
        for axis, size in self.job.mesh.items():
            if size > 1 and axis not in used and axis != stages.AXIS:
                self.job.warnings.append(f"mesh axis {axis!r} splits nothing in this model")


def _within(spec: ShardingSpec, need: ShardingSpec | None) -> bool:
    return not spec.partial and spec.splits <= (need.splits if need else frozenset())


def _why_whole(site: Site, port: Port, spec: ShardingSpec, gathered: Iterable[Split]) -> str | None:
    """Why a rule is to blame for a gather, if one is. A clash of two specs is no fallback."""
    labels = {split.axis: split.dim for split in site.project(port, spec)}
    for split in gathered:
        label = labels.get(split.axis)
        if label is not None and site.kinds[label] is Kind.WHOLE:
            doubt = f": {site.doubts[label]}" if label in site.doubts else ""
            needs = f"it needs dimension {split.dim} of {port.value.name!r} whole{doubt}"
            return site.reason or needs
    return None
