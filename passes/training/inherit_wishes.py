"""Plan the model as for inference, and let what training has added follow.

    h: [batch:dp, 16:tp]                 →     h/grad: [batch:dp, 16:tp]

`FindModelDimensions` hides the loss, the dropout masks and the backward pass from strategies.
`InheritWishes` brings them back.
"""

from graphshard.analysis.dimensions import Dimensions
from graphshard.passes.propagate.propagate import Propagate
from graphshard.passes.training.context import TrainingPass, is_of_model
from graphshard.rules.sites import find_sites


class FindModelDimensions(TrainingPass):
    name = "find_dimensions"

    def run(self) -> None:
        job = self.job
        job.all_sites = find_sites(self.program)
        job.sites = [site for site in job.all_sites if is_of_model(site.node)]
        job.dimensions = Dimensions(job.sites)


class InheritWishes(TrainingPass):
    name = "inherit_wishes"

    def run(self) -> None:
        job, wishes = self.job, self.job.wishes
        del self.graph.outputs[0]
        planned = {port.value: wishes.of(port.value) for site in job.sites for port in site.ports}
        for value, gradient in job.gradients.items():
            if value in wishes.specs:
                inherited = wishes.of(value).ordered_splits
                wishes.specs[gradient] = wishes.of(gradient).merging(inherited)
        # Where the plan has a value change its form for a node, its gradient changes back.
        for site, layout in wishes.layouts.items():
            for port in site.operands:
                moves = port.shape and site.lift(port, layout) != wishes.of(port.value)
                if moves and port.value in job.gradients and not port.value.is_initializer():
                    wishes.pinned.add(job.gradients[port.value])
        job.sites = [site for site in job.all_sites if not is_of_model(site.node)]
        Propagate(job).run()
        wishes.specs |= planned
        job.sites = job.all_sites
