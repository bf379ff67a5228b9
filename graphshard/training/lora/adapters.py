"""A run's adapters. They lie apart from the model, and are attached to each copy of it."""

import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from graphshard.errors import InputError
from graphshard.graph.marks import FROZEN
from graphshard.graph.op import op_name
from graphshard.graph.program import Program
from graphshard.graph.torch_names import TorchNames
from graphshard.runtime.values import Array
from graphshard.training.lora.attention import take_out_projection
from graphshard.training.lora.branch import SUFFIXES, add_branch, remove_branches
from graphshard.training.lora.given import read_starts
from graphshard.training.lora.linear import (
    ATTENTION,
    QUANTIZED_ATTENTION,
    Linear,
    find_linears,
    is_plain,
)
from graphshard.training.lora.selection import choose_layers, name_layers
from graphshard.training.plain_export.repair import KIND
from graphshard.training.settings import Settings


@dataclass(eq=False)
class Adapter:
    """Adds `scale * x @ a @ b` to a layer's result. `a` and `b` are the values at the start."""

    name: str
    a: Array
    b: Array
    scale: float
    is_chosen: bool  # if not, the model came with it
    is_given: bool = False  # its start is from a file, and no part of the model

    @property
    def factors(self) -> dict[str, Array]:
        return {self.name + SUFFIXES[0]: self.a, self.name + SUFFIXES[1]: self.b}

    def folded(self, trained: Mapping[str, Array]) -> tuple[Array, Array]:
        """The factors as files have them, with the scale in the second."""
        a, b = (
            trained.get(name, start).reshape(start.shape) for name, start in self.factors.items()
        )
        return a, (b.astype(np.float64) * self.scale).astype(b.dtype)

    def in_base(self) -> tuple[Array, Array]:
        """Folded factors that leave the model as it came."""
        return (self.a, np.zeros_like(self.b)) if self.is_given else self.folded({})


