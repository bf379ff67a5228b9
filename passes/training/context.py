"""What the passes of a training or evaluation program share, beyond those of any rewrite."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from graphshard.autodiff import is_backward
from graphshard.passes.context import Job, Pass
from graphshard.rules.op_sharding import OpSharding
from graphshard.sharding import ShardingSpec

_ADDED = "added for training"


@dataclass
class TrainingJob(Job):
    evaluates: bool = False  # the program gives the loss alone, in inference mode
    loss: str = "cross-entropy"
    label_smoothing: float = 0.0
    trained: list[ir.Value] = field(default_factory=list)
    amp: bool = False
    zero: int = 3
    # How the weights that are on the ranks already are split, by name.
    stored_specs: Mapping[str, ShardingSpec] = field(default_factory=dict)

    # The names of the inputs that passes add, by role: "labels", "random" and "scale".
    extra_inputs: dict[str, str] = field(default_factory=dict)
    # From set_mode: the new value of each running statistic.
    statistics: dict[ir.Value, ir.Value] = field(default_factory=dict)
    # From mix_precision: the model's own tensor of each weight that has a float32 master.
    narrow: dict[ir.Value, ir.TensorProtocol] = field(default_factory=dict)
    # From differentiate: the gradient of each weight and forward value that has one.
    gradients: dict[ir.Value, ir.Value] = field(default_factory=dict)
    # From find_dimensions: the model's ops, and those that training has added.
    all_op_shardings: list[OpSharding] = field(default_factory=list)
    # From assign_backward_stages: the forward pass's pipeline stages, under the model's own names.
    named_stages: dict[str, int | None] = field(default_factory=dict)
    # From part_gradients: what each stage makes of a trained weight's gradient.
    gradient_parts: dict[ir.Value, dict[int, ir.Value]] = field(default_factory=dict)
    # From keep_on_ranks: how each trained weight is split while the optimizer updates it.
    update_specs: dict[ir.Value, ShardingSpec] = field(default_factory=dict)


class TrainingPass(Pass):
    job: TrainingJob

    def add_input(self, role: str, dtype: ir.DataType, shape: Iterable[int | None]) -> ir.Value:
        value = ir.val(self.program.name(role), dtype, list(shape))
        self.graph.inputs.append(value)
        self.job.extra_inputs[role] = value.name or ""
        return value


def mark_added(nodes: Iterable[ir.Node]) -> None:
    for node in nodes:
        node.meta[_ADDED] = True


def is_of_model(node: ir.Node) -> bool:
    """Whether inference would run the node too."""
    return _ADDED not in node.meta and not is_backward(node)
