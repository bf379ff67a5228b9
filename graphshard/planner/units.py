"""Amounts of memory, as people write them."""

import math
import re
from fractions import Fraction

from graphshard.errors import InputError

_PREFIXES = ("", "k", "M", "G", "T", "P")
_AMOUNT = re.compile(
    r"(?P<number>\d{1,24}(\.\d{0,24})?|\.\d{1,24})(?P<exponent>e\+?\d{1,2})?"
    r"\s*((?P<prefix>[kmgtp])(?P<binary>i)?)?(b|bytes?)?"
)


def read_bytes(given: object, what: str = "--memory") -> int:
    """
    >>> [read_bytes(text) for text in ("4GB", "4 GiB", "512mb", "1.5G", 1000)]
    [4000000000, 4294967296, 512000000, 1500000000, 1000]
    """
    if match := _AMOUNT.fullmatch(str(given).strip().lower().replace("_", "")):
        power = [prefix.lower() for prefix in _PREFIXES].index(match["prefix"] or "")
        unit = (1024 if match["binary"] else 1000) ** power
        if count := int(Fraction(match["number"] + (match["exponent"] or "")) * unit):
            return count
    raise InputError(f"{what} is {given!r}: give an amount above 0, such as 4GB, 1.5GiB or 512MB")


def spell_bytes(count: float) -> str:
    """To three digits, and rounded up, so that `read_bytes` gives enough.

    >>> spell_bytes(999), spell_bytes(1_230_001), spell_bytes(4e9)
    ('999B', '1.24MB', '4GB')
    """
    whole = math.ceil(count)
    step = 10 ** max(len(str(whole)) - 3, 0)
    rounded = -(-whole // step) * step
    power = min((len(str(rounded)) - 1) // 3, len(_PREFIXES) - 1)
    return f"{rounded / 1000**power:g}{_PREFIXES[power]}B"
