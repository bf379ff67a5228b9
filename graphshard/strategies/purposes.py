"""What a strategy takes a dimension for, in the words of reports."""

from functools import cached_property

from graphshard.analysis.dimensions import Dimension
from graphshard.analysis.structure import Structure
from graphshard.plan.axes import BATCH_AXES
from graphshard.strategies.tensor_parallel import heads


class Purposes:
    def __init__(self, structure: Structure) -> None:
        self._structure = structure

    @cached_property
    def _heads(self) -> set[Dimension]:
        return set(heads(self._structure, 2))

    def of(self, factor: Dimension, axis: str) -> str:
        """For a factor that the strategy of `axis` splits."""
        if axis != "tp":
            return "batch" if axis in BATCH_AXES else "tokens"
        if factor in self._heads:
            return "heads"
        usage = self._structure.usage[factor]
        return "width" if usage.contracted_at and not usage.tables else "vocabulary"
