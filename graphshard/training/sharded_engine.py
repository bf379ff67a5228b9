"""Training on stock onnxruntime: the caller compiles the programs, and the ranks run them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from graphshard.api.rewrite import Progress
from graphshard.errors import InputError, RunError
from graphshard.format.element_types import DTYPES
from graphshard.format.manifest import spec_to_json
from graphshard.format.stages import AXIS, includes, stage_count
from graphshard.graph.facts import known_shape
from graphshard.passes.manager import PassManager
from graphshard.passes.results import Staging
from graphshard.passes.training.results import BackwardPass, RunningStatistics
from graphshard.runtime.engine import SessionSettings
from graphshard.runtime.options import Options
from graphshard.runtime.rpc.ranks import open_ranks
from graphshard.runtime.values import Array
from graphshard.sharding import ShardingSpec
from graphshard.sharding.size import static
from graphshard.training.compile.groups import parameter_groups
from graphshard.training.compile.programs import (
    Compiled,
    HeldWeight,
    compile_program,
    share_weights,
    trained_forms,
)
from graphshard.training.compile.stored import read_pieces
from graphshard.training.compile.task import Task
from graphshard.training.compile.transfers import make_buckets
from graphshard.training.data.batches import MicroBatch
from graphshard.training.engine import StepOutcome, describe, fingerprint
from graphshard.training.settings import CONTRASTIVE
from graphshard.training.worker.learner import Learner
from graphshard.training.worker.shipped import Shipped
from graphshard.training.worker.windows import PIECE_ELEMENTS, pieces_of


@dataclass
class Scaler:
    """Dynamic loss scaling, with the numbers of torch's GradScaler."""

    scale: float = 2.0**16
    good_steps: int = 0

    GROWTH_INTERVAL = 2000
    SMALLEST = 2.0**-24

    def note(self, finite: bool) -> None:
        self.good_steps = (self.good_steps + 1) % self.GROWTH_INTERVAL if finite else 0
        if not self.good_steps:
            self.scale *= 2 if finite else 0.5
        if self.scale < self.SMALLEST:
            raise RunError("the gradient is not finite at any loss scale: train without --amp")


