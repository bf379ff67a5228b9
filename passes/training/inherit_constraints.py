"""Plan the model as for inference, and let what training has added follow.

    h: [batch:dp, 16:tp]                 →     h/grad: [batch:dp, 16:tp]

From here on, passes see the ops that `find_model_dimensions` hid.
"""

from graphshard.passes.context import GraphState, Pass
from graphshard.passes.propagate.propagate import Propagate
from graphshard.passes.results import BoundRules
from graphshard.passes.training.added import is_of_model
from graphshard.passes.training.results import AllOps, BackwardPass
from graphshard.plan.constraints import Constraints


class InheritConstraints(Pass):
    name = "inherit_constraints"
    requires = GraphState.PROPAGATED

    backward: BackwardPass
    bound: BoundRules
    all_ops: AllOps
    constraints: Constraints

    def run(self) -> BoundRules:
        constraints = self.constraints
        self.graph.outputs.pop(0)  # `del` would leave it marked as an output
        planned = {
            port.value: constraints.of(port.value)
            for sharding in self.bound.op_shardings
            for port in sharding.ports
        }
        for value, gradient in self.backward.gradients.items():
            if not value.is_initializer():
                stopped = [axis for axis in self.mesh if (value, axis) in constraints.gathered]
                constraints.gathered |= {(gradient, axis) for axis in stopped}
            if value in constraints.specs:
                inherited = constraints.spreading(value, constraints.of(value)).ordered_splits
                constraints.specs[gradient] = constraints.of(gradient).merging(inherited)
        # Where the plan has a value change its form for a node, its gradient changes back.
        for sharding, layout in constraints.layouts.items():
            for port in sharding.operands:
                moves = port.shape and sharding.lift(port, layout) != constraints.of(port.value)
                if (
                    moves
                    and port.value in self.backward.gradients
                    and not port.value.is_initializer()
                ):
                    constraints.pinned.add(self.backward.gradients[port.value])
        everything, dimensions = self.all_ops.op_shardings, self.bound.dimensions
        added = [sharding for sharding in everything if not is_of_model(sharding.node)]
        Propagate(self.context, BoundRules(added, dimensions), constraints).run()
        constraints.specs |= planned
        return BoundRules(everything, dimensions)
