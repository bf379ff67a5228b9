"""Make what the backward pass computes from saved activations alone wait for the gradient.

    slope  = Sub (1, Mul (y, y))               late   = Reshape (y, a shape that needs y/grad's)
    x/grad = Mul (y/grad, slope)         →     slope  = Sub (1, Mul (late, late))
                                               x/grad = Mul (y/grad, slope)

onnxruntime would compute every layer's slopes during the forward pass, and hold them all.
"""

import onnx_ir as ir

from graphshard.analysis.phasing import Phasing
from graphshard.format import ops
from graphshard.format.stages import stage_count
from graphshard.graph.builder import Builder
from graphshard.graph.facts import shape_of
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.training.ordering import RESHAPABLE, after, directions, downstream
from graphshard.passes.training.results import BackwardPass, TrainingSetup
from graphshard.sharding.size import is_static


class DelaySlopes(Pass):
    name = "delay_slopes"
    requires = GraphState.SCHEDULED

    setup: TrainingSetup
    backward: BackwardPass

    def run(self) -> None:
        if self.setup.recompute or not self.backward.trained:  # segments keep their order
            return
        self.program.sort()
        forward, carrying = map(set, directions(self.graph))
        varying = downstream(self.graph, self.backward.trained)
        saved = {v for node in forward for v in node.outputs if v in varying and _is_activation(v)}
        phases = Phasing(self.graph, stage_count(self.mesh)).phases
        gradient, late = None, dict[ir.Value, ir.Value]()
        for node in list(self.graph):
            if node in carrying:
                if node.domain != ops.DOMAIN and _is_activation(node.outputs[0]):
                    gradient, late = node, {}
            elif node.op_type in ops.VIEWS and node.inputs[0] in saved:
                saved.update(node.outputs)
            elif node not in forward and gradient and phases[gradient] == phases[node]:
                for position, value in enumerate(node.inputs):
                    if value in saved:
                        if value not in late:
                            b = Builder(self.program, node, value.name)
                            late[value] = after(b, value, gradient.outputs[0])
                        node.replace_input_with(position, late[value])


def _is_activation(value: ir.Value) -> bool:
    """onnxruntime folds a static shape, so nothing can wait for one."""
    return value.dtype in RESHAPABLE and not is_static(shape_of(value) or ())
