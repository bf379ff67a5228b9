"""An explanation as plain text."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from rich.filesize import decimal

from graphshard.report.explain import Explanation, RankShare

MAX_RANK_ROWS = 16
_Item = TypeVar("_Item")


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
        ["flops", f"{_share(_count, flops, report.flops)} on the busiest rank"],
        ["activations", f"{decimal(activations)} at the peak"],
        ["collectives", sent or "none"],
        ["fallbacks", gathered and f"{gathered}; `graphshard explain` says why"],
    ]
    return as_table([name, text or "none"] for name, text in rows)


def full_text(report: Explanation) -> str:
    sections = as_table(_heading(report)), _ranks(report), _weights(report), _collectives(report)
    return "\n\n".join([*sections, _fallbacks(report)])


def _heading(report: Explanation) -> list[list[str]]:
    rows = [["mesh", f"{report.mesh} ({report.mesh.size:,} rank{'s' * (report.mesh.size > 1)})"]]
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
            _runs([share.rank for share in group]),
            _share(decimal, group[0].weight_bytes, report.weight_bytes),
            _share(_count, group[0].flops, report.flops),
            decimal(group[0].activation_bytes),
        ]

    groups = grouped(report.ranks, lambda r: (r.weight_bytes, r.flops, r.activation_bytes))
    rows = [["ranks", "weights", "flops", "peak activations"], *map(row, groups[:MAX_RANK_ROWS])]
    if rest := sum(map(len, groups[MAX_RANK_ROWS:])):
        rows.append([f"{rest:,} more", "see --json", "", ""])
    return as_table([*rows, ["unsharded", decimal(report.weight_bytes), _count(report.flops), ""]])


def _weights(report: Explanation) -> str:
    groups = grouped(report.weights, report.weights.__getitem__)
    rows = [[str(len(names)), report.weights[names[0]], _some(names)] for names in groups]
    return as_table([["weights", "spec", "names"], *rows]) if rows else "no weights"


def _collectives(report: Explanation) -> str:
    groups = grouped(report.collectives, lambda c: (c.op, *c.axes, c.bytes, c.source, c.target))
    rows = [
        [
            f"{len(group)} {first.op} over {'+'.join(first.axes)}",
            decimal(first.bytes),
            f"{first.source} -> {first.target}",
            _some([each.value for each in group]),
        ]
        for group in sorted(groups, key=lambda group: -len(group) * group[0].bytes)
        for first in group[:1]
    ]
    heading = ["collectives", "each on a rank", "spec", "values"]
    return as_table([heading, *rows]) if rows else "no collectives"


def _fallbacks(report: Explanation) -> str:
    rows = [
        [f"{len(group)} {group[0].op}", _some([each.node for each in group]), group[0].reason]
        for group in grouped(report.fallbacks, lambda each: (each.op, each.reason))
    ]
    return as_table([["fallbacks", "nodes", "reason"], *rows]) if rows else "no fallbacks"


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def as_table(rows: Iterable[Sequence[str]]) -> str:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _some(names: Sequence[str], limit: int = 2) -> str:
    return ", ".join(names[:limit]) + (", ..." if len(names) > limit else "")


def _runs(ranks: Sequence[int]) -> str:
    """
    >>> _runs([0, 1, 2, 5, 7, 8])
    '0-2, 5, 7-8'
    """
    steps = itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in run] for _, run in steps]
    return _some([f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs], limit=4)


def _share(spell: Callable[[int], str], part: int, whole: int) -> str:
    return f"{spell(part)} ({part / whole:.1%})" if whole else spell(part)


def _count(number: int) -> str:
    """
    >>> _count(999), _count(1_240_000)
    ('999', '1.2 M')
    """
    thousands = min((len(str(number)) - 1) // 3, 6)
    return f"{number / 1000**thousands:.1f} {' kMGTPE'[thousands]}" if thousands else str(number)
