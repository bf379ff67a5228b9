"""What the mesh's axis names ask for."""

from graphshard.analysis.structure import Structure
from graphshard.graph.shapes.symbols import Origin
from graphshard.plan.axes import BATCH_AXES
from graphshard.plan.constraints import Constraints
from graphshard.plan.syntax import Plan
from graphshard.sharding import Mesh
from graphshard.strategies.context_parallel import seed_context_parallel
from graphshard.strategies.data_parallel import find_batch
from graphshard.strategies.tensor_parallel import seed_tensor_parallel
from graphshard.strategies.tesseract import seed_tesseract


def may_split(mesh: Mesh, origin: Origin) -> bool:
    """Whether a strategy may take a size for the batch or the tokens, which side inputs follow."""
    axes = (*BATCH_AXES, "cp") if origin.dim == 0 else ("cp",)
    return any(mesh.get(axis, 1) > 1 for axis in axes)


def seed_strategies(plan: Plan, structure: Structure, constraints: Constraints) -> None:
    if batch_axes := [axis for axis in BATCH_AXES if axis in plan.mesh]:
        constraints.seed(structure.dimensions, find_batch(structure), batch_axes)
    if "tp" in plan.mesh:
        seed_tensor_parallel(structure, constraints, "tp")
    if "cp" in plan.mesh:
        seed_context_parallel(structure, constraints)
    if "col" in plan.mesh:
        seed_tesseract(structure, constraints)
