"""The speed-ups as a bar chart, in colours that read on a light page and on a dark one."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from tools.bench.results import Comparison
from tools.bench.table import opponent

INK, MET, MISSED = "#7b828c", "#3987e5", "#d9731a"
STYLE = {
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "graphshard",  # the same figures give the same file
    "font.family": "sans-serif",
    "font.sans-serif": ["Arial", "Helvetica", "DejaVu Sans"],
    "font.size": 10,
} | dict.fromkeys(["text.color", "axes.edgecolor", "xtick.color", "ytick.color"], INK)
LONGEST = 3


def draw(comparisons: Sequence[Comparison], path: Path) -> None:
    """A bar for each target that asks for a speed-up."""
    shown = [each for each in comparisons if each.target.at_least]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, 0.9 + 0.27 * len(shown)), layout="constrained")
        axes = figure.subplots()
        for line, each in enumerate(shown):
            length, target = min(each.ratio, LONGEST), each.target.at_least or 0
            axes.barh(line, length, height=0.55, color=MET if each.met else MISSED)
            axes.vlines(target, line - 0.42, line + 0.42, color=INK, linewidth=2)
            remark = ", off scale" if each.ratio > LONGEST else "" if each.met else ", short"
            label = f"{each.ratio:.2f}×{remark}"
            axes.text(max(length, target) + 0.04, line, label, va="center")
        labels = [f"{each.row.title} vs {opponent(each.target)}" for each in shown]
        axes.set_yticks(range(len(shown)), labels)
        axes.set_xticks(range(LONGEST + 1), [f"{n}×" for n in range(LONGEST + 1)])
        axes.set(xlim=(0, LONGEST + 1.1), ylim=(len(shown) - 0.4, -0.6))
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)
        figure.suptitle("How many times as fast graphshard is. Upright marks are targets.")
        figure.savefig(path, format="svg", transparent=True, metadata={"Date": None})
