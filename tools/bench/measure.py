"""Measuring one row: load, warm up, compare, then take turns."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from tools.bench.processes import Running, started
from tools.bench.results import Figures, Result, describe_setting
from tools.bench.row import BenchError, Contender, Row

TURN_SECONDS = 0.4


def measure(row: Row, contenders: Mapping[str, Contender], rounds: int) -> Result:
    with ExitStack() as stack:
        running = {name: stack.enter_context(started(name, c)) for name, c in contenders.items()}
        latest, error = _warm_up(row, running)
        times: dict[str, list[float]] = {name: [] for name in running}
        names = list(running)
        for _ in range(rounds):
            for name in names:
                latest[name] = _take_turn(running[name], latest[name])
                times[name].append(latest[name])
            names = [*names[1:], names[0]]
        figures = {
            name: Figures(times[name], each.peak_memory(), each.activation_memory())
            for name, each in running.items()
        }
    return Result(figures, error, describe_setting())


def _warm_up(row: Row, running: Mapping[str, Running]) -> tuple[dict[str, float], float | None]:
    """The seconds that a run takes for each contender, and the largest error of any."""
    runs = {name: each.run(1, row.warm_up - 1, fetch=True) for name, each in running.items()}
    seconds = {name: taken for name, (taken, _) in runs.items()}
    if row.tolerance is None:
        return seconds, None
    reference, *others = running
    errors = {name: largest_error(runs[name][1], runs[reference][1]) for name in others}
    for name, error in errors.items():
        if not error <= row.tolerance:
            raise BenchError(
                f"the outputs of {name} and {reference} differ by {error:.1e} of the largest "
                f"value, and {row.tolerance:.0e} is allowed"
            )
    return seconds, max(errors.values())


def _take_turn(contender: Running, seconds_a_run: float) -> float:
    """Short runs come in a burst, whose first wakes the threads and fills the caches."""
    count = max(1, round(TURN_SECONDS / seconds_a_run))
    return contender.run(min(count, 100), untimed=int(count > 1))[0]


def largest_error(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """As a part of each output's largest value. Integers must be equal, and nothing missing."""
    if not expected or [a.shape for a in actual] != [e.shape for e in expected]:
        return np.inf
    errors = [
        np.abs(a - e).max() / np.abs(e).max() if e.dtype.kind == "f" else np.inf
        for a, e in zip(actual, expected, strict=True)
        if not np.array_equal(a, e)
    ]
    return float(np.max(errors, initial=0))
