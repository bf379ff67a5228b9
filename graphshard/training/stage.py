"""An SPMD graph as it travels to the ranks, and as it runs there."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from graphshard.format.specialize import specialize
from graphshard.runtime.executor import Executor
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Array, Value


class Stage(NamedTuple):
    """`held` maps each input that the ranks hold to its key among their tensors."""

    model: Array
    held: Mapping[str, str]
    roles: Mapping[str, str]

    @classmethod
    def of(
        cls, model: onnx.ModelProto, held: Mapping[str, str], roles: Mapping[str, str]
    ) -> "Stage":
        """`roles` names the inputs for the labels, the random key and the loss's scale."""
        return cls(np.frombuffer(model.SerializeToString(), np.uint8), held, roles)


class Runner:
    def __init__(self, rank: Rank, stage: Sequence[object], seed: int = 0) -> None:
        content, self.held, self.roles = Stage._make(stage)
        model = onnx.load_model_from_string(content.tobytes())
        graph = specialize(model.graph, rank.mesh, rank.number, entropy=seed)
        self.executor = Executor(rank, model, graph)

    def __call__(
        self, tensors: Mapping[str, Value], inputs: Mapping[str, Value] = {}, **extra: Value
    ) -> list[Value]:
        """The graph's outputs. Of the `extra` inputs, it takes those whose role it has."""
        feeds = {name: tensors[key] for name, key in self.held.items()}
        feeds |= {name: extra[role] for role, name in self.roles.items()}
        return self.executor.run({**inputs, **feeds})
