"""A Trainer's part on each rank. It imports nothing of the compiler.

A step runs the gradient program on each micro-batch and adds up the gradients. It then reduces
them bucket by bucket, agrees on their norm, and updates its own shards.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphshard.format.element_types import DTYPES
from graphshard.format.manifest import spec_from_json
from graphshard.format.stages import stage_count
from graphshard.runtime.comm.collectives import all_reduce
from graphshard.runtime.providers import arena_bytes
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Array, Value, to_host
from graphshard.sharding.size import static
from graphshard.training.settings import Settings, clip_factor
from graphshard.training.worker import shard_files
from graphshard.training.worker.accumulation import Accumulation, MicroBatch
from graphshard.training.worker.kernels import DeviceKernels, HostKernels, Kernels
from graphshard.training.worker.optimizers import ParameterGroup, numbers_of, optimizer_of
from graphshard.training.worker.shipped import Runner, Shipped
from graphshard.training.worker.tensors import Tensors

Spec = dict[str, Any]
_LARGEST_REGION, _PLUG = 1 << 30, 1 << 16
_BEST = ":best"


class Bucket(NamedTuple):
    """Weights whose gradients are reduced together. A program that would do nothing is None."""

    update_specs: Mapping[str, Spec]
    reduce: Shipped | None  # gradients, from the form that they are made in to that of the update
    narrow: Shipped | None  # weights, from the form that they rest in to that of the update
    widen: Shipped | None  # and back


class Learner:
    def __init__(
        self,
        rank: Rank,
        settings: Settings,
        gradient: Shipped,
        buckets: Sequence[Bucket],
        trained: Sequence[str],
        statistics: Sequence[str],
        groups: Mapping[str, ParameterGroup],
    ) -> None:
        """`gradient` gives the loss, the gradients of `trained` and the new `statistics`."""
        self._rank, self._settings = rank, settings
        self._trained, self._statistics, self._groups = trained, statistics, groups
        self._best: dict[str, str] = {}  # the key of each weight's best copy, once there are any
        self._optimizer = optimizer_of(self._settings)
        self._kernels: Kernels = DeviceKernels(rank) if rank.engine.accelerated else HostKernels()
        self.tensors = Tensors(rank)
        self.gradient = Runner(rank, gradient, self._settings.seed)
        self._update_specs = {
            name: spec_from_json(spec, rank.mesh)
            for specs, *_ in buckets
            for name, spec in specs.items()
        }
        self._buckets = [
            (list(specs), [Runner(rank, step) if step else None for step in steps])
            for specs, *steps in buckets
        ]

    def declare(self, weights: Sequence[tuple[str, Spec, Sequence[int], int]]) -> None:
        """Make room for this rank's shard of each weight, and for its optimizer state."""
        for key, document, stages, code in weights:
            self.tensors.add(key, spec_from_json(document, self._rank.mesh), stages, DTYPES[code])
            if finer := self._update_specs.get(key):
                for state in self._state_of(key):
                    self.tensors.add(state, finer, stages, DTYPES[code])
                if len(holders := self._stages(key)) > 1:
                    self._rank.among(holders)  # now, while all ranks are together

    def reserve(self) -> None:
        """The arena joins free blocks only within a region, so give it a large one, untouched."""
        held = sum(shard.nbytes for shard in self.tensors.values())
        region = min(1 << (2 * max(held, _PLUG)).bit_length(), _LARGEST_REGION)
        # The next region would be as large, and later steps would fill that one first. With its
        # end plugged, this one is the better fit.
        rest = arena_bytes(region - _PLUG)
        self._plug = arena_bytes(_PLUG)
        del rest

    def load(self, pieces: Sequence[tuple[str, Array, int]]) -> None:
        for key, piece, start in pieces:
            self.tensors.fill(key, piece, start)

    def add_evaluation(self, program: Shipped) -> None:
        self._evaluation = Runner(self._rank, program, self._settings.seed)

    def evaluate(self, inputs: Mapping[str, Array], labels: Array | None) -> list[float]:
        self._evaluation.place(self.tensors)
        run = self._evaluation.begin(self.tensors, inputs, labels=labels)
        self._evaluation.executor.flush()
        return self._losses(self._evaluation.loss(run))

    def add_prediction(self, program: Shipped) -> None:
        self._prediction = Runner(self._rank, program, self._settings.seed)

    def predict(self, inputs: Mapping[str, Array]) -> list[Any]:
        self._prediction.place(self.tensors)
        run = self._prediction.begin(self.tensors, inputs)
        self._prediction.executor.flush()
        outputs = self._prediction.outputs(run)
        return (
            [] if self._rank.started and self._rank.number else outputs
        )  # a caller takes rank 0's

    def step(
        self,
        parts: Sequence[MicroBatch],
        loss_scale: float,
        lr: float,
        update: int,
    ) -> tuple[list[float], float, bool]:
        """Each part's sums of the loss, the gradient's norm, and whether these were finite.

        Unless all is finite, nothing changes.
        """
        sums = Accumulation(self.gradient, self._kernels, set(self._statistics))
        sums.run(self.tensors, parts)
        gradients = sums.gradients
        self._reduce(gradients)
        losses = self._losses(sums.losses)
        norm = self._norm(gradients) / loss_scale
        # All ranks have the same bits here, so they make the same choice.
        if not all(map(math.isfinite, (*losses, norm))):
            return losses, norm, False
        clip = clip_factor(self._settings.clip_norm, norm)
        self._update(gradients, lr, update, clip / loss_scale)
        self.tensors |= sums.statistics
        return losses, norm, True

    def keep_best(self) -> None:
        self._add_best()
        for name, copy in self._best.items():
            if name in self.tensors:
                self.tensors[copy][...] = to_host(self.tensors[name])

    def restore_best(self) -> None:
        for name, copy in self._best.items():
            if name in self.tensors:
                self.tensors[name] = self.tensors[copy].copy()

    def fetch(self, key: str, start: int, stop: int) -> Array:
        return self.tensors.piece(key, start, stop)

    def write_shards(self, folder: str) -> list[Any]:
        return self._rank.share(
            shard_files.write_shards(Path(folder), self.tensors, self._changing)
        )

    def read_shards(self, folder: str, contents: shard_files.Contents) -> None:
        if any(self._trained[0] + _BEST in shards for shards in contents["ranks"]):
            self._add_best()
        shard_files.read_shards(Path(folder), contents, self.tensors, self._changing)

    def wait(self) -> None:
        """Under a launcher, lets rank 0 finish its writing before the others go on."""

    @property
    def _changing(self) -> list[str]:
        states = (state for name in self._trained for state in self._state_of(name))
        return [*self._trained, *self._statistics, *states, *self._best.values()]

    def _add_best(self) -> None:
        tensors = self.tensors
        for name in () if self._best else (*self._trained, *self._statistics):
            self._best[name] = copy = name + _BEST
            tensors.add(copy, tensors.specs[name], tensors.stages[name], tensors.dtypes[name])

    def _state_of(self, weight: str) -> list[str]:
        return [f"{weight}:{state}" for state in self._optimizer.state]

    @property
    def _own_buckets(self) -> list[tuple[list[str], list[Runner | None]]]:
        return [(names, runners) for names, runners in self._buckets if names[0] in self.tensors]

    def _stages(self, weight: str) -> Sequence[int]:
        return self.tensors.stages[weight] or range(stage_count(self._rank.mesh))

    def _losses(self, own: list[float]) -> list[float]:
        """Those of the stage that has them."""
        pipelined = stage_count(self._rank.mesh) > 1
        return next(filter(None, self._rank.share(own))) if pipelined else own

    def _reduce(self, gradients: dict[str, Value]) -> None:
        """The stages that share a weight all get the same sum, so their copies stay equal."""
        for names, (reduce, _, _) in self._own_buckets:
            if names[0] in gradients:
                _move(reduce, gradients)
            for name in names if len(self._stages(names[0])) > 1 else ():
                own = to_host(gradients[name]) if name in gradients else self._zeros(name)
                (gradients[name],) = all_reduce(self._rank.among(self._stages(name)), own)

    def _zeros(self, weight: str) -> Array:
        shape = static(self._update_specs[weight].local_shape(self._rank.number))
        return np.zeros(shape, self.tensors.dtypes[weight])

    def _norm(self, gradients: Mapping[str, Value]) -> float:
        """Every copy of a shard has its say, so that an overflow on any rank reaches all."""
        mesh = self._rank.mesh
        own = 0.0
        for name, g in gradients.items():
            holders = mesh.size // stage_count(mesh) * len(self._stages(name))
            copies = holders // mesh.group_size(self._update_specs[name].axes)
            own += self._kernels.squares(g) / copies
        return math.sqrt(sum(self._rank.share(own)))

    def _update(self, gradients: dict[str, Value], lr: float, update: int, factor: float) -> None:
        tensors = self.tensors
        for names, (_, narrow, widen) in self._own_buckets:
            weights = {name: tensors[name] for name in names}
            _move(narrow, weights)
            for name in names:
                states, group = self._state_of(name), self._groups.get(name, ParameterGroup())
                numbers = numbers_of(self._settings, group, lr, update, factor)
                old = [weights[name], *(tensors[state] for state in states)]
                weights[name], *new = self._kernels.apply(
                    self._optimizer.rule, old, gradients.pop(name), numbers
                )
                tensors.update(zip(states, new, strict=True))
            _move(widen, weights)
            tensors |= weights


def _move(transfer: Runner | None, values: dict[str, Value]) -> None:
    if transfer:
        moved = transfer.executor.compute(
            {name: values[key] for name, key in transfer.held.items()}
        )
        values.update(zip(transfer.held.values(), moved, strict=True))
