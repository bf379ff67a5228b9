"""An explanation as plain text."""

from collections.abc import Callable, Sequence
from textwrap import indent

from rich.filesize import decimal

from graphshard.report.balance import imbalances
from graphshard.report.explanation import Explanation, RankShare
from graphshard.report.why import Account, Answer, WhyStep
from graphshard.report.words import (
    as_table,
    count,
    duration,
    grouped,
    percent,
    plural,
    printable,
    ranks,
    some,
)

MAX_RANK_ROWS = 16
MAX_STEPS = 24


def summary(report: Explanation) -> str:
    """A few lines: the mesh, the largest rank's share, the communication and the fallbacks."""
    fields = "weight_bytes", "activation_bytes", "flops"
    weights, activations, flops = (max(getattr(r, f) for r in report.ranks) for f in fields)
    kinds = grouped(report.collectives, lambda each: (each.op, *each.axes))
    sent = ", ".join(f"{len(g)} {g[0].op} over {'+'.join(g[0].axes)}" for g in kinds)
    ops = grouped(report.fallbacks, lambda each: each.op)
    gathered = ", ".join(f"{len(group)} {group[0].op}" for group in ops)
    rows = [
        *_heading(report),
        ["weights", f"{_share(decimal, weights, report.weight_bytes)} on the largest rank"],
        ["flops", f"{_share(count, flops, report.flops)} on the busiest rank"],
        ["activations", f"{decimal(activations)} at the peak"],
        ["collectives", sent or "none"],
        ["fallbacks", gathered and f"{gathered}; `graphshard explain` says why"],
    ]
    return as_table([name, text or "none"] for name, text in rows)


def full_text(report: Explanation) -> str:
    sections = as_table(_heading(report)), _ranks(report), _weights(report), _collectives(report)
    return "\n\n".join([*sections, _fallbacks(report)])


def why_text(answer: Answer) -> str:
    folded = (
        f"{name} is no tensor of the sharded model: it is unused, has been merged into other "
        "values, or is a size or constant that every rank has whole"
        for name in answer.folded
    )
    return "\n\n".join([*map(_account, answer.values), *folded])


def _account(account: Account) -> str:
    sections = [printable(f"{account.value}: {account.spec}") + f"\n{printable(account.about)}"]
    for axis, steps in account.steps.items():
        sections.append(f"{steps[0].state} along {axis}\n{indent(_steps(steps), '  ')}")
    if account.moves:
        sections.append("\n  ".join(["communicated", *account.moves]))
    return "\n\n".join(sections)


def _steps(steps: Sequence[WhyStep]) -> str:
    rows = [[step.value, step.state, step.text] for step in steps]
    if (extra := len(rows) - MAX_STEPS) > 1:
        rows[MAX_STEPS // 2 : -MAX_STEPS // 2] = [["...", "", f"{extra} more steps: see --json"]]
    return as_table(rows)


def _heading(report: Explanation) -> list[list[str]]:
    rows = [["mesh", f"{report.mesh} ({plural(report.mesh.size, 'rank')})"]]
    if sizes := ", ".join(f"{name}={size}" for name, size in report.sizes.items()):
        assumed = (
            "all" if len(report.assumed) == len(report.sizes) > 1 else ", ".join(report.assumed)
        )
        rows.append(
            ["sizes", sizes + (assumed and f" ({assumed} assumed: give --dim or --inputs)")]
        )
    return rows


def _ranks(report: Explanation) -> str:
    def row(group: Sequence[RankShare]) -> list[str]:
        return [
            ranks([share.rank for share in group], report.mesh),
            _share(decimal, group[0].weight_bytes, report.weight_bytes),
            _share(count, group[0].flops, report.flops),
            decimal(group[0].activation_bytes),
        ]

    groups = report.alike_ranks()
    rows = [["ranks", "weights", "flops", "peak activations"], *map(row, groups[:MAX_RANK_ROWS])]
    if rest := sum(map(len, groups[MAX_RANK_ROWS:])):
        rows.append([f"{rest:,} more", "see --json", "", ""])
    rows.append(["unsharded", decimal(report.weight_bytes), count(report.flops), ""])
    return "\n".join([as_table(rows), *imbalances(report)])


def _weights(report: Explanation) -> str:
    groups = grouped(report.weights, report.weights.__getitem__)
    rows = [[str(len(names)), report.weights[names[0]], some(names)] for names in groups]
    return as_table([["weights", "spec", "names"], *rows]) if rows else "no weights"


def _collectives(report: Explanation) -> str:
    rows = [
        [
            f"{len(group)} {first.op} over {'+'.join(first.axes)}",
            decimal(first.bytes),
            duration(len(group) * first.seconds),
            f"{first.source} -> {first.target}",
            some([each.value for each in group]),
        ]
        for group in report.alike_collectives()
        for first in group[:1]
    ]
    heading = ["collectives", "each on a rank", "predicted", "spec", "values"]
    return as_table([heading, *rows]) if rows else "no collectives"


def _fallbacks(report: Explanation) -> str:
    rows = [
        [f"{len(group)} {group[0].op}", some([each.node for each in group]), group[0].reason]
        for group in report.alike_fallbacks()
    ]
    return as_table([["fallbacks", "nodes", "reason"], *rows]) if rows else "no fallbacks"


def _share(spell: Callable[[int], str], part: int, whole: int) -> str:
    return f"{spell(part)} ({percent(part, whole)})" if whole else spell(part)
