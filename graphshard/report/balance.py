"""Which ranks have more to hold or to do than the others."""

from collections.abc import Iterator

from graphshard.report.explanation import Explanation
from graphshard.report.words import plural, ranks

TOLERATED = 0.05  # above the mean


def imbalances(report: Explanation) -> Iterator[str]:
    def having(amounts: list[int], amount: int) -> str:
        found = [rank for rank, own in enumerate(amounts) if own == amount]
        where = ranks(found, report.mesh)
        return f"{plural(len(found), 'rank')} ({where})" if found[1:] else f"rank {where}"

    memory, work = ([r.memory_bytes for r in report.ranks], [r.flops for r in report.ranks])
    for what, amounts in ("memory", memory), ("work", work):
        most, total = max(amounts), sum(amounts)
        if total and (excess := most * len(amounts) / total - 1) > TOLERATED:
            yield f"{what} is uneven: {excess:.0%} above the mean on {having(amounts, most)}"
    if any(work) and not all(work):
        yield f"there is no product to compute on {having(work, 0)}"
