"""Sizes evaluated for all ranks at once, so that thousands of ranks cost little more than two."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphshard.sharding import Mesh
from graphshard.sharding.size import Atom, Size, terms
from graphshard.sharding.spec import COORDINATE_PREFIX

# Python integers, which never overflow: one for each rank, or a single one that all ranks share.
ByRank = NDArray[np.object_]

_FUNCTIONS: dict[str, Callable[[ByRank, ByRank], Any]] = {
    "floordiv": lambda a, b: np.where(b == 0, 0, a // np.where(b == 0, 1, b)),
    "min": np.minimum,
    "max": np.maximum,
    "broadcast": lambda a, b: np.where(a == 1, b, a),
}


def same(number: int) -> ByRank:
    return np.array([number], object)


class RankSizes:
    """Evaluates sizes on every rank. A symbol that `symbols` lacks counts as 0.

    Under a mesh of one rank, symbols may have several values: the planner's, one for each mesh.

    >>> from graphshard.sharding.size import parse
    >>> RankSizes(Mesh("x=3"), {"n": 5})(parse("min(2, n - 2*coordinate_x)")).tolist()
    [2, 2, 1]
    """

    def __init__(self, mesh: Mesh, symbols: Mapping[str, int | Sequence[int]]) -> None:
        self._atoms = {name: np.array(size, object, ndmin=1) for name, size in symbols.items()}
        stride = mesh.size
        for axis, size in mesh.items():
            stride //= size
            coordinates = np.arange(mesh.size) // stride % size
            self._atoms[COORDINATE_PREFIX + axis] = coordinates.astype(object)
        self._sizes: dict[Size, ByRank] = {}
        self.used: set[str] = set()  # the atoms that have been asked for

    def __call__(self, size: Size) -> ByRank:
        if size not in self._sizes:
            parts = (math.prod(map(self._atom, m), start=same(c)) for m, c in terms(size).items())
            self._sizes[size] = sum(parts, same(0))
        return self._sizes[size]

    def _atom(self, atom: Atom) -> ByRank:
        self.used.add(atom.text)
        if atom.function and atom.text not in self._atoms:
            self._atoms[atom.text] = _FUNCTIONS[atom.function](*map(self, atom.arguments))
        return self._atoms.get(atom.text, same(0))
