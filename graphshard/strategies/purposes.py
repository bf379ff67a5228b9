"""What a strategy takes a dimension for, in the words of reports."""

from graphshard.analysis.dimensions import Dimension
from graphshard.analysis.structure import Structure
from graphshard.strategies.table import purpose


class Purposes:
    def __init__(self, structure: Structure) -> None:
        self._structure = structure

    def of(self, factor: Dimension, axis: str) -> str:
        return purpose(self._structure, factor, axis)
