"""Symbolic sizes: integer polynomials whose variables are symbols, quotients, minima and maxima.

Equal polynomials are equal objects, so `==` means "equal whatever the inputs". Symbols are never
negative. A size without symbols is a plain `int`. `str` gives Python syntax that `parse` reads.
"""

from __future__ import annotations

import ast
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import TypeAlias


@dataclass(frozen=True, order=True)
class Atom:
    """A variable of a polynomial: a symbol, or a function of two sizes."""

    text: str
    function: str = field(default="", compare=False)
    arguments: tuple[Size, ...] = field(default=(), compare=False)

    @property
    def size(self) -> Expr:
        return Expr({(self,): 1})


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A size that depends on symbols."""

    __slots__ = ("terms", "text")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _order(term[0])))
        self.text = " + ".join(map(_spell, self.terms.items())).replace("+ -", "- ")

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.text == other.text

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
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]
_cached = lru_cache(maxsize=1 << 14)


def symbol(name: str) -> Expr:
    """The size called `name`, a Python identifier."""
    return Atom(name).size


def static(sizes: Iterable[Size]) -> tuple[int, ...]:
    """Sizes that have no symbols, as the integers that they are."""
    given = tuple(sizes)
    numbers = tuple(size for size in given if isinstance(size, int))
    if len(numbers) < len(given):
        raise ValueError(f"the sizes {given} are not static")
    return numbers


def product(sizes: Iterable[Size]) -> Size:
    return reduce(operator.mul, sizes, 1)


def ceil_divide(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def minimum(a: Size, b: Size) -> Size:
    return b if at_least(a, b) else a if at_least(b, a) else _apply("min", a, b)


def maximum(a: Size, b: Size) -> Size:
    if at_least(a, b) or at_least(b, a):
        return a if at_least(a, b) else b
    for nested, floor in (a, b), (b, a):
        # max(max(n - 1, 0) - 1, 0) is max(n - 2, 0).
        shift = terms(nested).get((), 0)
        if (atom := as_atom(nested - shift)) and atom.function == "max":
            for idle, other in atom.arguments, atom.arguments[::-1]:
                if at_least(floor, idle + shift):
                    return maximum(other + shift, floor)
    return _apply("max", a, b)


def clamp(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high)


def broadcast(a: Size, b: Size) -> Size:
    """The size that two dimensions broadcast to, given that they do."""
    for one, other in (a, b), (b, a):
        if other == 1 or other == one or (isinstance(one, int) and one != 1):
            return one
        if (atom := as_atom(one)) and atom.function == "broadcast" and other in atom.arguments:
            return one
    return _apply("broadcast", a, b)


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


def atoms(size: Size) -> Iterator[Atom]:
    """Every atom of `size`, at any depth."""
    for monomial in terms(size):
        for atom in monomial:
            yield atom
            for argument in atom.arguments:
                yield from atoms(argument)


def symbols(size: Size) -> set[str]:
    return {atom.text for atom in atoms(size) if not atom.function}


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """Replace the atoms whose text is in `values`, and simplify."""
    if isinstance(size, int):
        return size

    def replace(atom: Atom) -> Size:
        if atom.text in values:
            return values[atom.text]
        if not atom.function:
            return atom.size
        replaced = FUNCTIONS[atom.function](*(substitute(a, values) for a in atom.arguments))
        return replaced if replaced == atom.size else substitute(replaced, values)

    return sum(count * product(map(replace, monomial)) for monomial, count in size.terms.items())


def evaluate(size: Size, values: Mapping[str, int], default: int) -> int:
    """The number that `size` stands for; a symbol that `values` lacks counts as `default`."""
    if isinstance(size, int):
        return size
    result = substitute(size, {name: values.get(name, default) for name in symbols(size)})
    assert isinstance(result, int)
    return result


@_cached
def parse(text: str) -> Size:
    """Read what `str` wrote. Raises ValueError for anything else."""

    def read(node: ast.expr) -> Size:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return symbol(name)
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](read(left), read(right))
            case ast.Call(ast.Name(function), [left, right]) if function in FUNCTIONS:
                return FUNCTIONS[function](read(left), read(right))
        raise ValueError(f"{text!r} is not a size")

    try:
        return read(ast.parse(text, mode="eval").body)
    except SyntaxError:
        raise ValueError(f"{text!r} is not a size") from None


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


def _apply(function: str, a: Size, b: Size) -> Size:
    a, b = sorted((a, b), key=str)
    return Atom(f"{function}({a}, {b})", function, (a, b)).size


@_cached
def _add(a: Size, b: Size) -> Size:
    counts = Counter(terms(a))
    counts.update(terms(b))
    return _from_terms(counts)


@_cached
def _multiply(a: Size, b: Size) -> Size:
    counts: Counter[Monomial] = Counter()
    for left, left_count in terms(a).items():
        for right, right_count in terms(b).items():
            counts[tuple(sorted(left + right))] += left_count * right_count
    return _from_terms(counts)


@_cached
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


@_cached
def _floor_divide(size: Size, divisor: Size) -> Size:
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
            return whole + _floor_divide(inner.arguments[0], inner.arguments[1] * divisor)
    left, right = (s if isinstance(s, int) or as_atom(s) else f"({s})" for s in (size, divisor))
    return whole + Atom(f"({left}//{right})", "floordiv", (size, divisor)).size


_PROOF_STEPS = 4  # each step doubles the cases


@_cached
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


FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "floordiv": _floor_divide,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}
_OPERATORS: dict[type, Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: _floor_divide,
}
