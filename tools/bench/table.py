"""Comparisons as text, for the terminal and for the docs."""

from collections.abc import Iterable

import numpy as np

from tools.bench.results import Comparison, Figures
from tools.bench.row import GRAPHSHARD, Measure, Target

HEADINGS = "work", "against", "graphshard", "the peer", "ratio", "target", "met"


def markdown(comparisons: Iterable[Comparison]) -> str:
    lines: list[tuple[str, ...]] = [HEADINGS, ("---",) * len(HEADINGS)]
    previous = None
    for each in comparisons:
        work = "" if each.row is previous else f"`{each.row.name}`: {each.row.title}"
        lines.append((work, *_cells(each)))
        previous = each.row
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def sentence(comparison: Comparison) -> str:
    peer, _, _, ratio, bound, _ = _cells(comparison)
    verdict = f"; target {bound}: {'met' if comparison.met else 'MISSED'}" if bound else ""
    return f"against {peer}: {ratio}{verdict}"


def amount(figures: Figures, measure: Measure) -> str:
    """A median with its quartiles, or a size."""
    if measure != "time":
        return f"{figures.of(measure) / 1e6:,.0f} MB"
    low, median, high = 1000 * np.percentile(figures.seconds, [25, 50, 75])
    style = ",.0f" if median >= 100 else ".1f"
    return f"{median:{style}} ms ({low:{style}} to {high:{style}})"


def opponent(target: Target) -> str:
    return target.peer if target.subject == GRAPHSHARD else f"{target.peer} (for {target.subject})"


def _cells(comparison: Comparison) -> tuple[str, ...]:
    target = comparison.target
    if target.at_most is not None:
        unit, bound = f"the {target.measure}", f"≤ {target.at_most:g}×"
    else:
        unit, bound = "as fast", f"≥ {target.at_least:g}×" if target.at_least else ""
    return (
        opponent(target),
        amount(comparison.subject, target.measure),
        amount(comparison.peer, target.measure),
        f"{comparison.ratio:.2f}× {unit}",
        bound,
        {True: "yes", False: "**no**", None: ""}[comparison.met],
    )