class Adapters:
    def __init__(self, model: ir.Model) -> None:
        """Takes out of `model` the adapters that an earlier run has left beside its layers."""
        inputs = set(model.graph.inputs)
        self._earlier = remove_branches(model.graph)
        #: Whether the model was saved for an adapter file, and so lacks what was trained.
        self.were_inputs = not inputs.issubset(model.graph.inputs)
        self.all: list[Adapter] = []
        self._by_result: dict[tuple[str | None, str | None], Adapter | None] = {}
        self._by_weight: dict[tuple[str | None, bool], Adapter] = {}

    @property
    def earlier(self) -> list[Array]:
        return [array for pair in self._earlier.values() for array in pair]

    def frozen_starts(self, trained: Collection[str]) -> list[Array]:
        """The factors that this run starts and never changes, unless their product stays 0."""
        chosen = (each for each in self.all if each.is_chosen)
        live = (each for each in chosen if each.b.any() or each.name + SUFFIXES[1] in trained)
        return [a for each in live for name, a in each.factors.items() if name not in trained]

    def choose(self, model: ir.Model, settings: Settings) -> None:
        if not (settings.lora or self._earlier):
            return
        if model.functions:
            for function in model.functions.values():
                function.opset_imports.update(model.opset_imports)
            common.InlinePass()(model)
        graph = model.graph
        layers = name_layers(graph, find_linears(graph))
        chosen = choose_layers(graph, layers, settings.lora_on) if settings.lora else set()
        graph.meta.pop(TorchNames.__name__)  # each copy finds its own
        for name, linears in layers.items():
            adapter = self._start(name, linears[0], settings if name in chosen else None)
            self._by_result |= {(each.y.name, each.weight.name): adapter for each in linears}
            if adapter:
                self.all.append(adapter)
                self._by_weight[linears[0].weight.name, linears[0].flipped] = adapter
        if taken := self.names().intersection(graph.initializers):
            raise InputError(
                f"the model has an adapter of its own, {min(taken)!r}: train that with "
                "--freeze '*' --unfreeze '*.lora_*', and without --lora"
            )

    def start_from(self, path: Path, head: Mapping[str, Array]) -> dict[str, Array]:
        """Returns the file's values for the weights of the `head`, if it has any."""
        if not (chosen := [each for each in self.all if each.is_chosen]):
            raise InputError("--lora-from needs --lora RANK")
        if any(each.b.any() for each in chosen):
            raise InputError("the model has trained adapters: give --lora-from the base model")
        starts = {name: array for each in chosen for name, array in each.factors.items()}
        given = read_starts(path, starts, head, chosen[0].scale)
        for each in chosen:
            each.a, each.b = (given.pop(name) for name in each.factors)
            each.is_given = True
        return given

    def names(self, *, chosen: bool = False) -> set[str]:
        return {name for each in self.all if each.is_chosen or not chosen for name in each.factors}

    def weights(self) -> set[str | None]:
        """The names of the weights that have an adapter."""
        return {name for name, _ in self._by_weight}

    def layers(self, graph: ir.Graph) -> dict[Adapter, list[Linear]]:
        """Each adapter with its nodes in a copy of the model, or in the form that it trains in."""
        found: dict[Adapter, list[Linear]] = {}
        for linear in find_linears(graph) if self.all else ():
            alike = self._by_weight.get((linear.weight.name, linear.flipped))
            if adapter := self._by_result.get((linear.y.name, linear.weight.name), alike):
                found.setdefault(adapter, []).append(linear)
        return found

    def attach(self, model: ir.Model) -> None:
        """For training. As in peft, all else then requires no gradient."""
        put_beside(model, self.layers(model.graph), lambda each: (each.a, each.b), trains=True)
        names, chosen = self.names(), self.names(chosen=True)
        for graph in model.graphs() if names else ():
            for name, weight in graph.initializers.items():
                if name in names:
                    weight.metadata_props[KIND] = "PARAMETER"
                if chosen and name not in chosen:
                    weight.metadata_props[FROZEN] = "1"

    def _start(self, name: str, linear: Linear, settings: Settings | None) -> Adapter | None:
        (depth, width), dtype = linear.features, linear.dtype.numpy()
        a, b = self._earlier.get(linear.y.producer() or linear.node, (None, None))
        if a is None or b is None or not b.any():
            a, b = np.empty((depth, 0), dtype), np.empty((0, width), dtype)
        if not (settings and settings.lora and settings.lora_alpha):
            return Adapter(name, a, b, 1, False) if len(b) else None
        more, scale = max(settings.lora - len(b), 0), settings.lora_alpha / settings.lora
        random = np.random.default_rng([settings.seed, zlib.crc32(name.encode())])
        drawn = random.uniform(-1, 1, (depth, more)) / depth**0.5  # peft's Kaiming uniform
        a, b = np.hstack([a, drawn]), np.vstack([b / scale, np.zeros((more, width))])
        return Adapter(name, a.astype(dtype), b.astype(dtype), scale, True)


def put_beside(
    model: ir.Model,
    layers: Mapping[Adapter, list[Linear]],
    factors_of: Callable[[Adapter], tuple[Array, Array]],
    *,
    trains: bool = False,
) -> None:
    program = Program(model)
    branches: dict[Linear, tuple[ir.Value, ir.Value, float]] = {}
    for adapter, linears in layers.items():
        arrays = (array.astype(adapter.a.dtype) for array in factors_of(adapter))
        a, b = map(program.initializer, adapter.factors, map(ir.tensor, arrays))
        branches |= dict.fromkeys(linears, (a, b, adapter.scale if trains else 1))
    order = {node: at for at, node in enumerate(model.graph.all_nodes())}
    # From the back, since a layer's input may be the result that an earlier branch takes over.
    for linear in sorted(branches, key=lambda each: -order[each.node]):
        name = op_name(linear.node)
        opens = name == QUANTIZED_ATTENTION or (trains and name == ATTENTION)
        parted = take_out_projection(program, linear) if opens and is_plain(linear.node) else linear
        add_branch(program, parted, *branches[linear])
