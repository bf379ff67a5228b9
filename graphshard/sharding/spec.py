"""How one tensor lies on a mesh."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphshard.errors import InputError
from graphshard.sharding.mesh import Mesh
from graphshard.sharding.sharing import Pool, memoized
from graphshard.sharding.size import (
    Expr,
    Shape,
    Size,
    ceil_divide,
    divide,
    minimum,
    product,
    static,
    symbol,
)

COORDINATE_PREFIX = "coordinate_"
Coordinates = Mapping[str, Size]


def own_coordinates(mesh: Mesh) -> dict[str, Size]:
    """The symbols that stand for the running rank's position."""
    return {axis: symbol(COORDINATE_PREFIX + axis) for axis in mesh}


class Split(NamedTuple):
    """A mesh axis on a factor: the dimension is (outer)(units)(the rest), and `units` is cut.

    `within` names the axes that have already cut the same units, outermost first.
    """

    axis: str
    dim: int
    outer: Size
    units: Size
    within: tuple[str, ...] = ()


class Factor(NamedTuple):
    """A factor of a dimension, and the mesh axes that cut it, outermost first."""

    size: Size
    axes: tuple[str, ...] = ()

    def extent(self, mesh: Mesh, coordinates: Coordinates) -> tuple[Size, Size]:
        """The first unit that a rank holds, and how many: ceil(n/p) each until they run out."""
        start: Size = 0
        count = self.size
        for axis in self.axes:
            share = ceil_divide(count, mesh[axis])
            skipped = share * coordinates[axis]
            if divide(count, mesh[axis]) is None:
                skipped = minimum(skipped, count)
                share = minimum(share, count - skipped)
            start, count = start + skipped, share
        return start, count


