"""The order of the passes for inference."""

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
from graphshard.passes.prepare.find_dimensions import FindDimensions
from graphshard.passes.prepare.fold_sizes import FoldSizes
from graphshard.passes.prepare.infer_sizes import InferSizes
from graphshard.passes.prepare.simplify import Simplify
from graphshard.passes.prepare.unpack import Unpack
from graphshard.passes.propagate.annotate import Annotate
from graphshard.passes.propagate.assign_stages import AssignStages
from graphshard.passes.propagate.choose_layouts import ChooseLayouts
from graphshard.passes.propagate.propagate import Propagate
from graphshard.passes.propagate.route_attention import RouteAttention
from graphshard.passes.propagate.shard_at_rest import ShardAtRest
from graphshard.passes.propagate.trace_causes import TraceCauses

PASSES: Passes = (
    Canonicalize,
    InferSizes,
    Simplify,
    FoldSizes,
    Unpack,
    FindDimensions,
    Annotate,
    AssignStages,
    Propagate,
    RouteAttention,
    ChooseLayouts,
    ShardAtRest,
    TraceCauses,
    InsertReshards,
    LowerCollectives,
    SeedRandom,
    Localize,
    WidenVectors,
    SpellOutAxes,
    Schedule,
    Place,
    ConnectStages,
)
