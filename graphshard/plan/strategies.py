"""What the mesh's axis names ask for."""

from graphshard.plan.context_parallel import seed_context_parallel
from graphshard.plan.data_parallel import find_batch
from graphshard.plan.structure import Structure
from graphshard.plan.syntax import Plan
from graphshard.plan.tensor_parallel import seed_tensor_parallel
from graphshard.plan.tesseract import seed_tesseract
from graphshard.plan.wishes import Wishes
from graphshard.sharding import Mesh

BATCH_AXES = ("dp", "fsdp", "depth", "row")  # outermost first


def splits_dynamic_sizes(mesh: Mesh) -> bool:
    """Whether a strategy splits the batch or the tokens, which side inputs must then follow."""
    return any(mesh.get(axis, 1) > 1 for axis in (*BATCH_AXES, "cp"))


def seed_strategies(plan: Plan, structure: Structure, wishes: Wishes) -> None:
    if batch_axes := [axis for axis in BATCH_AXES if axis in plan.mesh]:
        wishes.seed(structure.dimensions, find_batch(structure), batch_axes)
    if "tp" in plan.mesh:
        seed_tensor_parallel(structure, wishes, "tp")
    if "cp" in plan.mesh:
        seed_context_parallel(structure, wishes)
    if "col" in plan.mesh:
        seed_tesseract(structure, wishes)
