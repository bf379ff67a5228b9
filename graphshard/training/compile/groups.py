"""Parameter groups: the trained weights that have a learning rate or a decay of their own."""

from collections.abc import Sequence

from graphshard.passes.manager import PassManager
from graphshard.passes.results import Original
from graphshard.plan.names import Names
from graphshard.training.compile.parameters import ModelWeight, matching
from graphshard.training.settings import Settings
from graphshard.training.worker.optimizers import ParameterGroup


def parameter_groups(
    manager: PassManager, weights: Sequence[ModelWeight], settings: Settings
) -> dict[str, ParameterGroup]:
    """By the weight's name. Of several scales that match a weight, the last counts."""
    if not (settings.no_decay or settings.lr_scale):
        return {}
    names = Names(manager.graph, manager[Original].names)
    trained = {manager.graph.initializers[weight.name] for weight in weights if not weight.frozen}
    spared = matching("--no-decay", settings.no_decay, names, trained, "trained weight")
    scales = {
        weight: scale
        for pattern, scale in settings.lr_scale
        for weight in matching("--lr-scale", [pattern], names, trained, "trained weight")
    }
    return {
        weight.name or "": ParameterGroup(scales.get(weight, 1.0), weight not in spared)
        for weight in spared.union(scales)
    }
