"""`train`: a whole run, from a model and data to TRAINED."""

import os
from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from graphshard.errors import InputError
from graphshard.format.files import PathLike, check_output
from graphshard.runtime.launch.launcher import is_writer
from graphshard.runtime.rpc.ranks import checking
from graphshard.training.checkpoint.folders import Checkpoint, check_root, saved_steps
from graphshard.training.ctrl_c import BY_CTRL_C, unfinished
from graphshard.training.data.stream import Source
from graphshard.training.log import Log
from graphshard.training.loop_settings import LoopSettings
from graphshard.training.preparation import Preparation
from graphshard.training.run import Run, Training
from graphshard.training.run_data import Bookmark, RunData
from graphshard.training.sources import Sources
from graphshard.training.trained import check_trained_output
from graphshard.training.trainer import Trainer


def train(
    source: PathLike,
    output: PathLike,
    *,
    data: Source,
    tokenizer: PathLike | None = None,
    max_length: int | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    warmup: int | None = None,
    schedule: str | None = None,
    shuffle: bool | None = None,
    eval_data: Source | None = None,
    eval_every: int | None = None,
    keep_best: bool | None = None,
    patience: int | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    log: PathLike | None = None,
    watch: Callable[[Training], None] = lambda training: None,
    **options: Any,
) -> Training:
    """Train the model at `source` and write it to `output`. Other options are those of Trainer.

    `data` and `eval_data` are each a file of arrays or of text, arrays by name, or an iterable of
    batches. A setting that is None is the resumed checkpoint's, or else its default. `watch` is
    called before the first step and after each. If it calls `stop` or raises, the run ends there
    and writes its files.
    """
    transport, provider = options.get("transport"), options.get("provider")
    with checking(transport, provider):
        _check_needs(eval_every, "--eval-every", eval_data, "--eval-data FILE")
        _check_needs(checkpoint_every, "--checkpoint-every", checkpoint, "--checkpoint DIR")
        _check_needs(resume, "--resume", checkpoint, "--checkpoint DIR")
        resumed = None if checkpoint is None else _to_resume(Path(checkpoint), resume)
        bookmark = Bookmark.of(resumed)
        settings = LoopSettings.over(
            bookmark.settings,
            tokenizer=tokenizer,
            max_length=max_length,
            batch_size=batch_size,
            shuffle=shuffle,
            steps=steps,
            epochs=epochs,
            warmup=warmup,
            schedule=schedule,
            eval_every=eval_every,
            checkpoint_every=checkpoint_every,
            keep_best=keep_best,
            patience=patience,
        )
        _check_needs(settings.keep_best, "--keep-best", eval_data, "--eval-data FILE")
        _check_needs(settings.patience, "--patience", eval_data, "--eval-data FILE")
        if options.get("lr") is None:
            options["lr"] = bookmark.peak_lr
        read = data, eval_data, options.get("plan"), options.get("cluster")
        files = [each for each in read if isinstance(each, str | os.PathLike)]
        written = output, log, options.get("save_plan"), options.get("adapter")
        outputs = [each for each in written if each is not None]
        _check_outputs(outputs, [source, *files, checkpoint])
        given = [each for each in (data, eval_data) if each is not None]
        sources = Sources(source, given, settings, options, resumes=resumed is not None)
        prepared = Preparation(source, resumed, keeps_best=settings.keep_best, **sources.options)
        contents = sources.contents(prepared)
        run_data = RunData(prepared, settings, bookmark, contents, kept=checkpoint is not None)
        _check_outputs(outputs, [*prepared.sources, *sources.tokenizer_files])
        if is_writer():
            check_trained_output(prepared.task, Path(output), prepared.sources, prepared.adapter)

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
            run_data.last,
            choice=trainer.choice,
        )
        if resume and not resumed:
            training.warnings.append(f"{checkpoint} has no checkpoint yet: starting from step 1")
        run = Run(prepared, run_data, settings, checkpoint, trainer, training, lines)
        with run.ctrl_c, closing(lines) if lines else nullcontext():
            run.go(watch)
            adapter = prepared.adapter
            if training.stopped == BY_CTRL_C:
                step = training.best_step or training.steps
                output, adapter = unfinished(output, step), adapter and unfinished(adapter, step)
            trainer.save(output, adapter)
    if run.unsaved:
        raise InputError(f"{output} is written, but not the last checkpoint: {run.unsaved}")
    if ending := run.interruption or (KeyboardInterrupt() if run.ctrl_c.pressed else None):
        ending.add_note(f"The run stopped after step {trainer.steps}, and wrote {output}")
        raise ending
    return training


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
