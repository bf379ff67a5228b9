"""A step's micro-batches, one forward and one backward at a time (1F1B).

A stage first runs as many forward passes as there are stages after it, and then takes turns. So it
holds the activations of at most that many micro-batches and one. Sends never wait, so no order of
arrival can deadlock. Without a pipeline, each micro-batch simply runs to its end.
"""

from collections import deque
from collections.abc import Collection, Mapping, Sequence

from graphshard.format.stages import stage_count
from graphshard.runtime.execute.executor import Halfway
from graphshard.runtime.values import Array, Value
from graphshard.training.worker.kernels import Kernels
from graphshard.training.worker.shipped import Runner
from graphshard.training.worker.tensors import Tensors

# The inputs, the labels, the random key and the gradient of the loss.
MicroBatch = tuple[Mapping[str, Array], Array | None, Array, Array]


class Accumulation:
    """What this stage has of a step's losses, summed gradients and new running statistics."""

    def __init__(self, runner: Runner, kernels: Kernels, statistics: Collection[str]) -> None:
        self._runner, self._kernels = runner, kernels
        self._tracked = {name: key for name, key in runner.gives.items() if key in statistics}
        self.losses: list[float] = []
        self.gradients: dict[str, Value] = {}
        self.statistics: dict[str, Value] = {}

    def run(self, tensors: Tensors, parts: Sequence[MicroBatch]) -> None:
        self._runner.place(tensors)
        rank, begun = tensors.rank, deque[Halfway]()
        for part in parts:
            begun.append(self._forward(tensors, *part))
            if len(begun) == stage_count(rank.mesh) - rank.stage:
                self._backward(begun.popleft())
        while begun:
            self._backward(begun.popleft())
        self._runner.executor.flush()

    def _forward(
        self,
        tensors: Tensors,
        inputs: Mapping[str, Array],
        labels: Array | None,
        random: Array,
        scale: Array,
    ) -> Halfway:
        held = tensors | self.statistics
        run = self._runner.begin(held, inputs, labels=labels, random=random, scale=scale)
        self.statistics = {key: run.values[name] for name, key in self._tracked.items()}
        self.losses += self._runner.loss(run)
        return run

    def _backward(self, run: Halfway) -> None:
        run.finish()
        totals = self.gradients
        for name, key in self._runner.gives.items():
            if name not in self._tracked:
                new = run.values.pop(name)
                totals[key] = self._kernels.add(totals[key], new) if key in totals else new
