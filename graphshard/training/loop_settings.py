"""What `train` adds to a step's settings: the batches, the run's length, and what is due when."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from graphshard.errors import InputError
from graphshard.training.schedule import SCHEDULES
from graphshard.training.settings import choice, count, given

_COUNTS = (
    "max_length",
    "batch_size",
    "steps",
    "epochs",
    "eval_every",
    "checkpoint_every",
    "patience",
)


@dataclass
class LoopSettings:
    tokenizer: str | None = None
    max_length: int | None = None
    batch_size: int = 8
    shuffle: bool = True
    steps: int | None = None
    epochs: int | None = None
    warmup: int = 0
    schedule: str = "constant"
    eval_every: int | None = None
    checkpoint_every: int | None = None
    keep_best: bool = False
    patience: int | None = None

    @classmethod
    def over(cls, saved: Mapping[str, Any], **keywords: Any) -> Self:
        """Those of the `keywords` that are given outrank the `saved` settings."""
        if keywords["steps"] is not None or keywords["epochs"] is not None:
            saved = {**saved, "steps": None, "epochs": None}
        return cls(**given(saved) | given(keywords))

    def __post_init__(self) -> None:
        for name in _COUNTS:
            if (number := getattr(self, name)) is not None:
                setattr(self, name, count(f"--{name.replace('_', '-')}", number))
        if self.tokenizer is not None:  # a run may resume in another folder
            path = Path(self.tokenizer)
            self.tokenizer = str(path.absolute() if path.exists() else self.tokenizer)
        self.shuffle, self.keep_best = bool(self.shuffle), bool(self.keep_best)
        self.warmup = count("--warmup", self.warmup, least=0)
        self.schedule = choice("--schedule", self.schedule, SCHEDULES)
        if self.steps and self.epochs:
            raise InputError("--steps and --epochs both say how long to train: give only one")
        self.epochs = None if self.steps else self.epochs or 1

    @property
    def compares(self) -> bool:
        """Whether the run goes by its held-out losses."""
        return self.keep_best or self.patience is not None

    def evaluates(self, step: int, ends_epoch: bool) -> bool:
        """Whether an evaluation is due, beside the one at the end."""
        return is_due(self.eval_every, step) if self.eval_every else self.compares and ends_epoch

    def last_step(self, batches_per_epoch: int) -> int:
        """0 if the data does not tell its length."""
        last = self.steps or (self.epochs or 0) * batches_per_epoch
        if not last and self.schedule != "constant":
            raise InputError(f"--schedule {self.schedule} needs --steps, as the data has no length")
        return last


def is_due(every: int | None, step: int) -> bool:
    return every is not None and step % every == 0
