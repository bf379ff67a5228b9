"""A run's steps, and what is due after each."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from graphshard.errors import InputError, RunError
from graphshard.format.files import PathLike
from graphshard.planner.candidate import Choice
from graphshard.runtime.rpc.ranks import checking
from graphshard.runtime.rpc.sharing import share
from graphshard.training.compile.parameters import ModelWeight
from graphshard.training.ctrl_c import BY_CTRL_C, CtrlC
from graphshard.training.data.batches import Batch
from graphshard.training.data.stream import Position
from graphshard.training.log import Log
from graphshard.training.loop_settings import LoopSettings, is_due
from graphshard.training.preparation import Preparation
from graphshard.training.run_data import RunData
from graphshard.training.schedule import lr_factor
from graphshard.training.trainer import NotFiniteError, Trainer, not_finite

_Pair = TypeVar("_Pair")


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
    best_step: int | None = None  # whose weights `keep_best` has kept
    best_loss: float | None = None
    stopped: str | None = None  # why the run ends before its last step

    def stop(self) -> None:
        """For `watch`: do no further step, and write the checkpoint and the model."""
        self.stopped = self.stopped or "on request"


class Run:
    """What fails beside the steps is a warning, as it is not worth those that are done."""

    def __init__(
        self,
        prepared: Preparation,
        data: RunData,
        settings: LoopSettings,
        checkpoint: PathLike | None,
        trainer: Trainer,
        training: Training,
        log: Log | None,
    ) -> None:
        self._data, self._settings, self._checkpoint = data, settings, checkpoint
        self._trainer, self._training, self._log = trainer, training, log
        self._engine, self._options = prepared.engine, prepared.options
        self._warn = training.warnings.append
        self._checkpointed = trainer.steps if prepared.resumed else None
        #: Why the latest checkpoint that was due is not there.
        self.unsaved: InputError | None = None
        #: What has cut the run short, for the caller to raise once all is written.
        self.interruption: BaseException | None = None
        self.ctrl_c = CtrlC()

    def go(self, watch: Callable[[Training], None]) -> None:
        """Leaves the trainer with the weights for TRAINED."""
        training = self._training
        self._heed_best()
        try:
            self._steps(watch)
        except NotFiniteError as error:
            if training.best_step is None:
                raise
            kept = f"{training.path} has the weights of step {training.best_step}"
            self.interruption, training.stopped = RunError(f"{error}. {kept}"), str(error)
        if training.best_step is not None:
            self._engine.restore_best()
        self._sum_up()

    def _steps(self, watch: Callable[[Training], None]) -> None:
        trainer, training, position = self._trainer, self._training, self._data.start
        # Looking ahead tells the last step, also of data that has no length.
        pairs = itertools.pairwise(itertools.chain(self._data.batches, [None]))
        while not self._stops(watch) and (pair := self._next(pairs)):
            this, following = pair
            assert this is not None
            batch, position = this
            record, ends = self._step(batch), following is None
            if ends and not math.isfinite(record["loss"]):
                raise not_finite(trainer.steps, record["loss"])
            ends_epoch = following is None or following[1].epoch != position.epoch
            if ends or self._settings.evaluates(trainer.steps, ends_epoch):
                self._evaluate(record)
            if not ends:
                self._heed_patience()
            self._write_line(record)
            if ends or is_due(self._settings.checkpoint_every, trainer.steps):
                self._write_checkpoint(position)
            training.steps = trainer.steps
            training.history.append(record)
        if training.stopped and self._checkpointed != trainer.steps:
            self._write_checkpoint(position)

    def _next(self, pairs: Iterator[_Pair]) -> _Pair | None:
        try:
            return next(pairs, None)
        except Exception:
            if not self.ctrl_c.pressed:  # which also ends a DataLoader's workers
                raise
            self._interrupt()
            return None

    def _interrupt(self) -> None:
        if not self._training.history:  # there is nothing to lose yet
            raise KeyboardInterrupt
        self.interruption, self._training.stopped = KeyboardInterrupt(), BY_CTRL_C

    def _stops(self, watch: Callable[[Training], None]) -> bool:
        """Calls `watch`. One rank's wish stops all."""
        training = self._training
        if not training.history:
            self._heed_patience()
        try:
            watch(training)
        except StopIteration:
            training.stop()
        except BaseException as error:
            if not training.history:  # there is nothing to lose yet
                with checking(self._options.transport):
                    raise
            self.interruption, training.stopped = error, f"by {type(error).__name__} in `watch`"
        is_pressed = self.ctrl_c.pressed
        reasons = share(self._options, "watch", BY_CTRL_C if is_pressed else training.stopped)
        training.stopped = training.stopped or next(filter(None, reasons), None)
        if BY_CTRL_C in reasons:
            self._interrupt()
        return training.stopped is not None

    def _step(self, batch: Batch) -> dict[str, Any]:
        settings, trainer, began = self._settings, self._trainer, time.perf_counter()
        factor = lr_factor(settings.schedule, settings.warmup, trainer.steps, self._data.last)
        trainer.lr = self._data.peak_lr * factor
        return asdict(trainer.step(batch)) | {"seconds": round(time.perf_counter() - began, 6)}

    def _evaluate(self, record: dict[str, Any]) -> None:
        held_out, best, step = self._data.held_out, self._data.best, self._trainer.steps
        if held_out is None:
            return
        try:
            record["eval_loss"] = self._trainer.evaluate(held_out.epoch(Position()))
        except InputError as error:
            self._warn(f"no evaluation after step {step}: {error}")
            return
        if best and best.note(step, record["eval_loss"]) and self._settings.keep_best:
            self._engine.keep_best()
            best.kept = True
            self._heed_best()
        if best and best.step is not None:
            record["best_step"] = best.step

    def _heed_best(self) -> None:
        if (best := self._data.best) and self._settings.keep_best:
            self._training.best_step, self._training.best_loss = best.step, best.loss

    def _heed_patience(self) -> None:
        best, patience = self._data.best, self._settings.patience
        if best and patience and best.waited >= patience:
            evaluations = f"{best.waited} evaluation{'s' * (best.waited > 1)}"
            self._training.stopped = f"as {evaluations} brought no lower held-out loss"

    def _write_line(self, record: dict[str, Any]) -> None:
        try:
            if self._log:
                self._log.append(record)
        except InputError as error:
            self._warn(f"the log ends before step {self._trainer.steps}: {error}")
            self._log = None

    def _write_checkpoint(self, position: Position) -> None:
        if self._checkpoint is None:
            return
        trainer = self._trainer
        trainer.position, self._checkpointed = self._data.bookmark_at(position), trainer.steps
        try:
            trainer.checkpoint(self._checkpoint)
            self.unsaved = None
        except InputError as error:
            self._warn(f"no checkpoint of step {trainer.steps}: {error}")
            self.unsaved = error

    def _sum_up(self) -> None:
        training, history = self._training, self._training.history
        if not training.stopped and training.steps < (self._settings.steps or 0):
            self._warn(f"the data ran out after step {training.steps}")
        if not training.stopped and not history:
            self._warn(f"no step was left to do after step {training.steps}")
        if skipped := sum(record["skipped"] for record in history):
            self._warn(f"{skipped} of {len(history)} steps overflowed and changed no weight")
        if self._settings.keep_best and training.best_step is None:
            self._warn("no held-out loss was measured, so the model has the last step's weights")
