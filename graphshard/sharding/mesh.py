"""A grid of ranks with named axes."""

from __future__ import annotations

import itertools
import math
import operator
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence

from graphshard.errors import InputError

MAX_RANKS = 4096


def axis_name(text: str) -> str:
    """An axis name as it is compared: without regard to case, spaces or the form of accents."""
    return unicodedata.normalize("NFKC", text).strip().lower()


class Mesh(Mapping[str, int]):
    """Named axes and their sizes. Ranks fill the mesh in row-major order, the last axis fastest.

    >>> mesh = Mesh("dp=2,tp=3")
    >>> mesh.size, mesh.coordinates(4)
    (6, {'dp': 1, 'tp': 1})
    >>> mesh.groups("dp")
    [(0, 3), (1, 4), (2, 5)]
    """

    def __init__(self, axes: str | Mapping[str, int]) -> None:
        if not isinstance(axes, str | Mapping):
            raise InputError(f"bad mesh {axes!r}: name each axis, as in 'tp=2' or {{'tp': 2}}")
        self._sizes: dict[str, int] = {}
        for written, size in _parse(axes) if isinstance(axes, str) else axes.items():
            name = axis_name(str(written))
            if not name.isidentifier() or name.startswith("_"):
                raise InputError(
                    f"bad mesh axis name {written!r}: use a letter, then letters, digits or _"
                )
            if name in self._sizes:
                raise InputError(f"mesh axis {name!r} is repeated: name each axis once")
            if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
                raise InputError(
                    f"mesh axis {name!r} has size {size!r}: give a whole number from 1 up"
                )
            self._sizes[name] = operator.index(size)
        if not self._sizes:
            raise InputError("the mesh has no axis: write one such as tp=2")
        if self.size > MAX_RANKS:
            raise InputError(f"mesh {self} has {self.size:,} ranks: the limit is {MAX_RANKS:,}")
        self._text = str(self)

    @classmethod
    def tesseract(cls, size: int, depth: int = 1) -> Mesh:
        """The `depth=d,row=q,col=q` mesh of `size` ranks, for 2D and 2.5D tensor parallelism."""
        side = math.isqrt(size // depth) if size > 0 and depth > 0 else 0
        if not side or depth * side * side != size:
            raise InputError(f"{size} ranks are not depth·q² for depth {depth} and a whole q")
        return cls({"depth": depth, "row": side, "col": side})

    @property
    def size(self) -> int:
        """The number of ranks."""
        return math.prod(self._sizes.values())

    def group_size(self, axes: Iterable[str]) -> int:
        """The number of ranks in each group along `axes`."""
        return math.prod(self._sizes[axis] for axis in axes)

    def coordinates(self, rank: int) -> dict[str, int]:
        """The position of `rank` on each axis."""
        if not 0 <= rank < self.size:
            raise InputError(f"mesh {self} has no rank {rank}")
        found = {}
        for axis in reversed(self._sizes):
            rank, found[axis] = divmod(rank, self._sizes[axis])
        return {axis: found[axis] for axis in self._sizes}

    def rank(self, coordinates: Mapping[str, int]) -> int:
        """The rank at `coordinates`."""
        rank = 0
        for axis, size in self._sizes.items():
            if not 0 <= coordinates.get(axis, -1) < size:
                raise InputError(f"mesh {self} has no rank at {dict(coordinates)}")
            rank = rank * size + coordinates[axis]
        return rank

    def positions(self, axes: str | Sequence[str]) -> list[dict[str, int]]:
        """Every combination of coordinates on `axes`, the first axis outermost."""
        names = self.check_axes([axes] if isinstance(axes, str) else axes)
        places = itertools.product(*(range(self._sizes[axis]) for axis in names))
        return [dict(zip(names, place, strict=True)) for place in places]

    def group(self, rank: int, axes: str | Sequence[str]) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `axes`, the first axis outermost."""
        here = self.coordinates(rank)
        return tuple(self.rank(here | position) for position in self.positions(axes))

    def groups(self, axes: str | Sequence[str]) -> list[tuple[int, ...]]:
        """All groups along `axes`. Each rank is in exactly one."""
        members = self.positions(axes)
        others = self.positions([axis for axis in self._sizes if axis not in members[0]])
        return [tuple(self.rank(other | member) for member in members) for other in others]

    def check_axes(self, axes: Iterable[str]) -> tuple[str, ...]:
        """The mesh's own spelling of `axes`. Raises for an unknown or repeated one."""
        names = tuple(map(axis_name, axes))
        for name in names:
            if name not in self._sizes:
                raise InputError(f"mesh {self} has no axis {name!r}")
            if names.count(name) > 1:
                raise InputError(f"mesh axis {name!r} is used twice: an axis splits one dimension")
        return names

    def __getitem__(self, axis: str) -> int:
        return self._sizes[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in self._sizes.items())

    def __repr__(self) -> str:
        return f"Mesh({str(self)!r})"


def _parse(text: str) -> Iterator[tuple[str, int]]:
    for entry in filter(str.strip, text.split(",")):
        match = re.fullmatch(r"([^=]*)=\s*(-?\d{1,18})\s*", entry)
        if not match:
            raise InputError(
                f"bad mesh axis {entry.strip()!r}: write NAME=SIZE, as in --mesh dp=2,tp=2"
            )
        yield match[1], int(match[2])
