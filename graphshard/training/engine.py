"""What a Trainer needs of whatever does the arithmetic."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from graphshard.api.rewrite import Progress
from graphshard.runtime.launch.launcher import find_launcher
from graphshard.runtime.options import Options
from graphshard.runtime.values import Array
from graphshard.training.compile.task import Task
from graphshard.training.data.batches import MicroBatch
from graphshard.training.settings import choice

ENGINES = {
    "graphshard": "graphshard.training.sharded_engine:ShardedEngine",
    "ort-training": "graphshard.training.ort_engine.engine:OrtEngine",
}


class StepOutcome(NamedTuple):
    loss: float  # the mean over the batch
    grad_norm: float
    updated: bool  # False if either is not finite; then nothing has changed


class TrainingEngine(Protocol):
    """The constructor does all checking and no more. Under a launcher, all ranks make each call."""

    #: The weights that `fetch` gives: those that are trained, and running statistics.
    changing: Sequence[str]
    warnings: Sequence[str]

    def __init__(self, task: Task, options: Options, progress: Progress) -> None: ...

    def start(self) -> None:
        """Start or join the ranks."""

    def step(self, parts: Sequence[MicroBatch], lr: float, step: int, seed: int) -> StepOutcome:
        """Do step number `step`, counted from 1, with one update for all `parts`."""

    def evaluate(self, part: MicroBatch) -> Sequence[float]:
        """The sum for each of the loss's terms."""

    def predict(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        """The outputs of TRAINED, by name."""

    def keep_best(self) -> None:
        """Copy the weights that change. A checkpoint holds the copy too."""

    def restore_best(self) -> None:
        """Go back to the weights of that copy."""

    def fetch(self, name: str) -> Iterator[Array]:
        """The weight's elements, in pieces."""

    def wait(self) -> None:
        """Return once every rank has come."""

    def write_state(self, folder: Path) -> dict[str, Any]:
        """Write the tensors of a checkpoint. Returns what `read_state` must know, as JSON."""

    def read_state(self, folder: Path, state: Mapping[str, Any]) -> None: ...

    def close(self) -> None: ...


def engine_class(name: str) -> type[TrainingEngine]:
    module, _, attribute = ENGINES[choice("--engine", name, ENGINES)].partition(":")
    found: type[TrainingEngine] = getattr(import_module(module), attribute)
    return found


def fingerprint(arrays: Sequence[Array]) -> str:
    """Under a launcher, tells apart the calls of ranks that were given different arrays."""
    checksum = 0
    for array in arrays if find_launcher() else ():
        checksum = zlib.crc32(array.ravel().view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def describe(parts: Sequence[MicroBatch], lr: float | None = None) -> str:
    """The fingerprint of a step, or of an evaluation."""
    arrays = [a for part in parts for a in (*part.inputs.values(), part.labels) if a is not None]
    batch = f"the batch {fingerprint(arrays)}"
    return batch if lr is None else f"lr {lr} and {batch}"
