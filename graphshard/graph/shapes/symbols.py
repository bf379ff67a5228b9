"""The symbols of a model's sizes: where each gets its value, and which sizes are equal."""

import itertools
import keyword
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from random import Random
from typing import NamedTuple

import onnx_ir as ir

from graphshard.sharding import size as sizes
from graphshard.sharding.size import Atom, Shape, Size, at_least
from graphshard.sharding.spec import COORDINATE_PREFIX

_MAX_ROUNDS = 16  # only contradictory equalities need more

_ORDINARY, _SAMPLES = (2**10, 2**16), 256


class Origin(NamedTuple):
    """A symbol is the length of `dim` of `value` at run time, or the value's rank."""

    value: ir.Value
    dim: int | None


class Requirement(NamedTuple):
    """An equality that sizes rely on, to be checked when `node` runs."""

    left: Size
    right: Size
    node: ir.Node | None


class Symbols:
    """Makes symbols, and eliminates one whenever an op ties it to others."""

    def __init__(self) -> None:
        self.origins: dict[str, Origin] = {}
        self.requirements: list[Requirement] = []
        # The node whose constraints are being recorded; None records nothing.
        self.node: ir.Node | None = None
        # Whether a strategy splits a symbol. Two such that broadcast are taken to be equal.
        self.is_split: Callable[[Origin], bool] = lambda origin: False
        # A symbol's size in the typical inputs. Nothing is assumed that those belie.
        self.typical: Callable[[Origin], int | None] = lambda origin: None
        self._ages: dict[str, int] = {}
        self._known: dict[str, Size] = {}
        self._seen: set[str] = set()
        self._fixed: frozenset[str] = frozenset()
        self._counter = itertools.count()

    def new(self, origin: Origin, hint: str | None = None) -> Size:
        """A symbol for a size that only the run will tell. The model's inputs give a `hint`."""
        name = stem = re.sub(r"\W+", "_", hint or "size", flags=re.ASCII).strip("_")
        if not stem.isidentifier() or keyword.iskeyword(stem) or COORDINATE_PREFIX in stem:
            name = stem = "size"
        while name in self.origins or name == "size":
            name = f"{stem}_{next(self._counter)}"
        self.origins[name] = origin
        self._ages[name] = 0 if hint else len(self.origins)
        return sizes.symbol(name)

    def measured(self) -> set[ir.Value]:
        """The values whose shapes give symbols their sizes, and which must therefore stay."""
        return {origin.value for origin in self.origins.values()}

    def resolve(self, size: Size) -> Size:
        """`size` without the atoms that have been eliminated."""
        if isinstance(size, int) or not self._known:
            return size
        for _ in range(_MAX_ROUNDS):
            if not any(atom.text in self._known for atom in sizes.atoms(size)):
                break
            size = sizes.substitute(size, self._known)
        return size

    def note(self, shape: Sequence[Size]) -> Shape:
        """Resolve sizes that a value is about to be given."""
        resolved = tuple(map(self.resolve, shape))
        self._seen.update(atom.text for size in resolved for atom in sizes.atoms(size))
        return resolved

    def equate(self, left: Size, right: Size, *, always: bool = False) -> Size:
        """Record that two sizes are equal in any run that succeeds. Returns that size."""
        left, right = self.resolve(left), self.resolve(right)
        if left != right and (self.node or always) and not self.unclamp(left, right):
            solution = self._solve(left - right)
            if solution or always:
                self.requirements.append(Requirement(left, right, self.node))
            if solution:
                self._known[solution[0].text] = solution[1]
        return self.resolve(right if isinstance(right, int) else left)

    def broadcast(self, left: Size, right: Size) -> Size:
        left, right = self.resolve(left), self.resolve(right)
        exact = sizes.broadcast(left, right)
        if isinstance(left, int) or isinstance(right, int) or exact in (left, right):
            return exact
        for small, other in (left, right), (right, left):
            if small == sizes.minimum(other, 1):
                return other
        if self.differ(left, right):
            return exact
        if self._follows(left) and self._follows(right):
            self.equate(left, right)
        elif not self.unclamp(left, right):
            self.equate_if_alike(left, right)
        return sizes.broadcast(self.resolve(left), self.resolve(right))

    def differ(self, left: Size, right: Size) -> bool:
        """Whether two sizes are known to differ for the typical inputs."""
        names = sizes.symbols(left - right) & self.origins.keys()
        given = {n: size for n in names if (size := self.typical(self.origins[n])) is not None}
        gap = sizes.substitute(left - right, given) if given else 0
        return isinstance(gap, int) and gap != 0

    def _follows(self, size: Size) -> bool:
        """A size that is measured inside the model is no batch: it may be 1, and broadcast."""
        origins = (self.origins.get(name) for name in sizes.symbols(size))
        if at_least(1, size) or self.age(size):
            return False
        return any(o and self.is_split(o) for o in origins)

    def require(self, left: Size, right: Size) -> None:
        """Have it checked at run time that two sizes are equal, and learn nothing from it."""
        if self.node and self.resolve(left) != self.resolve(right):
            self.requirements.append(Requirement(left, right, self.node))

    def equate_if_alike(self, left: Size, right: Size) -> None:
        """Assume that two spellings are one size, if they agree on a sample of ordinary inputs.

        Exporters derive a length after strided convolutions in ways that differ for tiny inputs.
        """
        names = sorted(sizes.symbols(left))
        if not names or set(names) != sizes.symbols(right):
            return
        random = Random(0)
        samples = ({name: random.randrange(*_ORDINARY) for name in names} for _ in range(_SAMPLES))
        if all(sizes.evaluate(left - right, sample, 0) == 0 for sample in samples):
            self.equate(left, right)

    def divide(self, total: Size, part: Size) -> Size:
        """The quotient of sizes where the op fails unless there is no remainder."""
        if isinstance(part, sizes.Expr) and sizes.divide(total, part) is None:
            quotient = sizes.divide(unclamped(total), part)
            if quotient is not None:  # as for `table[:seq].view(seq, -1)`
                self.unclamp(total, part * quotient)
        return self.resolve(total) // self.resolve(part)

    def unclamp(self, left: Size, right: Size) -> bool:
        """Assume that slices such as `table[:seq]` stay in range, if that makes two sizes equal."""
        clamps = _clamps(left) | _clamps(right)
        if not self.node or left == right or unclamped(left) != unclamped(right):
            return False
        if (_clamps(left) and _clamps(right)) or any(a.text in self._fixed for a in clamps):
            return False
        for atom, inner in clamps.items():
            self.requirements.append(Requirement(atom.size, inner, self.node))
            self._known[atom.text] = inner
        return True

    @contextmanager
    def scope(self) -> Iterator[None]:
        """A subgraph, which may never run: what it proves says nothing about sizes outside it."""
        known, fixed = dict(self._known), self._fixed
        seen, self._fixed = set(self._seen), frozenset(self._seen)
        yield
        self._known, self._fixed, self._seen = known, fixed, seen

    def age(self, size: Size) -> int:
        """0 if the inputs' shapes give `size`; otherwise higher, the later it is known."""
        return max((self._ages.get(name, 0) for name in sizes.symbols(size)), default=0)

    def _solve(self, zero: Size) -> tuple[Atom, Size] | None:
        solutions = []
        for monomial, count in sizes.terms(zero).items():
            if len(monomial) != 1 or monomial[0].text in self._fixed:
                continue
            (atom,) = monomial
            rest = sizes.divide(count * atom.size - zero, count)
            if rest is None or atom in sizes.atoms(rest) or self.age(rest) > self.age(atom.size):
                continue
            if atom.function or at_least(rest, 0):
                solutions.append((atom, rest))

        def preference(solution: tuple[Atom, Size]) -> tuple[bool, bool, int]:
            atom = solution[0]
            order = 0 if atom.function else list(self.origins).index(atom.text)
            return atom.function == "broadcast", not atom.function, order

        return max(solutions, key=preference, default=None)


def unclamped(size: Size) -> Size:
    while clamps := _clamps(size):
        size = sizes.substitute(size, {atom.text: inner for atom, inner in clamps.items()})
    return size


def _clamps(size: Size) -> dict[Atom, Size]:
    """Each `min(limit, inner)` in `size`. A limit of 1 is left: that is meant to broadcast."""
    return {
        atom: inner
        for atom in sizes.atoms(size)
        if atom.function == "min"
        for limit, inner in (atom.arguments, atom.arguments[::-1])
        if isinstance(limit, int) and limit > 1
    }
