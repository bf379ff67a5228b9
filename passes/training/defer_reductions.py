"""Let a weight's gradient stay a partial sum to the end of the program.

    g: [4, 8] partial sum over dp              g:      [4, 8] partial sum over dp
    w/grad: [4, 8] = Cast (g)            →     w/grad: [4, 8] partial sum over dp = Cast (g)

Micro-batches are then added up first, and reduced once. `choose_layouts` weighs one run alone.
"""

from collections.abc import Container

import onnx_ir as ir

from graphshard.graph.facts import is_floating
from graphshard.passes.training.context import TrainingPass
from graphshard.passes.training.scatter_in_place import adds_to_zeros
from graphshard.rules.site import Port, Site, Slot


class DeferReductions(TrainingPass):
    name = "defer_reductions"

    def run(self) -> None:
        job = self.job
        ends = {job.gradients[weight].producer() for weight in job.trained}
        tail: dict[ir.Node, Site] = {}
        for site in reversed(job.sites):
            users = [user for value in site.node.outputs for user in value.consumers()]
            last = site.node in ends or (users and all(user in tail for user in users))
            if last and _linear_operands(site):
                tail[site.node] = site
        for site in reversed(tail.values()):
            self._defer(site, tail)

    def _defer(self, site: Site, tail: Container[ir.Node]) -> None:
        job, operands = self.job, _linear_operands(site)
        specs = [job.spec(port.value) for port in operands]
        if any(spec.reduction != "sum" for spec in specs):
            return
        # What another use has reduced anyway is not reduced a second time.
        others = (Slot(*use) for p in operands for use in p.value.uses() if use.node not in tail)
        specs += [job.needs[slot] for slot in others if slot in job.needs]
        axes = frozenset.intersection(*(spec.partial for spec in specs)) - job.layouts[site].axes
        for port in operands:
            assert port.slot is not None
            need = job.needs[port.slot]
            job.needs[port.slot] = need.as_partial(need.partial | axes)
        for port in site.results:
            made = job.specs[port.value]
            job.specs[port.value] = made.as_partial(made.partial | axes)


def _linear_operands(site: Site) -> list[Port]:
    if site.node.op_type == "Cast" and all(is_floating(port.value) for port in site.ports):
        return site.operands
    if adds_to_zeros(site.node):
        return site.operands[2:]
    linear = site.rule.linear if site.rule.reduction == "sum" else ()
    return [port for port in site.operands if port.position in linear]
