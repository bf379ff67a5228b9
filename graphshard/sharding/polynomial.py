"""The one form in which a size is kept: a polynomial with integer coefficients, over atoms."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from graphshard.sharding.sharing import Pool, memoized

_PROOF_STEPS = 4  # each step doubles the cases


class Atom(NamedTuple):
    """A variable of a polynomial: a symbol, or a function of two sizes."""

    text: str
    function: str = ""
    arguments: tuple[Size, ...] = ()

    @property
    def size(self) -> Expr:
        return _alone(self)


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A size that depends on symbols. Equal ones are the same object."""

    __slots__ = ("__weakref__", "terms", "text")
    terms: Mapping[Monomial, int]
    text: str

    def __new__(cls, terms: Mapping[Monomial, int]) -> Expr:
        made = super().__new__(cls)
        made.terms = dict(sorted(terms.items(), key=lambda term: _order(term[0])))
        made.text = " + ".join(map(_spell, made.terms.items())).replace("+ -", "- ")
        return _EXPRESSIONS.add(made.text, made)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.terms,)

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: Size) -> Size:
        return _add(self, other)

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self


Size: TypeAlias = int | Expr
_EXPRESSIONS: Pool[Expr] = Pool()


def divide(size: Size, divisor: Size) -> Size | None:
    """The exact quotient, or None unless `divisor` always divides `size`."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    return _long_division(size, divisor) if divisor != 0 else None


def at_least(a: Size, b: Size) -> bool:
    """Whether `a >= b` can be proved."""
    difference = a - b
    return difference >= 0 if isinstance(difference, int) else _never_negative(difference)


def as_atom(size: Size) -> Atom | None:
    match list(terms(size).items()):
        case [((atom,), 1)]:
            return atom
    return None


def terms(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Expr) else {(): size} if size else {}


@memoized
def _alone(atom: Atom) -> Expr:
    return Expr({(atom,): 1})


def _order(monomial: Monomial) -> tuple[int, Monomial]:
    return -len(monomial), monomial


def _spell(term: tuple[Monomial, int]) -> str:
    monomial, count = term
    names = "*".join(atom.text for atom in monomial)
    if not names:
        return str(count)
    return {1: names, -1: f"-{names}"}.get(count, f"{count}*{names}")


def _from_terms(counts: Mapping[Monomial, int]) -> Size:
    kept = {monomial: count for monomial, count in counts.items() if count}
    return Expr(kept) if any(kept) else kept.get((), 0)


@memoized
def _add(a: Size, b: Size) -> Size:
    counts = Counter(terms(a))
    counts.update(terms(b))
    return _from_terms(counts)


@memoized
def _multiply(a: Size, b: Size) -> Size:
    counts: Counter[Monomial] = Counter()
    for left, left_count in terms(a).items():
        for right, right_count in terms(b).items():
            counts[tuple(sorted(left + right))] += left_count * right_count
    return _from_terms(counts)


@memoized
def _long_division(size: Size, divisor: Size) -> Size | None:
    lead, lead_count = next(iter(terms(divisor).items()))
    quotient: Size = 0
    while size != 0:
        monomial, count = next(iter(terms(size).items()))
        if count % lead_count or Counter(lead) - Counter(monomial):
            return None
        rest = tuple(sorted((Counter(monomial) - Counter(lead)).elements()))
        term = _from_terms({rest: count // lead_count})
        quotient, size = quotient + term, size - term * divisor
    return quotient


@memoized
def floor_divide(size: Size, divisor: Size) -> Size:
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor else 0  # an empty tensor has no units to count
    if (exact := divide(size, divisor)) is not None:
        return exact
    whole: Size = 0
    if isinstance(divisor, int) and divisor > 0:
        # One spelling for (h - 2)//2 + 1, h//2, (2*h)//4 and (h//1)//2.
        whole = _from_terms({m: count // divisor for m, count in terms(size).items()})
        rest = {m: count % divisor for m, count in terms(size).items()}
        common = math.gcd(divisor, *(count for m, count in rest.items() if m))
        size, divisor = _from_terms({m: c // common for m, c in rest.items()}), divisor // common
        if isinstance(size, int):
            return whole
        inner = as_atom(size)
        if inner and inner.function == "floordiv" and at_least(inner.arguments[1], 1):
            return whole + floor_divide(inner.arguments[0], inner.arguments[1] * divisor)
    left, right = (s if isinstance(s, int) or as_atom(s) else f"({s})" for s in (size, divisor))
    return whole + Atom(f"({left}//{right})", "floordiv", (size, divisor)).size


@memoized
def _never_negative(size: Size, steps: int = _PROOF_STEPS) -> bool:
    if isinstance(size, int):
        return size >= 0
    if all(count > 0 and all(map(_atom_never_negative, m)) for m, count in size.terms.items()):
        return True
    for monomial, count in size.terms.items():
        if len(monomial) != 1 or not steps:
            continue
        (atom,) = monomial
        cases = (size + count * (argument - atom.size) for argument in atom.arguments)
        if atom.function in ("min", "max"):
            one_is_enough = (atom.function == "max") == (count > 0)
            return (any if one_is_enough else all)(_never_negative(c, steps - 1) for c in cases)
        if atom.function == "floordiv" and count < 0 and _atom_never_negative(atom):
            return _never_negative(next(cases), steps - 1)
    return False


def _atom_never_negative(atom: Atom) -> bool:
    return (any if atom.function == "max" else all)(map(_never_negative, atom.arguments))
