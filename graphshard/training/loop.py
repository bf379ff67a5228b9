"""`train`: a whole run, from a model and data to TRAINED."""

import itertools
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from graphshard.errors import InputError
from graphshard.format.files import PathLike, check_output
from graphshard.planner.candidate import Choice
from graphshard.runtime.launch.launcher import is_writer
from graphshard.runtime.rpc.ranks import checking
from graphshard.training.checkpoint.folders import Checkpoint, check_root, saved_steps
from graphshard.training.compile.parameters import ModelWeight
from graphshard.training.data.batches import Batch, rows_of, take
from graphshard.training.data.checksum import data_checksum
from graphshard.training.data.stream import Position, Source, batches_from, open_data, read_source
from graphshard.training.log import Log
from graphshard.training.loop_settings import LoopSettings, is_due
from graphshard.training.preparation import Preparation
from graphshard.training.schedule import lr_factor
from graphshard.training.trained import check_trained_output
from graphshard.training.trainer import Trainer, not_finite

_KEY = "graphshard.train"  # tells this loop's position from that of a user's loop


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


def train(
    source: PathLike,
    output: PathLike,
    *,
    data: Source,
    batch_size: int | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    warmup: int | None = None,
    schedule: str | None = None,
    shuffle: bool | None = None,
    eval_data: Source | None = None,
    eval_every: int | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    log: PathLike | None = None,
    watch: Callable[[Training], None] = lambda training: None,
    **options: Any,
) -> Training:
    """Train the model at `source` and write it to `output`. Other options are those of Trainer.

    `data` and `eval_data` are each an .npz or .safetensors file, arrays by name, or an iterable of
    batches. A setting that is None is the resumed checkpoint's, or else its default. `watch` is
    called before the first step and after each.
    """
    transport, provider = options.get("transport"), options.get("provider")
    with checking(transport, provider):
        _check_needs(eval_every, "--eval-every", eval_data, "--eval-data FILE")
        _check_needs(checkpoint_every, "--checkpoint-every", checkpoint, "--checkpoint DIR")
        _check_needs(resume, "--resume", checkpoint, "--checkpoint DIR")
        resumed = None if checkpoint is None else _to_resume(Path(checkpoint), resume)
        bookmark = _Bookmark.of(resumed)
        settings = LoopSettings.over(
            bookmark.settings,
            batch_size=batch_size,
            shuffle=shuffle,
            steps=steps,
            epochs=epochs,
            warmup=warmup,
            schedule=schedule,
            eval_every=eval_every,
            checkpoint_every=checkpoint_every,
        )
        if options.get("lr") is None:
            options["lr"] = bookmark.peak_lr
        read = data, eval_data, options.get("plan"), options.get("cluster")
        files = [each for each in read if isinstance(each, str | os.PathLike)]
        outputs = [each for each in (output, log, options.get("save_plan")) if each is not None]
        _check_outputs(outputs, [source, *files, checkpoint])
        contents = [(each, read_source(each)) for each in (data, eval_data) if each is not None]
        if isinstance(table := contents[0][1], Mapping):
            arrays = {name: a for name, a in table.items() if getattr(a, "ndim", 0)}
            options.setdefault("typical_batch", take(arrays, slice(settings.batch_size)))
        prepared = Preparation(source, resumed, **options)
        run = _Run(prepared, settings, bookmark, contents, checkpoint)
        _check_outputs(outputs, prepared.sources)
        if is_writer():
            check_trained_output(prepared.task, Path(output), prepared.sources)

    with Trainer._started(prepared) as trainer:
        with checking(transport, provider):
            if checkpoint is not None and is_writer():
                check_root(Path(checkpoint))
            prepared.write_plan()
            lines = Log(Path(log), trainer.steps) if log is not None and is_writer() else None
        training = Training(
            Path(output),
            trainer.weights,
            trainer.warnings,
            trainer.steps,
            run.last,
            choice=trainer.choice,
        )
        if resume and not resumed:
            training.warnings.append(f"{checkpoint} has no checkpoint yet: starting from step 1")
        with closing(lines) if lines else nullcontext():
            run.go(trainer, training, lines, watch)
        trainer.save(output)
    if run.unsaved:
        raise InputError(f"{output} is written, but not the last checkpoint: {run.unsaved}")
    return training


