"""The `train` command."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import graphshard
from graphshard.cli import options
from graphshard.cli.console import complain, on_ranks, progress, show, some, warn
from graphshard.cli.plans import show_planning
from graphshard.runtime.launch.launcher import is_writer

if TYPE_CHECKING:
    from graphshard.training.run import Training

_RECENT_STEPS = 20
_SECONDS_BETWEEN_LINES = 10


def _option(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text)


@options.takes(*options.PLAN, *options.PLANNER, options.STRICT, options.DUMP, *options.RUNTIME)
def train(
    source: options.Source,
    trained: Annotated[Path, Argument(metavar="TRAINED", help="Where to write the result.")],
    data: Annotated[
        Path, _option("FILE", "Text (.jsonl, .parquet), or inputs and labels (.npz, .safetensors).")
    ],
    tokenizer: Annotated[
        str | None, _option("NAME_OR_FOLDER", "For text; by default the model's folder.")
    ] = None,
    max_length: Annotated[int | None, _option("N", "Cut each row of text to N tokens.")] = None,
    zero: Annotated[
        int | None,
        _option(
            "1|2|3",
            "What fsdp splits: optimizer state, gradients too, or (by default) weights too.",
        ),
    ] = None,
    loss: Annotated[
        str | None,
        _option(
            "LOSS",
            "cross-entropy, causal-lm, mse, bce, span, contrastive, output:NAME; else the task's.",
        ),
    ] = None,
    label_smoothing: Annotated[float | None, _option("X", "As in torch's cross-entropy.")] = None,
    similarity_scale: Annotated[
        float | None, _option("X", "What contrastive multiplies cosines by; by default 20.")
    ] = None,
    pooling: Annotated[
        str | None, _option("mean|first", "Make one vector of a row's hidden states.")
    ] = None,
    head: Annotated[int | None, _option("N", "Add a new classifier with N outputs.")] = None,
    optimizer: Annotated[
        str | None, _option("sgd|adamw|adagrad", "By default adamw, with torch's defaults.")
    ] = None,
    lr: Annotated[float | None, _option("X", "The learning rate.")] = None,
    weight_decay: Annotated[float | None, _option("X", "The weight decay.")] = None,
    momentum: Annotated[float | None, _option("X", "For sgd.")] = None,
    betas: Annotated[tuple[float, float] | None, _option("X Y", "For adamw.")] = None,
    eps: Annotated[float | None, _option("X", "For adamw and adagrad.")] = None,
    no_decay: Annotated[
        list[str] | None, _option("NAME", "No weight decay for these weights. Repeatable.")
    ] = None,
    lr_scale: Annotated[
        list[str] | None, _option("NAME=X", "X times the learning rate for these. Repeatable.")
    ] = None,
    batch_size: Annotated[
        int | None, _option("N", "Rows a step, over all ranks; by default 8.")
    ] = None,
    steps: Annotated[int | None, _option("N", "Train up to this step.")] = None,
    epochs: Annotated[int | None, _option("N", "Passes over the data; by default 1.")] = None,
    warmup: Annotated[
        int | None, _option("N", "Steps over which the learning rate rises from 0.")
    ] = None,
    schedule: Annotated[
        str | None,
        _option(
            "constant|linear|cosine",
            "How the learning rate then falls to 0; by default it does not.",
        ),
    ] = None,
    eval_data: Annotated[Path | None, _option("FILE", "Held-out data, like --data.")] = None,
    eval_every: Annotated[int | None, _option("N", "Evaluate every N steps, too.")] = None,
    keep_best: Annotated[
        bool | None, Option(help="Write the weights that had the lowest held-out loss.")
    ] = None,
    patience: Annotated[
        int | None, _option("N", "Stop after N evaluations with no lower held-out loss.")
    ] = None,
    accumulate: Annotated[int | None, _option("N", "Cut each batch into N micro-batches.")] = None,
    clip_norm: Annotated[float | None, _option("X", "The largest norm of the gradient.")] = None,
    amp: Annotated[bool | None, Option(help="Multiply in float16, with loss scaling.")] = None,
    recompute: Annotated[
        bool | None, Option(help="Compute each block again in the backward pass, to save memory.")
    ] = None,
    freeze: Annotated[
        list[str] | None, _option("GLOB", "Leave these weights as they are. Repeatable.")
    ] = None,
    unfreeze: Annotated[
        list[str] | None, _option("GLOB", "Train these, even if they seem constants. Repeatable.")
    ] = None,
    lora: Annotated[
        int | None, _option("RANK", "Train low-rank adapters, and freeze the rest.")
    ] = None,
    lora_alpha: Annotated[float | None, _option("X", "By default twice the rank.")] = None,
    lora_on: Annotated[
        list[str] | None, _option("NAME", "Adapt only these linear layers. Repeatable.")
    ] = None,
    lora_from: Annotated[
        Path | None, _option("FILE", "Start the adapters from peft's, or from an .onnx_adapter.")
    ] = None,
    adapter: Annotated[
        Path | None, _option("FILE", "Write an .onnx_adapter, and TRAINED with inputs for it.")
    ] = None,
    seed: Annotated[int | None, _option("N", "For the order of the data, and for dropout.")] = None,
    shuffle: Annotated[
        bool | None, Option(help="Shuffle the rows for each epoch; the default.")
    ] = None,
    checkpoint: Annotated[Path | None, _option("DIR", "Write a checkpoint at the end.")] = None,
    checkpoint_every: Annotated[int | None, _option("N", "And every N steps.")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the last checkpoint, with its settings.")
    ] = False,
    log: Annotated[Path | None, _option("FILE", "Write a line of JSON for each step.")] = None,
    engine: Annotated[
        str | None, _option("graphshard|ort-training", "What computes; by default graphshard.")
    ] = None,
    **shared: Any,
) -> None:
    """Train a model on a mesh. TRAINED is an ordinary unsharded model."""
    keywords = dict(locals())
    keywords |= shared | {name: None for name, given in keywords.items() if given == []}
    del keywords["source"], keywords["trained"], keywords["shared"]
    if not is_writer():
        with on_ranks("training"):
            graphshard.train(source, trained, **keywords)
        return
    try:
        with _Display() as display:
            update = display.enter_context(progress("loading"))
            training = graphshard.train(source, trained, progress=update, watch=display, **keywords)
    except KeyboardInterrupt as interrupt:
        for note in getattr(interrupt, "__notes__", ()):
            complain(note)
        raise
    display.warn(training)
    show(f"wrote {trained}" + (f": {_status(training)}" if training.history else ""))
    if training.stopped:
        show(f"stopped after step {training.steps}, {training.stopped}")
    if training.best_step is not None:
        show(
            f"kept the weights of step {training.best_step}: held-out loss {training.best_loss:.4f}"
        )


class _Display(ExitStack):
    """A bar on a terminal. Elsewhere, a line now and then."""

    def __init__(self) -> None:
        super().__init__()
        self._warned = 0
        self._next_line = 0.0

    def __call__(self, training: Training) -> None:
        if not training.history:
            self._begin(training)
            return
        self.warn(training)
        self._bar.update(self._task, description=_status(training), completed=training.steps)
        due = self._bar.disable and time.monotonic() > self._next_line
        if due or "eval_loss" in training.history[-1]:
            self._bar.console.out(_status(training), highlight=False)
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    def _begin(self, training: Training) -> None:
        from rich import progress as bars
        from rich.console import Console

        self.close()  # the bar of the loading
        self.warn(training)
        show_planning(training.choice, [])
        show(_weights(training))
        terminal = Console(stderr=True)
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TimeRemainingColumn(),
            console=terminal,
            transient=True,
            disable=not terminal.is_terminal,
        )
        if not self._bar.disable:
            self.enter_context(self._bar)
        total = training.last_step or None
        self._task = self._bar.add_task("starting", total=total, completed=training.steps)

    def warn(self, training: Training) -> None:
        warn(*training.warnings[self._warned :])
        self._warned = len(training.warnings)


def _weights(training: Training) -> str:
    groups = defaultdict(list)
    for weight in training.weights:
        groups[f"frozen ({weight.frozen})" if weight.frozen else "trained"].append(weight)
    lines = []
    for title, weights in sorted(groups.items(), reverse=True):
        elements = sum(math.prod(weight.shape) for weight in weights)
        names = some([weight.name for weight in weights])
        lines.append(f"{title}: {elements:,} number{'s' * (elements != 1)} in {names}")
    return "\n".join(lines)


def _status(training: Training) -> str:
    recent, last = training.history[-_RECENT_STEPS:], training.history[-1]
    speed = sum(line["rows"] for line in recent) / sum(line["seconds"] for line in recent)
    total = f"/{training.last_step}" if training.last_step else ""
    held_out = f", held-out loss {last['eval_loss']:.4f}" if "eval_loss" in last else ""
    return f"step {last['step']}{total}, loss {last['loss']:.4f}{held_out}, {speed:,.1f} rows/s"
