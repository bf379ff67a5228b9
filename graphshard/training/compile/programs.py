"""The passes that make the gradient program and the evaluation program."""

from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from graphshard.api.rewrite import Progress
from graphshard.format.stages import Stages
from graphshard.passes.context import Pass
from graphshard.passes.partition.place import Place
from graphshard.passes.pipeline import PASSES, snapshot, stored_weights
from graphshard.passes.prepare.find_dimensions import FindDimensions
from graphshard.passes.prepare.fold_sizes import FoldSizes
from graphshard.passes.prepare.infer_sizes import InferSizes
from graphshard.passes.prepare.simplify import Simplify
from graphshard.passes.prepare.unpack import Unpack
from graphshard.passes.propagate.assign_stages import AssignStages
from graphshard.passes.propagate.choose_layouts import ChooseLayouts
from graphshard.passes.propagate.shard_at_rest import ShardAtRest
from graphshard.passes.propagate.trace_causes import TraceCauses
from graphshard.passes.training.add_loss import AddLoss
from graphshard.passes.training.assign_backward_stages import AssignBackwardStages
from graphshard.passes.training.context import TrainingJob
from graphshard.passes.training.defer_reductions import DeferReductions
from graphshard.passes.training.differentiate import Differentiate
from graphshard.passes.training.inherit_constraints import FindModelDimensions, InheritConstraints
from graphshard.passes.training.keep_on_ranks import KeepOnRanks
from graphshard.passes.training.mix_precision import MixPrecision
from graphshard.passes.training.part_gradients import PartGradients
from graphshard.passes.training.scatter_in_place import ScatterInPlace
from graphshard.passes.training.set_mode import SetMode
from graphshard.sharding import ShardingSpec
from graphshard.training.worker.shipped import Shipped

# What stands in the place of a pass of `rewrite`.
_INSTEAD: dict[type[Pass], tuple[type[Pass], ...]] = {
    Simplify: (SetMode, Simplify),
    FoldSizes: (MixPrecision, AddLoss, Differentiate, FoldSizes),
    Unpack: (),  # a trained weight must stay one tensor
    FindDimensions: (FindModelDimensions,),
    AssignStages: (AssignStages, AssignBackwardStages),
    ChooseLayouts: (InheritConstraints, ChooseLayouts, DeferReductions),
    ShardAtRest: (KeepOnRanks,),
    TraceCauses: (),
    Place: (PartGradients, ScatterInPlace, Place),
}
TRAINING_PASSES = tuple(
    each
    for usual in PASSES[PASSES.index(InferSizes) + 1 :]
    for each in _INSTEAD.get(usual, [usual])
)


class Held(NamedTuple):
    """A weight as the ranks hold it, and the tensor that it starts from, which may be narrower."""

    spec: ShardingSpec
    dtype: ir.DataType
    tensor: ir.TensorProtocol


@dataclass
class Compiled:
    shipped: Shipped
    # The weights that the ranks must be given, by their keys there.
    weights: dict[str, Held]
    # The pipeline stages that need each key, unless all do.
    holders: dict[str, Stages]


def compile_job(job: TrainingJob, progress: Progress, prefix: str = "") -> Compiled:
    """Weights in `job.stored_specs` are on the ranks already. Others get keys with `prefix`."""
    for number, make in enumerate(TRAINING_PASSES):
        progress(make.name, number, len(TRAINING_PASSES))
        make(job).run()
    held, weights, holders = {}, {}, {}
    for weight in stored_weights(job):
        name = held[weight.name or ""] = weight.name or ""
        if name not in job.stored_specs:
            tensor = weight.const_value
            assert tensor is not None
            held[name] = prefix + name
            weights[prefix + name] = Held(
                job.spec(weight), tensor.dtype, job.narrow.get(weight, tensor)
            )
        holders[held[name]] = job.stages(weight)
    return Compiled(
        Shipped.of(snapshot(job), held, job.extra_inputs, _gives(job)), weights, holders
    )


def _gives(job: TrainingJob) -> dict[str, str]:
    gives = {new.name or "": statistic.name or "" for statistic, new in job.statistics.items()}
    for weight in job.trained:
        parts = job.gradient_parts.get(weight) or {0: job.gradients[weight]}
        gives |= {part.name or "": weight.name or "" for part in parts.values()}
    return gives
