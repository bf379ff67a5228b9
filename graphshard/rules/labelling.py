"""What a rule makes of tensors of given shapes. Nodes that are alike share one labelling."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from graphshard.rules.labels import Dim, Label, labels_in
from graphshard.rules.rule import Rule
from graphshard.sharding import ShardingSpec, Split
from graphshard.sharding.sharing import memoized
from graphshard.sharding.size import Shape, Size, at_least, divide, product, symbol
from graphshard.sharding.spec import make_splits

# For each dimension of a tensor, the numbers of its labels.
Numbered = tuple[tuple[int, ...], ...]

# Nothing divides it, so the axes on a resized label stay a plain list.
_ANY_LENGTH = symbol("_length")


class Kind(Enum):
    FREE = auto()
    CROSSED = auto()
    RESIZED = auto()
    WHOLE = auto()


class LabelledTensor(NamedTuple):
    """All that a labelling knows of an operand or a result."""

    is_result: bool
    labels: tuple[Dim, ...] | None
    shape: Shape | None
    # Why it cannot be split, if it cannot.
    obstacle: str | None


@dataclass(frozen=True, eq=False)
class Labelling:
    numbers: Mapping[Label, int]
    sizes: Shape
    kinds: tuple[Kind, ...]
    # Why a label that the rule would split is whole after all.
    doubts: Mapping[int, str]
    dims: tuple[Numbered, ...]  # of each tensor

    @staticmethod
    def of(rule: Rule, tensors: Iterable[LabelledTensor]) -> Labelling:
        listed = map(tuple, (rule.whole, rule.resized, rule.crossed, rule.reduced))
        terms = _Terms(tuple(rule.sizes.items()), bool(rule.local), *listed)
        return _label(terms, tuple(tensors))

    def keeping_whole(self, labels: Sequence[int], reason: str) -> Labelling:
        kinds = tuple(Kind.WHOLE if at in labels else kind for at, kind in enumerate(self.kinds))
        return replace(self, kinds=kinds, doubts={**dict.fromkeys(labels, reason), **self.doubts})

    @memoized
    def project(self, dims: Numbered, spec: ShardingSpec) -> tuple[Split, ...]:
        return tuple(self._projected(dims, spec))

    def _projected(self, dims: Numbered, spec: ShardingSpec) -> Iterator[Split]:
        for dim in dict.fromkeys(split.dim for split in spec.ordered_splits):
            splits = [split for split in spec.ordered_splits if split.dim == dim]
            labels = dims[dim]
            if labels and self.kinds[labels[0]] is Kind.RESIZED:
                axes = [split.axis for split in splits]
                # Any other split into one block a rank needs only its borders shifted.
                in_blocks = len(splits) == 1 and splits[0].outer == 1
                if in_blocks or splits == make_splits(spec.mesh, dim, axes, 1, spec.shape[dim]):
                    yield from make_splits(spec.mesh, labels[0], axes, 1, _ANY_LENGTH)
                continue
            for split in splits:
                before: Size = 1
                for label in labels:
                    outer = divide(split.outer, before)
                    if outer is not None and divide(self.sizes[label], outer * split.units):
                        yield split._replace(dim=label, outer=outer)
                        break
                    before *= self.sizes[label]

    @memoized
    def lift(self, dims: Numbered, shape: Shape, layout: ShardingSpec) -> ShardingSpec:
        splits: list[Split] = []
        for dim, labels in enumerate(dims) if layout.splits else ():
            before: Size = 1
            for label in labels:
                own = [split for split in layout.ordered_splits if split.dim == label]
                if self.kinds[label] is Kind.RESIZED:
                    axes = [split.axis for split in own]
                    splits += make_splits(layout.mesh, dim, axes, 1, shape[dim])
                else:
                    splits += [s._replace(dim=dim, outer=before * s.outer) for s in own]
                before *= self.sizes[label]
        return ShardingSpec(layout.mesh, shape, frozenset(splits))


class _Terms(NamedTuple):
    """All that a labelling knows of a rule."""

    sizes: tuple[tuple[Label, Size], ...]
    has_local_form: bool
    whole: tuple[Label, ...]
    resized: tuple[Label, ...]
    crossed: tuple[Label, ...]
    reduced: tuple[Label, ...]

    def kind(self, label: Label) -> Kind:
        kinds = {Kind.WHOLE: self.whole, Kind.RESIZED: self.resized, Kind.CROSSED: self.crossed}
        return next((kind for kind, labels in kinds.items() if label in labels), Kind.FREE)


@memoized
def _label(terms: _Terms, tensors: tuple[LabelledTensor, ...]) -> Labelling:
    draft = _DraftLabelling(terms, _label_sizes(terms, tensors))
    dims = tuple(map(draft.number, tensors))
    draft.keep_unsafe_labels_whole(tensors, dims)
    return Labelling(draft.numbers, tuple(draft.sizes), tuple(draft.kinds), draft.doubts, dims)


def _label_sizes(terms: _Terms, tensors: Iterable[LabelledTensor]) -> dict[Label, Size]:
    sizes = dict(terms.sizes) | dict.fromkeys(terms.resized, _ANY_LENGTH)
    found: list[tuple[tuple[Label, ...], Size]] = []
    for tensor in tensors:
        if tensor.labels is not None and tensor.shape is not None:
            found += zip(map(labels_in, tensor.labels), tensor.shape, strict=True)
    # Sizes that may have been broadcast come last, and products after their factors.
    for factors, size in sorted(found, key=lambda f: (at_least(1, f[1]), len(f[0]))):
        missing = [label for label in factors if label not in sizes]
        if len(missing) == 1:
            sizes[missing[0]] = size // product(sizes[f] for f in factors if f in sizes)
    return sizes


class _DraftLabelling:
    def __init__(self, terms: _Terms, sizes: Mapping[Label, Size]) -> None:
        self._terms = terms
        self.numbers = {label: number for number, label in enumerate(sizes)}
        self.sizes = list(sizes.values())
        self.kinds = list(map(terms.kind, sizes))
        self.doubts: dict[int, str] = {}

    def number(self, tensor: LabelledTensor) -> Numbered:
        """A dimension that its labels do not make up gets a label of its own, which is whole."""
        if tensor.obstacle:
            for dim in tensor.labels or ():
                self._keep_whole(self._numbered(labels_in(dim)), tensor.obstacle)
            return ()
        shape, bound = tensor.shape or (), []
        for dim, size in zip(tensor.labels or [None] * len(shape), shape, strict=True):
            numbers = self._numbered(labels_in(dim))
            claimed = product(self.sizes[number] for number in numbers)
            if claimed == _ANY_LENGTH or (numbers and claimed == size and size != 1):
                bound.append(numbers)
            elif size == 1 or (numbers and at_least(1, size)):
                bound.append(())
            else:
                self._keep_whole(numbers, f"sizes {size} and {claimed} may differ")
                if numbers:
                    self.doubts[len(self.sizes)] = self.doubts[numbers[0]]
                bound.append((len(self.sizes),))
                self.sizes.append(size)
                self.kinds.append(Kind.WHOLE)
        return tuple(bound)

    def keep_unsafe_labels_whole(
        self, tensors: Sequence[LabelledTensor], dims: Sequence[Numbered]
    ) -> None:
        """Whatever a rule says, split no label that nothing would put together again."""
        read: set[int] = set()
        made: list[list[int]] = []
        for tensor, numbered in zip(tensors, dims, strict=True):
            flat = [label for dim in numbered for label in dim]
            self._keep_whole((n for n in flat if flat.count(n) > 1), "it takes a diagonal")
            if tensor.is_result:
                made.append(flat)
            else:
                read.update(flat)
        reduced, local = self._numbered(self._terms.reduced), self._terms.has_local_form
        for label, kind in enumerate(self.kinds):
            kept, free = [label in flat for flat in made], kind is Kind.FREE
            safe = (any(kept) or not free) if local else (all(kept) and free)
            if not (safe or label in reduced) or not (label in read or local):
                self.kinds[label] = Kind.WHOLE

    def _numbered(self, labels: Iterable[Label]) -> tuple[int, ...]:
        return tuple(self.numbers[label] for label in labels if label in self.numbers)

    def _keep_whole(self, labels: Iterable[int], reason: str) -> None:
        for label in labels:
            self.kinds[label] = Kind.WHOLE
            self.doubts.setdefault(label, reason)
