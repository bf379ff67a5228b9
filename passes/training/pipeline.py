"""The order of the passes for the gradient program and the evaluation program."""

from graphshard.passes.manager import Passes
from graphshard.passes.partition.connect_stages import ConnectStages
from graphshard.passes.partition.insert_reshards import InsertReshards
from graphshard.passes.partition.localize import Localize
from graphshard.passes.partition.lower_collectives import LowerCollectives
from graphshard.passes.partition.place import Place
from graphshard.passes.partition.schedule import Schedule
from graphshard.passes.partition.seed_random import SeedRandom
from graphshard.passes.partition.spell_out_axes import SpellOutAxes
from graphshard.passes.partition.widen_vectors import WidenVectors
from graphshard.passes.prepare.canonicalize import Canonicalize
from graphshard.passes.prepare.fold_sizes import FoldSizes
from graphshard.passes.prepare.infer_sizes import InferSizes
from graphshard.passes.prepare.simplify import Simplify
from graphshard.passes.propagate.annotate import Annotate
from graphshard.passes.propagate.assign_stages import AssignStages
from graphshard.passes.propagate.choose_layouts import ChooseLayouts
from graphshard.passes.propagate.propagate import Propagate
from graphshard.passes.training.add_loss import AddLoss
from graphshard.passes.training.assign_backward_stages import AssignBackwardStages
from graphshard.passes.training.defer_reductions import DeferReductions
from graphshard.passes.training.delay_slopes import DelaySlopes
from graphshard.passes.training.dequantize import Dequantize
from graphshard.passes.training.dequantize_late import DequantizeLate
from graphshard.passes.training.differentiate import Differentiate
from graphshard.passes.training.find_model_dimensions import FindModelDimensions
from graphshard.passes.training.fuse_loss import FuseLoss
from graphshard.passes.training.inherit_constraints import InheritConstraints
from graphshard.passes.training.keep_on_ranks import KeepOnRanks
from graphshard.passes.training.mix_precision import MixPrecision
from graphshard.passes.training.part_gradients import PartGradients
from graphshard.passes.training.recompute import Recompute
from graphshard.passes.training.route_both_ways import RouteBothWays
from graphshard.passes.training.scatter_in_place import ScatterInPlace
from graphshard.passes.training.set_mode import SetMode
from graphshard.passes.training.spell_out_attention import SpellOutAttention
from graphshard.passes.training.unpack_fused import UnpackFused

TRAINING_PASSES: Passes = (
    Canonicalize,
    InferSizes,
    SetMode,
    Dequantize,
    Simplify,
    UnpackFused,
    SpellOutAttention,
    MixPrecision,
    AddLoss,
    Differentiate,
    FoldSizes,
    FindModelDimensions,
    Annotate,
    AssignStages,
    AssignBackwardStages,
    Propagate,
    RouteBothWays,
    InheritConstraints,
    FuseLoss,
    ChooseLayouts,
    DeferReductions,
    KeepOnRanks,
    InsertReshards,
    LowerCollectives,
    SeedRandom,
    Localize,
    WidenVectors,
    SpellOutAxes,
    Schedule,
    PartGradients,
    ScatterInPlace,
    Recompute,
    DelaySlopes,
    DequantizeLate,
    Place,
    ConnectStages,
)
