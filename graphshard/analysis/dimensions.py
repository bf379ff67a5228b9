"""The model's dimensions: the classes of factors that rules call the same."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphshard.graph.facts import shape_of
from graphshard.rules.op_sharding import Kind, OpSharding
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
    repeated: bool = False  # some value has it twice
    holders: dict[ir.Value, list[int]] = field(default_factory=dict)


def is_matrix(value: ir.Value) -> bool:
    return sum(size != 1 for size in shape_of(value) or ()) > 1


def _is_constant_vector(value: ir.Value) -> bool:
    return value.is_initializer() and sum(size != 1 for size in shape_of(value) or ()) == 1


def _leaves(classes: Iterable[Dimension]) -> list[Dimension]:
    found: list[Dimension] = []
    for top in classes:
        if not top.parts:
            found.append(top)
            continue
        leaves, stack = [], top.parts[::-1]
        while stack:
            part = stack.pop()
            while len(part.parts) == 1 and part.parts[0].parts:
                part.parts = part.parts[0].parts
            if part.parts:
                stack += part.parts[::-1]
            else:
                leaves.append(part)
        top.parts = leaves  # keeps chains short
        found += leaves
    return found


class Dimensions:
    def __init__(self, op_shardings: Sequence[OpSharding]) -> None:
        self._of_value: dict[ir.Value, list[list[Dimension]]] = {}
        self._of_label: dict[OpSharding, list[list[Dimension]]] = {}
        # Exporters merge equal constants, such as all norms' ones. That joins no dimensions.
        self.shared_vectors: set[ir.Value] = set()
        for sharding in op_shardings:
            self._join_op(sharding)
        self._join_equal_symbols()
        for table in (*self._of_value.values(), *self._of_label.values()):
            table[:] = map(_leaves, table)
        self._describe(op_shardings)

    @property
    def values(self) -> Iterable[ir.Value]:
        return self._of_value

    def of(self, value: ir.Value) -> list[list[Dimension]]:
        """For each of the value's dimensions, its factors' classes, outermost first."""
        return self._of_value.get(value, [])

    def of_label(self, sharding: OpSharding, label: int) -> list[Dimension]:
        return self._of_label[sharding][label]

    def places(self, run: Sequence[Dimension]) -> Iterator[tuple[ir.Value, int, Size]]:
        """Each value with these adjacent factors just once, the dimension, and the size outside."""
        for value, dims in run[0].holders.items():
            if len(dims) == 1:
                factors = self._of_value[value][dims[0]]
                at = factors.index(run[0])
                if factors[at : at + len(run)] == list(run):
                    yield value, dims[0], product(factor.size for factor in factors[:at])

    def _join_op(self, sharding: OpSharding) -> None:
        known: dict[int, list[Dimension]] = {}

        def classes(numbers: Sequence[int]) -> list[Dimension]:
            for number in numbers:
                if number not in known:
                    known[number] = _new(sharding.sizes[number])
            return [part for number in numbers for part in known[number]]

        for port in sharding.operands + sharding.results:
            table = self._of_value.setdefault(port.value, [])
            if table and _is_constant_vector(port.value):
                self.shared_vectors.add(port.value)
                continue
            for dim, (size, numbers) in enumerate(zip(port.shape or (), port.dims, strict=True)):
                tied = numbers and sharding.kinds[numbers[0]] is not Kind.RESIZED
                # Mostly a dimension is one label, and one of the two can take the other's classes.
                same = tied and len(numbers) == 1 and sharding.sizes[numbers[0]] == size
                if dim == len(table):
                    table.append(known[numbers[0]] if same and numbers[0] in known else _new(size))
                if same and known.setdefault(numbers[0], table[dim]) is table[dim]:
                    continue
                if tied:
                    _unify(table[dim], classes(numbers))
        self._of_label[sharding] = [classes([number]) for number in range(len(sharding.sizes))]
        if sharding.reason and sharding.operands and sharding.results:
            # An op without a rule most likely keeps its batch where it was.
            first, result = self.of(sharding.operands[0].value), self.of(sharding.results[0].value)
            if first and result and _size(first[0]) == _size(result[0]):
                _unify(first[0], result[0])

    def _join_equal_symbols(self) -> None:
        first: dict[Size, Dimension] = {}
        for table in self._of_value.values():
            for factor in _leaves(part for classes in table for part in classes):
                if not isinstance(factor.size, int):
                    _unify([first.setdefault(factor.size, factor)], [factor])

    def _describe(self, op_shardings: Sequence[OpSharding]) -> None:
        for value, table in self._of_value.items():
            for dim, factors in enumerate(table):
                for factor in factors:
                    factor.repeated |= value in factor.holders
                    factor.holders.setdefault(value, []).append(dim)
        # What lacks a rule forbids nothing: it falls back, and the user hears of it.
        for sharding in (sharding for sharding in op_shardings if not sharding.reason):
            for factors, kind in zip(self._of_label[sharding], sharding.kinds, strict=True):
                for factor in () if kind is Kind.FREE else factors:
                    factor.whole |= kind is Kind.WHOLE
                    factor.crossed |= kind is Kind.CROSSED
            for port in sharding.ports if Kind.RESIZED in sharding.kinds else ():
                for factors, labels in zip(self.of(port.value), port.dims, strict=True):
                    if labels and sharding.kinds[labels[0]] is Kind.RESIZED:
                        for factor in factors:
                            factor.resized = factor.crossed = True


def _new(size: Size) -> list[Dimension]:
    return [] if size in (0, 1) else [Dimension(size)]


def _size(classes: Iterable[Dimension]) -> Size:
    return product(part.size for part in classes)


def _unify(first: list[Dimension], second: list[Dimension]) -> None:
    """Join two factorings of one size from both ends, as far as they agree."""
    if first == second:
        return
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