@dataclass(frozen=True, init=False, eq=False)
class ShardingSpec:
    """Which part of a tensor each rank holds, and over which axes that part is still partial.

    Equal layouts are the same object, however they were built. Start from `parse`, or from
    `ShardingSpec(mesh, shape)`, which is replicated.

    >>> spec = ShardingSpec.parse("x,_", Mesh("x=4"), (10, 6))
    >>> [spec.local_shape(rank) for rank in range(4)]
    [(3, 6), (3, 6), (3, 6), (1, 6)]
    >>> print(ShardingSpec(Mesh("tp=2"), (2304,)).split(0, ["tp"], outer=3, units=12))
    [(3)(768:tp)]
    """

    mesh: Mesh
    shape: Shape
    splits: frozenset[Split]
    partial: frozenset[str]
    reduction: str

    def __new__(
        cls,
        mesh: Mesh,
        shape: Sequence[Size],
        splits: frozenset[Split] = frozenset(),
        partial: frozenset[str] = frozenset(),
        reduction: str = "sum",
    ) -> ShardingSpec:
        key = mesh, tuple(shape), splits, partial, reduction
        if found := _SPECS.find(key):
            return found
        made = super().__new__(cls)
        sizes = tuple(size if isinstance(size, Expr) else operator.index(size) for size in shape)
        vars(made).update(
            mesh=mesh, shape=sizes, splits=splits, partial=partial, reduction=reduction
        )
        return _SPECS.add(key, made)

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardingSpec, (self.mesh, self.shape, self.splits, self.partial, self.reduction)

    @classmethod
    def parse(cls, text: str, mesh: Mesh, shape: Sequence[Size]) -> ShardingSpec:
        """Read a SPEC such as `dp,_`, `a+b,...` or `replicate`, splitting by elements."""
        dims = parse_axes(text, mesh, len(shape))
        if dims is None:
            raise InputError(f"spec {text!r} does not fit a tensor of {len(shape)} dimensions")
        spec = cls(mesh, shape)
        for dim, axes in enumerate(dims):
            spec = spec.split(dim, axes)
        return spec

    @cached_property
    def axes(self) -> frozenset[str]:
        """The mesh axes along which ranks hold different data."""
        return self.partial | {split.axis for split in self.splits}

    @cached_property
    def ordered_splits(self) -> tuple[Split, ...]:
        """The splits by dimension, the outermost first."""

        def place(split: Split) -> tuple[int, int, int]:
            before = sum(_precedes(other, split) for other in self.splits if other.dim == split.dim)
            return split.dim, before, len(split.within)

        return tuple(sorted(self.splits, key=place))

    def factors(self, dim: int) -> list[Factor]:
        """Dimension `dim` as a row-major product of factors."""
        factors = []
        done: Size = 1
        splits = (split for split in self.ordered_splits if split.dim == dim)
        for (outer, units), nest in itertools.groupby(splits, lambda s: (s.outer, s.units)):
            factors += [Factor(outer // done), Factor(units, tuple(split.axis for split in nest))]
            done = outer * units
        factors.append(Factor(self.shape[dim] // done))
        return [factor for factor in factors if factor != Factor(1)]

    def local_shape(self, where: int | Coordinates) -> Shape:
        """The shape of the shard on a rank, given by its number or its coordinates."""
        return self._local_shape(where if isinstance(where, int) else tuple(where.items()))

    @memoized
    def _local_shape(self, where: int | tuple[tuple[str, Size], ...]) -> Shape:
        coordinates = self.mesh.coordinates(where) if isinstance(where, int) else dict(where)
        shape = list(self.shape)
        for dim in {split.dim for split in self.splits}:
            shape[dim] = product(f.extent(self.mesh, coordinates)[1] for f in self.factors(dim))
        return tuple(shape)

    def shard(self, array: NDArray[Any], rank: int) -> NDArray[Any]:
        """The part of the whole `array` that `rank` holds."""
        if array.shape != self.shape:
            raise InputError(f"an array of shape {array.shape} does not fit spec {self}")
        view, index = self.window(rank)
        return np.asarray(array.reshape(view)[index]).reshape(static(self.local_shape(rank)))

    @memoized
    def window(self, rank: int) -> tuple[tuple[int, ...], tuple[slice, ...]]:
        """The tensor's shape with a dimension for each factor, and the box of `rank` in it."""
        factors = [factor for dim in range(len(self.shape)) for factor in self.factors(dim)]
        extents = [factor.extent(self.mesh, self.mesh.coordinates(rank)) for factor in factors]
        box = tuple(slice(start, start + count) for start, count in map(static, extents))
        return static(factor.size for factor in factors), box

    def split(
        self, dim: int, axes: Sequence[str], *, outer: Size = 1, units: Size | None = None
    ) -> ShardingSpec:
        """This spec, with `axes` cutting the factor `units` of (outer)(units)(the rest)."""
        spec = self
        units = self.shape[dim] // outer if units is None else units
        for split in make_splits(self.mesh, dim, self.mesh.check_axes(axes), outer, units):
            if (wider := spec.adding(split)) is None:
                raise InputError(f"cannot split dimension {dim} of {spec} over {split.axis!r}")
            spec = wider
        return spec

    @memoized
    def adding(self, split: Split) -> ShardingSpec | None:
        """This spec with one more split, or None if that clashes with what it has."""
        if (
            split.axis in self.axes
            or divide(self.shape[split.dim], split.outer * split.units) is None
        ):
            return None
        nest = []
        for other in self.ordered_splits:
            if other[1:4] == split[1:4]:
                nest.append(other.axis)
            elif other.dim == split.dim and not _precedes(other, split) | _precedes(split, other):
                return None
        return replace(self, splits=self.splits | {split}) if tuple(nest) == split.within else None

    def merging(self, splits: Iterable[Split]) -> ShardingSpec:
        """This spec with each of `splits` that does not clash."""
        spec = self
        for split in splits:
            spec = spec.adding(split) or spec
        return spec

    def without(self, axes: Iterable[str]) -> ShardingSpec:
        """This spec, whole along `axes` and along any axis nested within them."""
        gone = set(axes)
        kept = frozenset(s for s in self.splits if gone.isdisjoint((s.axis, *s.within)))
        return replace(self, splits=kept).as_partial(self.partial - gone, self.reduction)

    def as_partial(self, axes: Iterable[str], reduction: str = "sum") -> ShardingSpec:
        """This spec for a value that is the sum, max, min or prod of its parts along `axes`."""
        partial = frozenset(axis for axis in axes if self.mesh[axis] > 1)
        if clash := partial & {split.axis for split in self.splits}:
            raise InputError(f"{self} cannot be both split and partial over {min(clash)!r}")
        return replace(self, partial=partial, reduction=reduction if partial else "sum")

    def swap(self, first: int, second: int) -> ShardingSpec:
        """The spec of the tensor with two dimensions exchanged, each keeping its partition."""
        order = list(range(len(self.shape)))
        order[first], order[second] = order[second], order[first]
        return self.map_dims(dict(enumerate(order)), [self.shape[dim] for dim in order])

    def map_dims(self, mapping: Mapping[int, int], shape: Sequence[Size]) -> ShardingSpec:
        """Carry this spec to a stored form of `shape`, where dimension `d` is `mapping[d]`."""
        landed: dict[int, int] = {}
        for dim, target in mapping.items():
            if not 0 <= target < len(shape):
                raise InputError(f"dimension {dim} maps to {target}, outside shape {tuple(shape)}")
            if landed.setdefault(target, dim) != dim:
                raise InputError(f"dimensions {landed[target]} and {dim} both map to {target}")
        spec = replace(self, shape=tuple(shape), splits=frozenset())
        for split in self.ordered_splits:
            moved = split.dim in mapping and spec.adding(split._replace(dim=mapping[split.dim]))
            if not moved:
                raise InputError(f"split dimension {split.dim} of {self} has no place in {shape}")
            spec = moved
        return spec

    @memoized
    def __str__(self) -> str:
        text = f"[{', '.join(map(self._spell, range(len(self.shape))))}]"
        partial = "+".join(axis for axis in self.mesh if axis in self.partial)
        return f"{text} partial {self.reduction} over {partial}" if partial else text

    def _spell(self, dim: int) -> str:
        merged: list[Factor] = []
        for factor in self.factors(dim):
            # An even cut reads the same on a longer run: (2:tp)(384) is 768:tp.
            last = merged[-1] if merged else None
            if last and last.axes and last.size == self.mesh.group_size(last.axes):
                factor = Factor(merged.pop().size * factor.size, last.axes + factor.axes)
            merged.append(factor)
        texts = [f"{size}:{'+'.join(axes)}" if axes else str(size) for size, axes in merged]
        return "".join(f"({text})" for text in texts) if len(texts) > 1 else "".join(texts) or "1"


_SPECS: Pool[ShardingSpec] = Pool()


def make_splits(mesh: Mesh, dim: int, axes: Sequence[str], outer: Size, units: Size) -> list[Split]:
    """The splits of `axes` on a factor. An even cut is stored as one unit a rank."""
    splits: list[Split] = []
    within: tuple[str, ...] = ()
    for axis in axes:
        if mesh[axis] == 1 or outer * units == 0:
            continue
        if not within and (rest := divide(units, mesh[axis])) is not None:
            splits.append(Split(axis, dim, outer, mesh[axis]))
            outer, units = outer * mesh[axis], rest
        else:
            splits.append(Split(axis, dim, outer, units, within))
            within += (axis,)
    return splits


def parse_axes(text: str, mesh: Mesh, rank: int) -> list[tuple[str, ...]] | None:
    """The mesh axes of each dimension in a SPEC, or None if it is for another `rank`."""
    if text.strip().lower() == "replicate":
        return [()] * rank
    entries = [entry.strip().replace("…", "...") for entry in text.split(",")]
    if entries.count("...") > 1 or "" in entries:
        raise InputError(
            f"bad spec {text!r}: write a mesh axis, a+b or _ for each dimension, and ... only once"
        )
    dims = [() if entry in ("_", "...") else mesh.check_axes(entry.split("+")) for entry in entries]
    mesh.check_axes(itertools.chain(*dims))
    if "..." in entries:
        at = entries.index("...")
        dims[at : at + 1] = [()] * (rank - len(dims) + 1)
    return dims if len(dims) == rank else None


def _precedes(first: Split, second: Split) -> bool:
    return first[2:4] != second[2:4] and divide(second.outer, first.outer * first.units) is not None
