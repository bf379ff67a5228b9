"""Symbolic sizes: integer polynomials whose variables are symbols, quotients, minima and maxima.

Equal polynomials are equal objects, so `==` means "equal whatever the inputs". Symbols are never
negative. A size without symbols is a plain `int`. `str` gives Python syntax that `parse` reads.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias, TypeGuard

from graphshard.sharding.polynomial import Atom as Atom
from graphshard.sharding.polynomial import Expr as Expr
from graphshard.sharding.polynomial import Size as Size
from graphshard.sharding.polynomial import as_atom as as_atom
from graphshard.sharding.polynomial import at_least as at_least
from graphshard.sharding.polynomial import divide as divide
from graphshard.sharding.polynomial import floor_divide
from graphshard.sharding.polynomial import terms as terms
from graphshard.sharding.sharing import memoized

Shape: TypeAlias = tuple[Size, ...]

DEFAULT_SIZE = 16  # what a dynamic dimension counts as, when nobody gives its size


def symbol(name: str) -> Expr:
    """The size called `name`, a Python identifier."""
    return Atom(name).size


def is_static(sizes: Shape) -> TypeGuard[tuple[int, ...]]:
    return Expr not in map(type, sizes)


def static(sizes: Iterable[Size]) -> tuple[int, ...]:
    """Sizes that have no symbols, as the integers that they are."""
    if not is_static(given := tuple(sizes)):
        raise ValueError(f"the sizes {given} are not static")
    return given


def with_length(shape: Shape, dim: int, length: Size) -> Shape:
    return (*shape[:dim], length, *shape[dim + 1 :])


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def ceil_divide(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


@memoized
def minimum(a: Size, b: Size) -> Size:
    return b if at_least(a, b) else a if at_least(b, a) else _apply("min", a, b)


@memoized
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


@memoized
def atoms(size: Size) -> tuple[Atom, ...]:
    """Every atom of `size`, at any depth."""
    found: list[Atom] = []
    for monomial in terms(size):
        for atom in monomial:
            found += atom, *(inner for argument in atom.arguments for inner in atoms(argument))
    return tuple(dict.fromkeys(found))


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

    def number(atom: Atom) -> int:
        if not atom.function:
            return values.get(atom.text, default)
        result = FUNCTIONS[atom.function](*(evaluate(a, values, default) for a in atom.arguments))
        assert isinstance(result, int)
        return result

    return sum(count * math.prod(map(number, monomial)) for monomial, count in size.terms.items())


@memoized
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


def _apply(function: str, a: Size, b: Size) -> Size:
    a, b = sorted((a, b), key=str)
    return Atom(f"{function}({a}, {b})", function, (a, b)).size


FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "floordiv": floor_divide,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}
_OPERATORS: dict[type, Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: floor_divide,
}
