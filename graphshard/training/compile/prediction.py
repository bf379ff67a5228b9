"""The passes for `predict`: those of inference, on the weights as training holds them."""

from graphshard.passes.manager import Passes
from graphshard.passes.pipeline import PASSES
from graphshard.passes.prepare.fold_sizes import FoldSizes
from graphshard.passes.prepare.unpack import Unpack
from graphshard.passes.propagate.shard_at_rest import ShardAtRest
from graphshard.passes.propagate.trace_causes import TraceCauses
from graphshard.passes.training.add_loss import AddLoss
from graphshard.passes.training.keep_on_ranks import KeepOnRanks
from graphshard.passes.training.pipeline import TRAINING_PASSES

PREDICTION_PASSES: Passes = (
    *TRAINING_PASSES[: TRAINING_PASSES.index(AddLoss)],
    *(
        KeepOnRanks if make is ShardAtRest else make
        for make in PASSES[PASSES.index(FoldSizes) :]
        if make not in (Unpack, TraceCauses)
    ),
)
