"""As `find_dimensions`, but hide the loss, dropout's masks and the backward pass from strategies.

    h      = MatMul (x, w)                     h:      [(4#0), (16#1)]
    w/grad = MatMul (xT, h/grad)         →     h/grad: no factors

The model is then planned as for inference. `inherit_constraints` brings the rest back.
"""

from graphshard.analysis.dimensions import Dimensions
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import BoundRules
from graphshard.passes.training.added import is_of_model
from graphshard.passes.training.results import AllOps
from graphshard.rules.binding import bind_rules


class FindModelDimensions(Pass):
    name = "find_model_dimensions"
    requires, ensures = GraphState.FOLDED, GraphState.BOUND

    def run(self) -> tuple[BoundRules, AllOps]:
        everything = bind_rules(self.program)
        own = [sharding for sharding in everything if is_of_model(sharding.node)]
        return BoundRules(own, Dimensions(own)), AllOps(everything)
