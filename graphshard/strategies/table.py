"""The mesh axes that have a meaning. A new strategy is a file beside this one, and a row here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from graphshard.analysis.dimensions import Dimension
from graphshard.analysis.structure import Structure
from graphshard.errors import InputError
from graphshard.graph.shapes.symbols import Origin
from graphshard.plan.constraints import Constraints
from graphshard.plan.syntax import Plan
from graphshard.sharding import Mesh
from graphshard.strategies import (
    context_parallel,
    data_parallel,
    pipeline_parallel,
    tensor_parallel,
    tesseract,
)

Seed = Callable[[Structure, Constraints, Sequence[str]], None]


@dataclass(frozen=True)
class Strategy:
    #: What it splits, in the words of reports, or a function that says so of each dimension.
    splits: str | Callable[[Structure, Dimension], str]
    #: Asks for its splits. Rows that share one are seeded together, their axes nested in order.
    seed: Seed | None
    #: What to try where it leaves a rank much more than its share.
    advice: str = "a plan's entries"
    #: Whether a rank then holds a part of a weight.
    cuts_weights: bool = False
    #: When the planner tries it unasked. It tries the axes of `GRID` only with one another.
    planned: Literal["always", "in training", "in a grid"] = "always"

    @property
    def shares_weights(self) -> bool:
        """Whether each rank is meant to compute with its own part of every weight."""
        return self.cuts_weights and self.splits != "batch"


# In the planner's order, outermost first: by and large, the later an axis, the more it sends.
STRATEGIES = {
    "dp": Strategy("batch", data_parallel.seed, data_parallel.ADVICE),
    # `assign_stages` asks it where to cut.
    "pp": Strategy("layers", None, pipeline_parallel.ADVICE),
    "fsdp": Strategy(
        "batch", data_parallel.seed, data_parallel.ADVICE, cuts_weights=True, planned="in training"
    ),
    "depth": Strategy(
        "batch", data_parallel.seed, data_parallel.ADVICE, cuts_weights=True, planned="in a grid"
    ),
    "row": Strategy(
        "batch", data_parallel.seed, data_parallel.ADVICE, cuts_weights=True, planned="in a grid"
    ),
    "cp": Strategy("tokens", context_parallel.seed, context_parallel.ADVICE),
    "col": Strategy(
        "features", tesseract.seed, tensor_parallel.ADVICE, cuts_weights=True, planned="in a grid"
    ),
    "tp": Strategy(
        tensor_parallel.purpose, tensor_parallel.seed, tensor_parallel.ADVICE, cuts_weights=True
    ),
}
GRID = ("depth", "pp", "row", "col")


def seed_strategies(plan: Plan, structure: Structure, constraints: Constraints) -> None:
    axes: dict[Seed, list[str]] = {}
    for axis, strategy in STRATEGIES.items():
        if axis in plan.mesh and strategy.seed:
            axes.setdefault(strategy.seed, []).append(axis)
    for seed, own in axes.items():
        seed(structure, constraints, own)


def purpose(structure: Structure, factor: Dimension, axis: str) -> str:
    """What the strategy of `axis` takes a factor for."""
    splits = STRATEGIES[axis].splits
    return splits if isinstance(splits, str) else splits(structure, factor)


def may_split(mesh: Mesh, origin: Origin) -> bool:
    """Whether a strategy may take a size for the batch or the tokens, which side inputs follow."""
    kinds = ("batch", "tokens") if origin.dim == 0 else ("tokens",)
    return any(mesh.get(axis, 1) > 1 and row.splits in kinds for axis, row in STRATEGIES.items())


def may_cut_weights(mesh: Mesh) -> bool:
    """An axis without a strategy may, through a plan's entries."""
    busy = (STRATEGIES.get(axis) for axis, size in mesh.items() if size > 1)
    return any(row is None or row.cuts_weights for row in busy)


def planned_axes(*, training: bool) -> tuple[str, ...]:
    """The axes that the planner combines freely."""
    times = ("always", "in training") if training else ("always",)
    return tuple(axis for axis, row in STRATEGIES.items() if row.planned in times)


def style_axis(mesh: Mesh) -> str:
    """The axis that `colwise` and `rowwise` mean."""
    free = ["tp"] if "tp" in mesh else [axis for axis in mesh if axis not in STRATEGIES]
    if len(free) == 1:
        return free[0]
    problem = f"could mean {' or '.join(free)}" if free else f"has no axis of its own in {mesh}"
    raise InputError(f"it {problem}: name an axis tp, or give each dimension's axis, as in x,_")
