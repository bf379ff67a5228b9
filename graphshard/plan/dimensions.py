"""The model's dimensions: the classes of factors that rules call the same."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphshard.rules.site import Kind, Port, Site
from graphshard.sharding.size import Size, divide, product


@dataclass(eq=False)
class Dimension:
    """One class of factors, such as the batch, or the heads of one layer."""

    size: Size
    # What it turned out to be: another class, or a product of several.
    parts: list[Dimension] = field(default_factory=list)
    whole: bool = False
    crossed: bool = False
    resized: bool = False
    holders: dict[ir.Value, list[int]] = field(default_factory=dict)


def _leaves(classes: Iterable[Dimension]) -> list[Dimension]:
    found, stack = [], list(classes)[::-1]
    while stack:
        top = stack.pop()
        while len(top.parts) == 1 and top.parts[0].parts:
            top.parts = top.parts[0].parts  # keeps chains short
        if top.parts:
            stack += top.parts[::-1]
        else:
            found.append(top)
    return found


class Dimensions:
    def __init__(self, sites: Sequence[Site]) -> None:
        self._of_value: dict[ir.Value, list[list[Dimension]]] = {}
        self._of_label: dict[Site, list[list[Dimension]]] = {}
        for site in sites:
            self._join_site(site)
        self._join_equal_symbols()
        for table in (*self._of_value.values(), *self._of_label.values()):
            table[:] = map(_leaves, table)
        self._describe(sites)

    @property
    def values(self) -> Iterable[ir.Value]:
        return self._of_value

    def of(self, value: ir.Value) -> list[list[Dimension]]:
        """For each of the value's dimensions, its factors' classes, outermost first."""
        return self._of_value.get(value, [])

    def of_label(self, site: Site, label: int) -> list[Dimension]:
        return self._of_label[site][label]

    def places(self, run: Sequence[Dimension]) -> Iterator[tuple[ir.Value, int, Size]]:
        """Each value with these adjacent factors just once, the dimension, and the size outside."""
        for value, dims in run[0].holders.items():
            if len(dims) == 1:
                factors = self._of_value[value][dims[0]]
                at = factors.index(run[0])
                if factors[at : at + len(run)] == list(run):
                    yield value, dims[0], product(factor.size for factor in factors[:at])

    def _classes(self, port: Port) -> list[list[Dimension]]:
        if port.value not in self._of_value:
            self._of_value[port.value] = [_new(size) for size in port.shape or ()]
        return self._of_value[port.value]

    def _join_site(self, site: Site) -> None:
        labels = self._of_label[site] = [_new(size) for size in site.sizes]
        for port in site.operands + site.results:
            for own, numbers in zip(self._classes(port), port.dims, strict=True):
                if numbers and site.kinds[numbers[0]] is not Kind.RESIZED:
                    _unify(own, [part for number in numbers for part in labels[number]])
        if site.reason and site.operands and site.results:
            # An op without a rule most likely keeps its batch where it was.
            first, result = self._classes(site.operands[0]), self._classes(site.results[0])
            if first and result and _size(first[0]) == _size(result[0]):
                _unify(first[0], result[0])

    def _join_equal_symbols(self) -> None:
        first: dict[Size, Dimension] = {}
        for table in self._of_value.values():
            for factor in _leaves(part for classes in table for part in classes):
                if not isinstance(factor.size, int):
                    _unify([first.setdefault(factor.size, factor)], [factor])

    def _describe(self, sites: Sequence[Site]) -> None:
        holders: defaultdict[Dimension, defaultdict[ir.Value, list[int]]]
        holders = defaultdict(lambda: defaultdict(list))
        for value, table in self._of_value.items():
            for dim, factors in enumerate(table):
                for factor in factors:
                    holders[factor][value].append(dim)
        for factor, found in holders.items():
            factor.holders = dict(found)
        # What lacks a rule forbids nothing: it falls back, and the user hears of it.
        for site in (site for site in sites if not site.reason):
            for label, kind in enumerate(site.kinds):
                for factor in self.of_label(site, label):
                    factor.whole |= kind is Kind.WHOLE
                    factor.crossed |= kind is Kind.CROSSED
            for port in site.ports:
                for factors, labels in zip(self.of(port.value), port.dims, strict=True):
                    for factor in factors if labels else ():
                        factor.resized |= site.kinds[labels[0]] is Kind.RESIZED
                        factor.crossed |= factor.resized


def _new(size: Size) -> list[Dimension]:
    return [] if size in (0, 1) else [Dimension(size)]


def _size(classes: Iterable[Dimension]) -> Size:
    return product(part.size for part in classes)


def _unify(first: Iterable[Dimension], second: Iterable[Dimension]) -> None:
    """Join two factorings of one size from both ends, as far as they agree."""
    sides = deque(first), deque(second)
    for backwards in False, True:
        while all(sides):
            a, b = (_take(side, backwards) for side in sides)
            if a.size == b.size:
                b.parts = [a] if a is not b else []
            elif (rest := divide(a.size, b.size)) is not None:
                _refine(a, b, Dimension(rest), sides[0], backwards)
            elif (rest := divide(b.size, a.size)) is not None:
                _refine(b, a, Dimension(rest), sides[1], backwards)
            else:
                sides[0].appendleft(a)
                sides[1].appendleft(b)
                break
        for side in sides:
            side.reverse()


def _take(side: deque[Dimension], backwards: bool) -> Dimension:
    head, *rest = _leaves([side.popleft()])[:: -1 if backwards else 1]
    side.extendleft(reversed(rest))
    return head


def _refine(
    large: Dimension, small: Dimension, rest: Dimension, side: deque[Dimension], backwards: bool
) -> None:
    large.parts = [rest, small] if backwards else [small, rest]
    side.appendleft(rest)
