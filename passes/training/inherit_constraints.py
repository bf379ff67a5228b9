"""Plan the model as for inference, and let what training has added follow.

    h: [batch:dp, 16:tp]                 →     h/grad: [batch:dp, 16:tp]

`FindModelDimensions` hides the loss, the dropout masks and the backward pass from strategies.
`InheritConstraints` brings them back.
"""

from graphshard.analysis.dimensions import Dimensions
from graphshard.passes.propagate.propagate import Propagate
from graphshard.passes.training.context import TrainingPass, is_of_model
from graphshard.rules.binding import bind_rules


class FindModelDimensions(TrainingPass):
    name = "find_dimensions"

    def run(self) -> None:
        job = self.job
        job.all_op_shardings = bind_rules(self.program)
        job.op_shardings = [
            sharding for sharding in job.all_op_shardings if is_of_model(sharding.node)
        ]
        job.dimensions = Dimensions(job.op_shardings)


class InheritConstraints(TrainingPass):
    name = "inherit_constraints"

    def run(self) -> None:
        job, constraints = self.job, self.job.constraints
        del self.graph.outputs[0]
        planned = {
            port.value: constraints.of(port.value)
            for sharding in job.op_shardings
            for port in sharding.ports
        }
        for value, gradient in job.gradients.items():
            if value in constraints.specs:
                inherited = constraints.of(value).ordered_splits
                constraints.specs[gradient] = constraints.of(gradient).merging(inherited)
        # Where the plan has a value change its form for a node, its gradient changes back.
        for sharding, layout in constraints.layouts.items():
            for port in sharding.operands:
                moves = port.shape and sharding.lift(port, layout) != constraints.of(port.value)
                if moves and port.value in job.gradients and not port.value.is_initializer():
                    constraints.pinned.add(job.gradients[port.value])
        job.op_shardings = [
            sharding for sharding in job.all_op_shardings if not is_of_model(sharding.node)
        ]
        Propagate(job).run()
        constraints.specs |= planned
        job.op_shardings = job.all_op_shardings
