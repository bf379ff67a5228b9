"""`train`: a whole run, from a model and data to TRAINED."""

import itertools
import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from graphshard.errors import InputError
from graphshard.format.files import PathLike, check_output, writing
from graphshard.planner.candidate import Choice
from graphshard.planner.saving import check_plan_output
from graphshard.runtime.launch.launcher import is_writer
from graphshard.runtime.rpc.ranks import checking
from graphshard.training.checkpoint.folders import saved_steps
from graphshard.training.compile.parameters import Weight
from graphshard.training.course import Course, is_due
from graphshard.training.data.batches import Batch, rows_of, take
from graphshard.training.data.stream import (
    Data,
    Position,
    Source,
    batches_from,
    open_data,
    read_source,
)
from graphshard.training.log import append_line, start_log
from graphshard.training.trainer import Trainer, not_finite


@dataclass
class Training:
    """What `train` has done. `history` has this run's lines of the log."""

    path: Path
    weights: list[Weight]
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
    batch_size: int = 8,
    steps: int | None = None,
    epochs: int | None = None,
    warmup: int = 0,
    schedule: str = "constant",
    shuffle: bool = True,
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
    batches. `watch` is called before the first step and after each.
    """
    transport, provider = options.get("transport"), options.get("provider")
    with checking(transport, provider):
        course = Course(batch_size, steps, epochs, warmup, schedule, eval_every, checkpoint_every)
        _check_needs(course, eval_data is not None, checkpoint is not None, resume)
        given = data, eval_data, options.get("plan"), options.get("cluster")
        read = [each for each in given if isinstance(each, str | os.PathLike)]
        if is_writer():
            _check_files(Path(output), log, [source, *read])
            for other in output, log:
                check_plan_output(options.get("save_plan"), other, read)
        resumed = None if checkpoint is None else _to_resume(Path(checkpoint), resume)
        contents = [(each, read_source(each)) for each in (data, eval_data) if each is not None]
        if isinstance(table := contents[0][1], Mapping):
            arrays = {name: a for name, a in table.items() if getattr(a, "ndim", 0)}
            options.setdefault("typical_batch", take(arrays, slice(batch_size)))

    with _Unchecked(source, resume=resumed, **options) as trainer:
        with checking(transport, provider):
            examples, *held_out = (
                open_data(*each, trainer._batches, batch_size, shuffle) for each in contents
            )
            run = _Run(trainer, course, examples, next(iter(held_out), None), checkpoint, log)
            if is_writer():
                trainer._check_output(Path(output))
                run.prepare_files()
                Trainer._save_plan(trainer, options.get("save_plan"))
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
        run.go(training, watch)
        trainer.save(output)
    return training


class _Unchecked(Trainer):
    """Writes no plan while its data may yet be refused."""

    def _save_plan(self, path: PathLike | None) -> None:
        pass


class _Run:
    def __init__(
        self,
        trainer: Trainer,
        course: Course,
        examples: Data,
        held_out: Data | None,
        checkpoint: PathLike | None,
        log: PathLike | None,
    ) -> None:
        self._trainer, self._course, self._held_out = trainer, course, held_out
        self._checkpoint = checkpoint
        self._log = Path(log) if log is not None and is_writer() else None
        self._peak_lr = trainer.lr
        self.last = course.last_step(examples.batches_per_epoch)
        if course.steps and trainer.steps > course.steps:
            raise InputError(f"the checkpoint is of step {trainer.steps}: give more --steps")
        if examples.runs_out and (course.epochs or 1) > 1:
            raise InputError("the data is an iterator, which lasts one epoch: give a list instead")
        if held_out and held_out.runs_out and course.eval_every:
            raise InputError("the evaluation data is an iterator, which lasts once: give a list")
        self._description, start = examples.description, Position()
        match trainer.position:
            case [int(epoch), int(rows), str(description)]:
                if description != examples.description:
                    raise InputError(
                        f"the checkpoint's run had {description}, and this one has "
                        f"{examples.description}: resume with the same data and --batch-size"
                    )
                start = Position(epoch, rows)
        if held_out and not held_out.runs_out:
            trainer._batches.parts(next(held_out.epoch(Position(), None)))
        batches = batches_from(examples, start, course.epochs, trainer.seed)
        self._batches = itertools.islice(batches, course.steps and course.steps - trainer.steps)

    def prepare_files(self) -> None:
        if self._checkpoint is not None:
            with writing(self._checkpoint):
                Path(self._checkpoint).mkdir(parents=True, exist_ok=True)
        if self._log:
            check_output(self._log, *self._trainer._task.data_files)
            start_log(self._log, self._trainer.steps)

    def go(self, training: Training, watch: Callable[[Training], None]) -> None:
        trainer, course = self._trainer, self._course
        watch(training)
        # Looking ahead tells the last step, also of data that has no length.
        for this, following in itertools.pairwise(itertools.chain(self._batches, [None])):
            assert this is not None
            batch, position = this
            trainer.position = [*position, self._description]
            record, ends = self._step(batch), following is None
            if ends and not math.isfinite(record["loss"]):
                raise not_finite(trainer.steps, record["loss"])
            if self._held_out and (ends or is_due(course.eval_every, trainer.steps)):
                try:
                    record["eval_loss"] = trainer.evaluate(self._held_out.epoch(Position(), None))
                except InputError as error:  # not worth the steps that are done
                    training.warnings.append(f"no evaluation after step {trainer.steps}: {error}")
            if self._log:
                append_line(self._log, record)
            due = ends or is_due(course.checkpoint_every, trainer.steps)
            if self._checkpoint is not None and due:
                trainer.checkpoint(self._checkpoint)
            training.steps = trainer.steps
            training.history.append(record)
            watch(training)
        if trainer.steps < (course.steps or 0):
            training.warnings.append(f"the data ran out after step {trainer.steps}")
        if not training.history:
            training.warnings.append(f"no step was left to do after step {trainer.steps}")
        if skipped := sum(record["skipped"] for record in training.history):
            training.warnings.append(
                f"{skipped} of {len(training.history)} steps overflowed and changed no weight"
            )

    def _step(self, batch: Batch) -> dict[str, Any]:
        trainer, began = self._trainer, time.perf_counter()
        trainer.lr = self._peak_lr * self._course.lr_factor(trainer.steps, self.last)
        record = asdict(trainer.step(batch))
        return record | {"rows": rows_of(batch), "seconds": round(time.perf_counter() - began, 6)}


def _check_needs(course: Course, evaluates: bool, checkpoints: bool, resume: bool) -> None:
    for flag, given, needed, present in (
        ("--eval-every", course.eval_every, "--eval-data FILE", evaluates),
        ("--checkpoint-every", course.checkpoint_every, "--checkpoint DIR", checkpoints),
        ("--resume", resume, "--checkpoint DIR", checkpoints),
    ):
        if given and not present:
            raise InputError(f"{flag} needs {needed}")


def _check_files(output: Path, log: PathLike | None, sources: list[PathLike]) -> None:
    check_output(output, *sources)
    if log is not None:
        check_output(log, *sources)
        if Path(log).resolve() == output.resolve():
            raise InputError(f"--log and the trained model are both {output}: rename one")


def _to_resume(folder: Path, resume: bool) -> Path | None:
    """A run that was killed before its first checkpoint has left the folder, and starts over."""
    if resume and not folder.is_dir():
        raise InputError(f"there is no checkpoint to resume: the folder {folder} does not exist")
    saved = saved_steps(folder)
    if saved and not resume:
        raise InputError(
            f"{folder} has a checkpoint of step {max(saved)}: add --resume, or use another folder"
        )
    return folder if saved else None
