"""Learning-rate schedules: a linear warm-up, and then a decay."""

import math
from collections.abc import Callable

# The share of the learning rate that is left, from the share of the steps after the warm-up.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def lr_factor(schedule: str, warmup: int, done: int, last: int) -> float:
    """For the step that follows `done` others, in a run that ends with step `last`."""
    if done < warmup:
        return done / warmup
    return SCHEDULES[schedule](min(1, (done - warmup) / max(1, last - warmup)))
