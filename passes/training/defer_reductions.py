"""Let a weight's gradient stay a partial sum to the end of the program.

    g: [4, 8] partial sum over dp              g:      [4, 8] partial sum over dp
    w/grad: [4, 8] = Cast (g)            →     w/grad: [4, 8] partial sum over dp = Cast (g)

Micro-batches are then added up first, and reduced once. `choose_layouts` weighs one run alone.
"""

from collections.abc import Container

import onnx_ir as ir

from graphshard.graph.facts import is_floating
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import BoundRules, Layouts
from graphshard.passes.training.results import BackwardPass
from graphshard.passes.training.scatter_in_place import adds_to_zeros
from graphshard.rules.op_sharding import OpSharding, Port, Slot


class DeferReductions(Pass):
    name = "defer_reductions"
    requires = GraphState.LAID_OUT

    backward: BackwardPass
    bound: BoundRules
    layouts: Layouts

    def run(self) -> None:
        ends = {self.backward.gradients[weight].producer() for weight in self.backward.trained}
        tail: dict[ir.Node, OpSharding] = {}
        for sharding in reversed(self.bound.op_shardings):
            users = [user for value in sharding.node.outputs for user in value.consumers()]
            last = sharding.node in ends or (users and all(user in tail for user in users))
            if last and _linear_operands(sharding):
                tail[sharding.node] = sharding
        for sharding in reversed(tail.values()):
            self._defer(sharding, tail)

    def _defer(self, sharding: OpSharding, tail: Container[ir.Node]) -> None:
        operands = _linear_operands(sharding)
        specs = [self.layouts.spec(port.value) for port in operands]
        if any(spec.reduction != "sum" for spec in specs):
            return
        # What another use has reduced anyway is not reduced a second time.
        others = (Slot(*use) for p in operands for use in p.value.uses() if use.node not in tail)
        specs += [self.layouts.needs[slot] for slot in others if slot in self.layouts.needs]
        axes = (
            frozenset.intersection(*(spec.partial for spec in specs))
            - self.layouts.ops[sharding].axes
        )
        for port in operands:
            assert port.slot is not None
            need = self.layouts.needs[port.slot]
            self.layouts.needs[port.slot] = need.as_partial(need.partial | axes)
        for port in sharding.results:
            made = self.layouts.specs[port.value]
            self.layouts.specs[port.value] = made.as_partial(made.partial | axes)


def _linear_operands(sharding: OpSharding) -> list[Port]:
    if sharding.node.op_type == "Cast" and all(is_floating(port.value) for port in sharding.ports):
        return sharding.operands
    if adds_to_zeros(sharding.node):
        return sharding.operands[2:]
    linear = sharding.rule.linear if sharding.rule.reduction == "sum" else ()
    return [port for port in sharding.operands if port.position in linear]
