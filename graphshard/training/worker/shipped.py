"""An SPMD graph as it travels to the ranks, and as it runs there."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from graphshard.format.stages import makers, stage_count
from graphshard.runtime.execute.channel import broadcast
from graphshard.runtime.execute.executor import Executor, Halfway
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Array, Value, to_host


class Shipped(NamedTuple):
    """`held` maps each input that the ranks hold to its key among their tensors.

    `gives` maps each output that is a gradient or a new statistic to the key that it is for.
    """

    model: Array
    held: Mapping[str, str]
    roles: Mapping[str, str]
    gives: Mapping[str, str]

    @classmethod
    def of(
        cls,
        model: onnx.ModelProto,
        held: Mapping[str, str],
        roles: Mapping[str, str] = {},
        gives: Mapping[str, str] = {},
    ) -> "Shipped":
        """`roles` names the inputs for the labels, the random key and the loss's scale."""
        return cls(np.frombuffer(model.SerializeToString(), np.uint8), held, roles, gives)


class Runner:
    def __init__(self, rank: Rank, shipped: Sequence[object], seed: int = 0) -> None:
        content, self.held, self.roles, gives = Shipped._make(shipped)
        model = onnx.load_model_from_string(content.tobytes())
        self.executor = Executor.of(rank, model, entropy=seed)
        own = self.executor.outputs
        self.gives = {name: key for name, key in gives.items() if name in own}
        stages, self._rank = makers(model.graph), rank
        self._homes = [(info.name, stages.get(info.name, [0])[0]) for info in model.graph.output]
        self._loss = own.intersection([model.graph.output[0].name])

    def place(self, tensors: dict[str, Value]) -> None:
        """Move those that an accelerator reads there, so that no run uploads them again."""
        for name, key in self.held.items():
            if key in tensors:
                tensors[key] = self.executor.place(name, tensors[key])

    def begin(
        self, tensors: Mapping[str, Value], inputs: Mapping[str, Value] = {}, **extra: Value
    ) -> Halfway:
        """Of the `extra` inputs, it takes those whose role it has."""
        feeds = {name: tensors[key] for name, key in self.held.items() if key in tensors}
        feeds |= {name: extra[role] for role, name in self.roles.items()}
        return self.executor.begin({**inputs, **feeds})

    def outputs(self, run: Halfway) -> list[Any]:
        """All of them, on every pipeline stage."""
        rank, found = self._rank, []
        for name, home in self._homes:
            own = rank.engine.to_python(run.values[name]) if home == rank.stage else None
            found.append(broadcast(rank, home, own) if stage_count(rank.mesh) > 1 else own)
        return found

    def loss(self, run: Halfway) -> list[float]:
        """The sums in the first output, if this rank's pipeline stage makes it."""
        return [float(x) for name in self._loss for x in to_host(run.values[name]).flat]
