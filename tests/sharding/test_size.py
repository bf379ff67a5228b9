"""Symbolic sizes against the same arithmetic on plain integers."""

import itertools
import operator
import random

import pytest

from graphshard.sharding import size as sizes
from graphshard.sharding.size import at_least, divide, evaluate, parse, substitute, symbol

A, B = symbol("a"), symbol("b")
POINTS = [{"a": a, "b": b} for a, b in itertools.product([0, 1, 2, 5, 12], repeat=2)]
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (operator.floordiv, operator.floordiv),
    (operator.mod, operator.mod),
    (sizes.minimum, min),
    (sizes.maximum, max),
]


def random_size(chance, depth):
    """A size, and its value at each point; None where it divides by less than 1."""
    if not depth:
        leaf = chance.choice(["a", "b", "a", 1, 2, 3, 4])
        size = symbol(leaf) if isinstance(leaf, str) else leaf
        return size, [point.get(leaf, leaf) for point in POINTS]
    symbolic, plain = chance.choice(OPERATIONS)
    left, lefts = random_size(chance, depth - 1)
    right, rights = random_size(chance, chance.randrange(depth))
    divides = plain in (operator.floordiv, operator.mod)
    if divides and right == 0:
        return left, lefts
    return symbolic(left, right), [
        None if None in (x, y) or (divides and y < 1) else plain(x, y)
        for x, y in zip(lefts, rights, strict=True)
    ]


@pytest.mark.parametrize("seed", range(4))
def test_agrees_with_integers(seed):
    chance = random.Random(seed)
    for _ in range(150):
        size, values = random_size(chance, 3)
        assert parse(str(size)) == size
        for point, value in zip(POINTS, values, strict=True):
            if value is not None:
                assert evaluate(size, point, 0) == value, (size, point)
                assert value >= 0 or not at_least(size, 0), (size, point)


def test_equal_sizes_are_equal_however_they_are_spelled():
    assert (A + B) * (A - B) == A * A - B * B
    assert (A - 2) // 2 + 1 == A // 2 == (2 * A) // 4
    assert A // 2 // 3 == A // 6
    assert (A * B) // A == B
    assert A - A == 0
    assert sizes.minimum(A, A + 1) == A
    assert sizes.maximum(A, B) == sizes.maximum(B, A)


def test_division_is_exact_or_refused():
    assert divide(6 * A * B + 3 * A, 3 * A) == 2 * B + 1
    assert [divide(A, 2), divide(A + 1, A), divide(7, 2), divide(A, 0)] == [None] * 4


def test_broadcast_allows_for_a_size_of_one():
    both = sizes.broadcast(A, B)
    assert [evaluate(both, {"a": a, "b": b}, 0) for a, b in [(1, 5), (5, 1), (0, 1)]] == [5, 5, 0]
    assert sizes.broadcast(both, A) == both
    assert substitute(both, {"b": A}) == A


@pytest.mark.parametrize("text", ["", "a b", "a / 2", "a ** 2", "1.5", "f(a, b)", "a.b", "'a'"])
def test_parses_nothing_but_sizes(text):
    with pytest.raises(ValueError, match="not a size"):
        parse(text)
