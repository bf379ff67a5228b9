"""How long a run is, what its learning rate does, and what happens at which step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from graphshard.errors import InputError
from graphshard.training.settings import choice, count

# The share of the learning rate that is left, from the share of the steps after the warm-up.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


@dataclass
class Course:
    batch_size: int
    steps: int | None
    epochs: int | None
    warmup: int
    schedule: str
    eval_every: int | None
    checkpoint_every: int | None

    def __post_init__(self) -> None:
        for name in "steps", "epochs", "eval_every", "checkpoint_every":
            if (given := getattr(self, name)) is not None:
                count(f"--{name.replace('_', '-')}", given)
        count("--batch-size", self.batch_size)
        count("--warmup", self.warmup, least=0)
        self.schedule = choice("--schedule", self.schedule, SCHEDULES)
        if self.steps and self.epochs:
            raise InputError("--steps and --epochs both say how long to train: give only one")
        self.epochs = None if self.steps else self.epochs or 1

    def last_step(self, batches_per_epoch: int) -> int:
        """0 if the data does not tell its length."""
        last = self.steps or (self.epochs or 0) * batches_per_epoch
        if not last and self.schedule != "constant":
            raise InputError(f"--schedule {self.schedule} needs --steps, as the data has no length")
        return last

    def lr_factor(self, done: int, last: int) -> float:
        """For the step that follows `done` others."""
        if done < self.warmup:
            return done / self.warmup
        return SCHEDULES[self.schedule](min(1, (done - self.warmup) / max(1, last - self.warmup)))


def is_due(every: int | None, step: int) -> bool:
    return every is not None and step % every == 0
