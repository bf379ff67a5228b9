"""A run's steps, and what is due after each."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.planner.candidate import Choice
from graphshard.training.compile.parameters import ModelWeight
from graphshard.training.data.batches import Batch, rows_of
from graphshard.training.data.stream import Position
from graphshard.training.log import Log
from graphshard.training.loop_settings import LoopSettings, is_due
from graphshard.training.run_data import KEY, RunData
from graphshard.training.schedule import lr_factor
from graphshard.training.trainer import Trainer, not_finite


@dataclass
class Training:
    """What `train` has done. `history` has this run's lines of the log."""

    path: Path
    weights: list[ModelWeight]
    warnings: list[str]
    steps: int
    last_step: int  # 0 where the data does not tell its length
    history: list[dict[str, Any]] = field(default_factory=list)
    choice: Choice | None = None  # the planner's, if it was called for


class Run:
    def __init__(self, data: RunData, settings: LoopSettings, checkpoint: PathLike | None) -> None:
        self._data, self._settings, self._checkpoint = data, settings, checkpoint
        #: Why the latest checkpoint that was due is not there.
        self.unsaved: InputError | None = None

    def go(
        self,
        trainer: Trainer,
        training: Training,
        log: Log | None,
        watch: Callable[[Training], None],
    ) -> None:
        """What fails beside the steps is a warning, as it is not worth those that are done."""
        settings, warn = self._settings, training.warnings.append
        watch(training)
        # Looking ahead tells the last step, also of data that has no length.
        for this, following in itertools.pairwise(itertools.chain(self._data.batches, [None])):
            assert this is not None
            batch, position = this
            record, ends = self._step(trainer, batch), following is None
            if ends and not math.isfinite(record["loss"]):
                raise not_finite(trainer.steps, record["loss"])
            if self._data.held_out and (ends or is_due(settings.eval_every, trainer.steps)):
                try:
                    record["eval_loss"] = trainer.evaluate(self._data.held_out.epoch(Position()))
                except InputError as error:
                    warn(f"no evaluation after step {trainer.steps}: {error}")
            if log:
                try:
                    log.append(record)
                except InputError as error:
                    warn(f"the log ends before step {trainer.steps}: {error}")
                    log = None
            due = ends or is_due(settings.checkpoint_every, trainer.steps)
            if self._checkpoint is not None and due:
                trainer.position = {KEY: asdict(self._data.bookmark) | position._asdict()}
                try:
                    trainer.checkpoint(self._checkpoint)
                    self.unsaved = None
                except InputError as error:
                    warn(f"no checkpoint of step {trainer.steps}: {error}")
                    self.unsaved = error
            training.steps = trainer.steps
            training.history.append(record)
            watch(training)
        if trainer.steps < (settings.steps or 0):
            warn(f"the data ran out after step {trainer.steps}")
        if not training.history:
            warn(f"no step was left to do after step {trainer.steps}")
        if skipped := sum(record["skipped"] for record in training.history):
            warn(f"{skipped} of {len(training.history)} steps overflowed and changed no weight")

    def _step(self, trainer: Trainer, batch: Batch) -> dict[str, Any]:
        settings, began = self._settings, time.perf_counter()
        factor = lr_factor(settings.schedule, settings.warmup, trainer.steps, self._data.last)
        trainer.lr = self._data.peak_lr * factor
        record = asdict(trainer.step(batch))
        return record | {"rows": rows_of(batch), "seconds": round(time.perf_counter() - began, 6)}
