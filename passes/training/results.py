"""What training's passes are given, and what they hand on."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from graphshard.rules.op_sharding import OpSharding
from graphshard.sharding import ShardingSpec


@dataclass(frozen=True)
class TrainingSetup:
    """What to make of a canonical graph."""

    trained: list[ir.Value]
    evaluates: bool = False  # the program gives the loss alone, in inference mode
    loss: str = "cross-entropy"
    label_smoothing: float = 0.0
    amp: bool = False
    zero: int = 3
    recompute: bool = False
    similarity_scale: float | None = None
    # How the weights that are on the ranks already are split, by name.
    stored_specs: Mapping[str, ShardingSpec] = field(default_factory=dict)


@dataclass(frozen=True)
class RunningStatistics:
    updated: dict[ir.Value, ir.Value]  # the new value of each


@dataclass(frozen=True)
class NarrowWeights:
    tensors: dict[ir.Value, ir.TensorProtocol]  # the model's own, for each float32 master


@dataclass(frozen=True)
class LossSums:
    value: ir.Value


@dataclass(frozen=True)
class BackwardPass:
    trained: list[ir.Value]  # the weights that the loss depends on
    gradients: dict[ir.Value, ir.Value]  # of each weight and forward value that has one


@dataclass(frozen=True)
class AllOps:
    op_shardings: list[OpSharding]  # the model's, and those that training has added


@dataclass(frozen=True)
class ForwardStages:
    by_name: dict[str, int | None]  # under the model's own names


@dataclass(frozen=True)
class UpdateSpecs:
    specs: dict[ir.Value, ShardingSpec]  # of each trained weight, while the optimizer updates it


@dataclass(frozen=True)
class GradientParts:
    by_stage: dict[ir.Value, dict[int, ir.Value]]  # what each stage makes of a weight's gradient
