"""Bind each node to its rule, and join the factors that rules call the same.

q = MatMul (x, wq)                         q: [batch, seq, (heads)(64)]
h = Reshape (q, [0, 0, 12, 64])      →     h: [batch, seq, heads, 64]
"""

from graphshard.analysis.dimensions import Dimensions
from graphshard.passes.context import Pass
from graphshard.rules.binding import bind_rules


class FindDimensions(Pass):
    name = "find_dimensions"

    def run(self) -> None:
        self.job.op_shardings = bind_rules(self.program)
        self.job.dimensions = Dimensions(self.job.op_shardings)
