"""Bind each node to its rule, and join the factors that rules call the same.

q = MatMul (x, wq)                         q: [batch, seq, (heads)(64)]
h = Reshape (q, [0, 0, 12, 64])      →     h: [batch, seq, heads, 64]
"""

from graphshard.analysis.dimensions import Dimensions
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import BoundRules
from graphshard.rules.binding import bind_rules


class FindDimensions(Pass):
    name = "find_dimensions"
    requires, ensures = GraphState.FOLDED, GraphState.BOUND

    def run(self) -> BoundRules:
        op_shardings = bind_rules(self.program)
        return BoundRules(op_shardings, Dimensions(op_shardings))
