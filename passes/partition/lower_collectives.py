"""Replace each Reshard by the cheapest collectives between its two specs.

h: [6, 4] partial sum over x               y = ReduceScatter <axes = [x]> (h)
y: [6:x, 4] = Reshard (h)            →
"""

from graphshard.format import ops
from graphshard.graph.builder import Builder
from graphshard.graph.op import Op
from graphshard.graph.program import remove_node
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.partition.insert_reshards import RESHARD
from graphshard.passes.results import Layouts
from graphshard.sharding import reshard_steps


class LowerCollectives(Pass):
    name = "lower_collectives"
    requires, ensures = GraphState.RESHARDED, GraphState.LOWERED

    layouts: Layouts

    def run(self) -> None:
        for node in list(self.graph.all_nodes()):
            if (node.domain, node.op_type) != (ops.DOMAIN, RESHARD):
                continue
            value, old = Op(node).input(), node.outputs[0]
            carries = node.metadata_props[ops.CARRIES]
            b = Builder(self.program, node, carries)
            for step in reshard_steps(self.layouts.spec(value), self.layouts.spec(old)):
                like = [(value.dtype, step.target.shape)]
                (value,) = b.node(
                    step.op, [value], {"axes": step.axes}, domain=ops.DOMAIN, like=like
                )
                b.nodes[-1].metadata_props[ops.CARRIES] = carries
                self.layouts.specs[value] = step.target
            self.layouts.replace(old, value)
            remove_node(node)
