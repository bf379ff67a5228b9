"""Under `pp`, put each node of the backward pass on the stage of the node that it differentiates.

    h = MatMul (x, w)       phase 0            h      = MatMul (x, w)            phase 0
    w/grad = MatMul (xT, h/grad)         →     w/grad = MatMul (xT, h/grad)      phase 3 of pp=2

The loss and the running statistics stay in the forward phases, after what they read.
"""

from collections.abc import Container

import onnx_ir as ir

from graphshard.analysis.phasing import Phasing
from graphshard.analysis.trunk import sources
from graphshard.autodiff import forward_of, is_backward
from graphshard.graph.phases import backward_phase, set_phases
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.propagate.assign_stages import named_stages
from graphshard.passes.results import Original, Staging
from graphshard.passes.training.results import BackwardPass, ForwardStages


class AssignBackwardStages(Pass):
    name = "assign_backward_stages"
    requires = GraphState.ANNOTATED

    original: Original
    backward: BackwardPass
    staging: Staging

    def run(self) -> ForwardStages:
        count = self.staging.count
        if count == 1:
            return ForwardStages({})
        named = named_stages(self.graph, self.staging, self.original)
        backward: dict[ir.Node, int] = {}
        for node in self.graph:
            if is_backward(node) or any(source in backward for source in sources(node)):
                backward[node] = count
        forward = Phasing(self._forward_nodes(backward), count)
        for node in forward.phases.keys() - forward.free:
            set_phases(node, forward.phases[node])

        # A weight's gradient is finished by the first stage that uses the weight.
        origins = {
            self.backward.gradients[weight].producer(): weight.consumers()
            for weight in self.backward.trained
        }
        for node in backward:
            own = origins.get(node) or filter(None, [forward_of(node)])
            stages = [min(forward.phases[n]) for n in own if n in forward.phases]
            earliest = backward_phase(min(stages, default=count - 1), count)
            backward[node] = max([earliest, *(backward.get(source, 0) for source in sources(node))])
            set_phases(node, [backward[node]])
        return ForwardStages(named)

    def _forward_nodes(self, backward: Container[ir.Node]) -> list[ir.Node]:
        """What leads to the loss or to a statistic, and not only to the backward pass."""
        needed = {value.producer() for value in self.graph.outputs}
        found = []
        for node in reversed(self.graph):
            if node in needed and node not in backward:
                needed.update(sources(node))
                found.append(node)
        return found[::-1]
