"""Measured tables in the docs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from graphshard.format.files import atomic

PLANNER_PAGE = Path(__file__).parents[1] / "docs" / "planner.md"


def row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def write_table(page: Path, heading: str, titles: Sequence[str], rows: Iterable[str]) -> None:
    """Replace the first table below `heading`."""
    before, found, after = page.read_text(encoding="utf-8").partition(f"{heading}\n")
    table = "".join(f"{line}\n" for line in (row(titles), "|---" * len(titles) + "|", *rows))
    after, count = re.subn(r"(?m)(^\|.*\n)+", lambda _: table, after, count=1)
    if not count:
        raise ValueError(f"{page} has no table below {heading}")
    with atomic(page) as scratch:
        scratch.write_text(before + found + after, encoding="utf-8")
