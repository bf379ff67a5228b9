"""Sizes that pass through floating point, as in `floor(height * 0.5)`.

Only steps that floating point takes exactly are followed, for any size below 2**24.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

from graphshard.sharding.size import Expr, Size, at_least, ceil_divide

_MAX_TERM = 64


@dataclass(frozen=True)
class Ratio:
    numerator: Size
    denominator: int = 1


Real = Ratio | float | None


def scale(left: Real, right: Real) -> Real:
    if isinstance(right, Ratio):
        left, right = right, left
    left = _exact(left)
    factor = _simple(right)
    if not isinstance(left, Ratio) or factor is None or left.denominator.bit_count() > 1:
        return None
    return Ratio(left.numerator * factor.numerator, left.denominator * factor.denominator)


def shrink(left: Real, right: Real) -> Real:
    """A rounded quotient never crosses an integer, so it may still be rounded to one."""
    left, divisor = _exact(left), _simple(right)
    if not isinstance(left, Ratio) or divisor is None or left.denominator.bit_count() > 1:
        return None
    return Ratio(left.numerator * divisor.denominator, left.denominator * divisor.numerator)


def choose(pick: Callable[[Size, Size], Size], *reals: Real) -> Real:
    """The least or the greatest of whole numbers."""
    ratios = [r for r in map(_exact, reals) if isinstance(r, Ratio) and r.denominator == 1]
    if len(ratios) < len(reals):
        return None
    return from_size(reduce(pick, (ratio.numerator for ratio in ratios)))


def floor(real: Real) -> Real:
    return Ratio(real.numerator // real.denominator) if isinstance(real, Ratio) else None


def ceil(real: Real) -> Real:
    return Ratio(ceil_divide(real.numerator, real.denominator)) if isinstance(real, Ratio) else None


def from_size(size: Size | None) -> Real:
    return Ratio(size) if isinstance(size, Expr) else None if size is None else float(size)


def to_size(real: Real) -> Size | None:
    if not isinstance(real, Ratio):
        return None if real is None or not abs(real) < 2**24 else int(real)
    exact = real.denominator == 1 or at_least(real.numerator, 0)
    return real.numerator // real.denominator if exact else None


def _exact(real: Real) -> Real:
    """A static size beside dynamic ones."""
    is_size = isinstance(real, float) and real.is_integer() and 0 <= real < 2**16
    return Ratio(int(real)) if isinstance(real, float) and is_size else real


def _simple(real: Real) -> Fraction | None:
    if not isinstance(real, float) or not 0 < real <= _MAX_TERM:
        return None
    fraction = Fraction(real)
    return fraction if max(fraction.as_integer_ratio()) <= _MAX_TERM else None
