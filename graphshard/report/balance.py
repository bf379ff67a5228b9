"""Which ranks have more to hold or to do than the others."""

from collections.abc import Callable, Iterator, Sequence

from graphshard.report.explain import RankShare
from graphshard.report.words import plural, runs

TOLERATED = 0.05  # above the mean
_MEASURES: dict[str, Callable[[RankShare], int]] = {
    "memory": lambda share: share.memory_bytes,
    "work": lambda share: share.flops,
}


def imbalances(ranks: Sequence[RankShare]) -> Iterator[str]:
    for what, measure in _MEASURES.items():
        amounts = list(map(measure, ranks))
        most, total = max(amounts), sum(amounts)
        if total and (excess := most * len(amounts) / total - 1) > TOLERATED:
            fullest = [rank for rank, amount in enumerate(amounts) if amount == most]
            yield f"{what} is uneven: {excess:.0%} above the mean on {_named(fullest)}"
    if any(share.flops for share in ranks) and (idle := [r.rank for r in ranks if not r.flops]):
        yield f"{plural(len(idle), 'rank')} without work: {runs(idle)}"


def _named(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {runs(ranks)}"
