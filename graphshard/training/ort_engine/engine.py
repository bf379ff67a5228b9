"""Data-parallel training on the onnxruntime-training package: the caller's side."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphshard.api.rewrite import Progress
from graphshard.errors import InputError
from graphshard.runtime.options import Options
from graphshard.runtime.rpc.ranks import open_ranks
from graphshard.runtime.values import Array
from graphshard.training.compile.task import Task
from graphshard.training.data.batches import MicroBatch
from graphshard.training.engine import StepOutcome, describe
from graphshard.training.ort_engine.artifacts import make_artifacts, require_package
from graphshard.training.ort_engine.rank import OrtLearner


class OrtEngine:
    def __init__(self, task: Task, options: Options, progress: Progress) -> None:
        _check_supported(task, options)
        if task.plan.mesh.size > 1:
            task.weighing.require_parts("--engine ort-training", "Use --engine graphshard")
        require_package()
        progress("generate artifacts", 0, 0)
        self._task, self._options = task, options
        self._artifacts = artifacts = make_artifacts(task.manager, task.settings)
        self.changing = [*artifacts.trained, *artifacts.statistics]
        self.warnings = warnings = task.warnings
        if task.plan.mesh.size > 1 and artifacts.statistics:
            warnings.append("ort-training normalizes each rank's rows by their own statistics")

    def start(self) -> None:
        task, artifacts = self._task, self._artifacts
        self._ranks = open_ranks(
            OrtLearner,
            artifacts.trained,
            artifacts.statistics,
            mesh=task.plan.mesh,
            options=self._options,
            fingerprint=f"the model {task.identity} and {task.settings}",
        )
        self._ranks.call(OrtLearner.load, artifacts.files)
        artifacts.files.clear()

    def step(self, parts: Sequence[MicroBatch], lr: float, step: int, seed: int) -> StepOutcome:
        shares = self._task.weighing.shares(part.counts for part in parts)
        arguments = (
            list(map(self._feed, parts)),
            shares,
            lr,
            self._task.settings.clip_norm,
            [seed, step],
        )
        return StepOutcome(
            *self._ranks.call(OrtLearner.step, *arguments, fingerprint=describe(parts, lr))
        )

    def evaluate(self, part: MicroBatch) -> Sequence[float]:
        """The graph gives one number, so it runs for each term."""
        feed, terms = self._feed(part), np.eye(len(self._task.weighing.weights))
        return [
            self._ranks.call(OrtLearner.evaluate, feed, t, fingerprint=describe([part]))
            for t in terms
        ]

    def predict(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        raise _lacks("`predict`")

    def keep_best(self) -> None:
        raise _lacks("--keep-best")

    def restore_best(self) -> None:
        raise _lacks("--keep-best")

    def fetch(self, name: str) -> Iterator[Array]:
        yield self._ranks.call(OrtLearner.fetch, name, fingerprint=name).ravel()

    def wait(self) -> None:
        self._ranks.call(OrtLearner.wait)

    def write_state(self, folder: Path) -> dict[str, Any]:
        return {
            "checksum": self._ranks.call(OrtLearner.write_state, folder),
            "weights": self.changing,
        }

    def read_state(self, folder: Path, state: Mapping[str, Any]) -> None:
        if state["weights"] != self.changing:
            raise InputError(f"the checkpoint {folder} trains other weights: freeze as its run did")
        self._ranks.call(OrtLearner.read_state, folder, state["checksum"])

    def close(self) -> None:
        if hasattr(self, "_ranks"):
            self._ranks.close()

    def _feed(self, part: MicroBatch) -> list[Array]:
        """The arrays in the order of the training graph's inputs."""
        labels = [] if part.labels is None else [part.labels]
        return [*(part.inputs[name] for name in self._artifacts.inputs), *labels]


def _check_supported(task: Task, options: Options) -> None:
    settings, mesh = task.settings, task.plan.mesh
    other_axes = [axis for axis in mesh if axis != "dp" and mesh[axis] > 1]
    lacking = {
        f"the mesh {mesh}, only dp": other_axes,
        "--shard entries": task.plan.entries,
        "--amp": settings.amp,
        "--loss contrastive": task.loss == "contrastive",
        "--recompute": settings.recompute,
        f"--provider {options.provider}": options.provider != "cpu",
        f"--optimizer {settings.optimizer}": settings.optimizer not in ("sgd", "adamw"),
        "--no-decay": settings.no_decay,
        "--lr-scale": settings.lr_scale,
        "SGD with --momentum": settings.momentum,
        "SGD with --weight-decay": settings.optimizer == "sgd" and settings.weight_decay,
    }
    for what in filter(lacking.get, lacking):
        raise _lacks(what)


def _lacks(what: str) -> InputError:
    return InputError(f"--engine ort-training cannot serve {what}: use --engine graphshard")