@dataclass
class _Bookmark:
    """What the loop keeps in a checkpoint."""

    epoch: int = 0
    rows: int = 0
    seed: int | None = None
    data: str | None = None  # its description
    checksum: str | None = None
    peak_lr: float | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, resumed: Checkpoint | None) -> "_Bookmark":
        if resumed is None:
            return cls()
        match resumed.position:
            case dict(position) if _KEY in position:
                return cls(**position[_KEY])
            case [int(epoch), int(rows), str(description)]:  # version 1
                return cls(epoch, rows, resumed.settings["seed"], description)
        return cls()


class _Run:
    def __init__(
        self,
        prepared: Preparation,
        settings: LoopSettings,
        start: _Bookmark,
        contents: list[tuple[Source, Batch | Iterable[Batch]]],
        checkpoint: PathLike | None,
    ) -> None:
        self._settings, self._checkpoint = settings, checkpoint
        self._peak_lr = prepared.settings.lr
        examples, *held_out = (
            open_data(*each, prepared.batches, settings.batch_size, settings.shuffle)
            for each in contents
        )
        self._held_out = next(iter(held_out), None)
        self.last = settings.last_step(examples.batches_per_epoch)
        #: Why the latest checkpoint that was due is not there.
        self.unsaved: InputError | None = None
        done = prepared.resumed.step if prepared.resumed else 0
        if settings.steps and done > settings.steps:
            raise InputError(f"the checkpoint is of step {done}: give more --steps")
        if examples.runs_out and (settings.epochs or 1) > 1:
            raise InputError("the data is an iterator, which lasts one epoch: give a list instead")
        if self._held_out and not self._held_out.runs_out:
            prepared.batches.parts(next(self._held_out.epoch(Position())))
        elif self._held_out and settings.eval_every:
            raise InputError("the evaluation data is an iterator, which lasts once: give a list")
        checksum = None
        if checkpoint is not None:
            checksum = data_checksum(contents[0][1], prepared.batches)
            _ = prepared.task.identity  # now, while the source is as it was read
        if start.data not in (None, examples.description):
            raise InputError(
                f"the checkpoint's run had {start.data}, and this one has "
                f"{examples.description}: resume with the same data and --batch-size"
            )
        if start.checksum and checksum and start.checksum != checksum:
            raise InputError(
                "the checkpoint's run had other data, or had it in another order: resume with the "
                "same data, or start a new run from the trained model"
            )
        self._bookmark = _Bookmark(
            0, 0, None, examples.description, checksum, self._peak_lr, asdict(settings)
        )
        position = Position(start.epoch, start.rows, start.seed)
        batches = batches_from(examples, position, settings.epochs, prepared.settings.seed)
        self._batches = itertools.islice(batches, settings.steps and settings.steps - done)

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
        for this, following in itertools.pairwise(itertools.chain(self._batches, [None])):
            assert this is not None
            batch, position = this
            record, ends = self._step(trainer, batch), following is None
            if ends and not math.isfinite(record["loss"]):
                raise not_finite(trainer.steps, record["loss"])
            if self._held_out and (ends or is_due(settings.eval_every, trainer.steps)):
                try:
                    record["eval_loss"] = trainer.evaluate(self._held_out.epoch(Position()))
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
                trainer.position = {_KEY: asdict(self._bookmark) | position._asdict()}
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
        factor = lr_factor(settings.schedule, settings.warmup, trainer.steps, self.last)
        trainer.lr = self._peak_lr * factor
        record = asdict(trainer.step(batch))
        return record | {"rows": rows_of(batch), "seconds": round(time.perf_counter() - began, 6)}


def _check_needs(value: object, flag: str, other: object, needed: str) -> None:
    if value and other is None:
        raise InputError(f"{flag} needs {needed}")


def _check_outputs(outputs: list[PathLike], sources: Iterable[PathLike | None]) -> None:
    for at, output in enumerate(outputs if is_writer() else ()):
        check_output(output, *sources, *outputs[:at])


def _to_resume(folder: Path, resume: bool) -> Checkpoint | None:
    """A run that was killed before its first checkpoint has left the folder, and starts over."""
    if resume and not folder.is_dir():
        raise InputError(f"there is no checkpoint to resume: the folder {folder} does not exist")
    saved = saved_steps(folder)
    if saved and not resume:
        raise InputError(
            f"{folder} has a checkpoint of step {max(saved)}: add --resume, or use another folder"
        )
    return Checkpoint.find(folder) if saved else None
