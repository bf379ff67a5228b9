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
    stored = {manager.graph.initializers[weight.name]: weight.frozen for weight in weights}
    trained = {weight for weight, frozen in stored.items() if not frozen}
    # The usual list has biases and norms, which --lora has frozen.
    among = stored.keys() if settings.lora else trained
    spared = matching("--no-decay", settings.no_decay, names, among, "trained weight") & trained
    scales = {
        weight: scale
        for pattern, scale in settings.lr_scale
        for weight in matching("--lr-scale", [pattern], names, trained, "trained weight")
    }
    return {
        weight.name or "": ParameterGroup(scales.get(weight, 1.0), weight not in spared)
        for weight in spared.union(scales)
    }