class ShardedEngine:
    def __init__(self, task: Task, options: Options, progress: Progress) -> None:
        self._task, self._options, self._progress = task, options, progress
        manager = task.manager
        self._groups = parameter_groups(manager, task.weights, task.settings)
        self.compiled = compile_program(manager, progress)
        self._trained = [weight.name or "" for weight in manager[BackwardPass].trained]
        self._statistics = [each.name or "" for each in manager[RunningStatistics].updated]
        self.changing = [*self._trained, *self._statistics]
        self.warnings = task.warnings
        self._check_pipeline()
        self.buckets = list(make_buckets(list(trained_forms(manager))))
        self._loss_type = DTYPES[manager.graph.outputs[0].dtype or 0]
        self._loss_shape = static(known_shape(manager.graph.outputs[0]))
        self._scaler = Scaler() if task.settings.amp else None
        self._updates = 0
        self._evaluates = False
        self._predicted: list[str] = []  # the names of the outputs, once the ranks have the program

    def start(self) -> None:
        settings, shipped = self._task.settings, self.compiled.shipped
        self.ranks = open_ranks(
            Learner,
            settings,
            shipped,
            self.buckets,
            self._trained,
            self._statistics,
            self._groups,
            mesh=self._task.plan.mesh,
            options=_without_integer_kernels(self._options),
            fingerprint=f"the program {fingerprint([shipped.model])} and {settings}",
        )
        self._load(self.compiled, self._progress)
        self.ranks.call(Learner.reserve)

    def step(self, parts: Sequence[MicroBatch], lr: float, step: int, seed: int) -> StepOutcome:
        shares = self._task.weighing.shares(part.counts for part in parts)
        scale = self._scaler.scale if self._scaler else 1
        requests = [
            (
                part.inputs,
                part.labels,
                np.random.SeedSequence([seed, step, number]).generate_state(2),
                np.array(scale * shares, self._loss_type).reshape(self._loss_shape),
            )
            for number, part in enumerate(parts)
        ]
        losses, norm, finite = self.ranks.call(
            Learner.step, requests, scale, lr, self._updates + 1, fingerprint=describe(parts, lr)
        )
        self._updates += finite
        if self._scaler:
            self._scaler.note(finite)
        loss = sum(each * share for each, share in zip(losses, cycle(shares.tolist())))
        return StepOutcome(loss, norm, finite)

    def evaluate(self, part: MicroBatch) -> Sequence[float]:
        if not self._evaluates:
            shipped = self._add_program("evaluation", self._task.evaluation)
            self.ranks.call(Learner.add_evaluation, shipped)
            self._evaluates = True
        arguments = part.inputs, part.labels
        return self.ranks.call(Learner.evaluate, *arguments, fingerprint=describe([part]))

    def predict(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        if not self._predicted:
            shipped = self._add_program("prediction", self._task.prediction)
            self.ranks.call(Learner.add_prediction, shipped)
            self._predicted = [value.name or "" for value in self._task.deployed().graph.outputs]
        batch = f"the batch {fingerprint(list(inputs.values()))}"
        outputs = self.ranks.call(Learner.predict, inputs, fingerprint=batch)
        return dict(zip(self._predicted, outputs, strict=True))

    def keep_best(self) -> None:
        self.ranks.call(Learner.keep_best)

    def restore_best(self) -> None:
        self.ranks.call(Learner.restore_best)

    def fetch(self, name: str) -> Iterator[Array]:
        for piece in pieces_of(self.compiled.weights[name].tensor.size):
            yield self.ranks.call(Learner.fetch, name, piece.start, piece.stop, fingerprint=name)

    def wait(self) -> None:
        self.ranks.call(Learner.wait)

    def write_state(self, folder: Path) -> dict[str, Any]:
        written = self.ranks.call(Learner.write_shards, str(folder))
        return {
            "contents": {"mesh": dict(self._task.plan.mesh), "ranks": written},
            "updates": self._updates,
            "scaler": self._scaler and asdict(self._scaler),
        }

    def read_state(self, folder: Path, state: Mapping[str, Any]) -> None:
        self.ranks.call(Learner.read_shards, str(folder), state["contents"])
        self._updates = state["updates"]
        if self._scaler and state["scaler"]:
            self._scaler = Scaler(**state["scaler"])

    def close(self) -> None:
        if hasattr(self, "ranks"):
            self.ranks.close()

    def _check_pipeline(self) -> None:
        staging, statistics = self._task.manager[Staging], self._task.manager[RunningStatistics]
        if (count := staging.count) == 1:
            return
        if shared := [each.name for each in statistics.updated if len(staging.holders(each)) != 1]:
            raise InputError(
                f"the running statistic {shared[0]!r} would be on several pipeline stages: put its "
                "layer on one in the [stage] table"
            )
        if self._task.settings.accumulate < count:
            way = (
                "use fsdp"
                if self._task.loss == CONTRASTIVE
                else f"give --accumulate {count} or more"
            )
            self.warnings.append(
                f"with fewer micro-batches than its {count} stages, {AXIS} leaves ranks idle: {way}"
            )

    def _add_program(
        self, purpose: str, start: Callable[[Mapping[str, ShardingSpec]], PassManager]
    ) -> Shipped:
        """A program that reads the weights of training. The ranks get any others that it needs."""
        held = self.compiled.weights
        originals = {w.name for w in self._task.weights}.union(self._task.model.graph.initializers)
        stored = {name: each.spec for name, each in held.items() if name in originals}
        compiled = compile_program(start(stored), prefix=f"{purpose}:")
        for key in stored.keys() & compiled.holders.keys():
            needed = compiled.holders[key] or range(stage_count(self._task.plan.mesh))
            if not all(includes(self.compiled.holders[key], stage) for stage in needed):
                raise InputError(
                    f"{purpose} needs {key!r} on another pipeline stage than training does: put "
                    "its layer on one in the [stage] table"
                )
        compiled = share_weights(compiled, self.compiled, set(self.changing))
        self._load(compiled, lambda label, done, total: None)
        return compiled.shipped

    def _load(self, compiled: Compiled, progress: Progress) -> None:
        """Send the weights a few pieces at a time, so that no process holds a whole large one."""
        weights, declared = compiled.weights, []
        for key, (spec, dtype, _) in weights.items():
            if dtype not in DTYPES:
                raise InputError(f"training cannot hold {key!r}, which is of type {dtype}")
            declared.append((key, spec_to_json(spec), compiled.holders[key], int(dtype)))
        self.ranks.call(Learner.declare, declared)
        done, total = 0, sum(weight.tensor.size for weight in weights.values())
        for message in _messages(weights):
            arrays = [piece for _, piece, _ in message]
            self.ranks.call(Learner.load, message, fingerprint=f"weights {fingerprint(arrays)}")
            progress("load weights", done := done + sum(map(len, arrays)), total)


def _messages(weights: Mapping[str, HeldWeight]) -> Iterator[list[tuple[str, Array, int]]]:
    """Each piece with its weight's key and its start. Small ones travel together."""
    message, filled = [], 0
    for key, weight in weights.items():
        start = 0
        for piece in read_pieces(weight.tensor):
            message.append((key, piece, start))
            start, filled = start + len(piece), filled + len(piece)
            if filled >= PIECE_ELEMENTS:
                yield message
                message, filled = [], 0
    yield message


def _without_integer_kernels(options: Options) -> Options:
    """onnxruntime would fuse DequantizeLinear into products that round what the model does not."""
    given = options.session_settings or SessionSettings()
    entries = {**given.entries, "session.disable_quant_qdq": "1"}
    return replace(options, session_settings=given._replace(entries=entries))
