"""Numbers, lists and tables as reports spell them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from graphshard.sharding import Mesh

_Item = TypeVar("_Item")


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def printable(text: str) -> str:
    r"""A model's names must not break a line, or steer the terminal.

    >>> print(printable("é\n\x1b[2J"))
    é\n\x1b[2J
    """
    return text if text.isprintable() else repr(text)[1:-1]


def as_table(rows: Iterable[Sequence[str]]) -> str:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def some(names: Sequence[str], limit: int = 2) -> str:
    return ", ".join(names[:limit]) + (", ..." if len(names) > limit else "")


def runs(numbers: Sequence[int]) -> str:
    """
    >>> runs([0, 1, 2, 5, 7, 8])
    '0-2, 5, 7-8'
    """
    steps = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    found = [[number for _, number in run] for _, run in steps]
    return some([f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in found], limit=4)


def ranks(numbers: Sequence[int], mesh: Mesh) -> str:
    """By their place in the mesh, where a list would be too long.

    >>> ranks(range(1, 40, 4), Mesh("dp=16,tp=4")), ranks([1, 5], Mesh("dp=2,tp=4"))
    ('dp 0-9 × tp 1', '1, 5')
    """
    if not (listed := runs(numbers)).endswith("..."):
        return listed
    places = list(map(mesh.coordinates, numbers))
    spans = {axis: sorted({place[axis] for place in places}) for axis in mesh}
    if math.prod(map(len, spans.values())) > len(numbers):
        return listed
    return " × ".join(f"{axis} {runs(at)}" for axis, at in spans.items() if len(at) < mesh[axis])


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def percent(part: float, whole: float) -> str:
    """
    >>> percent(1, 2), percent(1, 4096)
    ('50.0%', '0.024%')
    """
    share = 100 * part / whole if whole else 0
    return f"{share:.2g}%" if 0 < share < 1 else f"{share:.1f}%"


def count(number: int) -> str:
    """
    >>> count(999), count(1_240_000)
    ('999', '1.2 M')
    """
    thousands = min((len(str(number)) - 1) // 3, 6)
    return f"{number / 1000**thousands:.1f} {' kMGTPE'[thousands]}" if thousands else str(number)


def duration(seconds: float) -> str:
    """
    >>> duration(0.0000421), duration(0.25), duration(3)
    ('42.1 µs', '250.0 ms', '3.0 s')
    """
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:,.1f} {unit}"
