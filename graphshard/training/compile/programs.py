"""The gradient program and the evaluation program, as the ranks get them."""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import onnx_ir as ir
import xxhash

from graphshard.api.rewrite import Progress
from graphshard.format.stages import Stages
from graphshard.passes.finish import snapshot, stored_weights
from graphshard.passes.manager import PassManager
from graphshard.passes.results import Layouts, ModelBoundaries, Staging
from graphshard.passes.training.added import added_inputs
from graphshard.passes.training.results import (
    BackwardPass,
    GradientParts,
    NarrowWeights,
    RunningStatistics,
    TrainingSetup,
    UpdateSpecs,
)
from graphshard.sharding import ShardingSpec
from graphshard.training.compile.stored import read_bytes
from graphshard.training.compile.transfers import Forms
from graphshard.training.worker.shipped import Shipped


class HeldWeight(NamedTuple):
    """A weight as the ranks hold it, and the tensor that it starts from, which may be narrower."""

    spec: ShardingSpec
    dtype: ir.DataType
    tensor: ir.TensorProtocol


@dataclass
class Compiled:
    shipped: Shipped
    # The weights that the ranks must be given, by their keys there.
    weights: dict[str, HeldWeight]
    # The pipeline stages that need each key, unless all do.
    holders: dict[str, Stages]


def compile_program(
    manager: PassManager, progress: Progress | None = None, prefix: str = ""
) -> Compiled:
    """The setup's `stored_specs` are on the ranks already. Other weights get keys with `prefix`."""
    manager.run(progress=progress)
    held, weights, holders = {}, {}, {}
    for weight in stored_weights(manager):
        name = held[weight.name or ""] = weight.name or ""
        if name not in manager[TrainingSetup].stored_specs:
            tensor = weight.const_value
            assert tensor is not None
            held[name] = prefix + name
            start = manager[NarrowWeights].tensors.get(weight, tensor)
            weights[prefix + name] = HeldWeight(manager[Layouts].spec(weight), tensor.dtype, start)
        holders[held[name]] = manager[Staging].holders(weight)
    shipped = Shipped.of(snapshot(manager), held, added_inputs(manager.graph), _gives(manager))
    return Compiled(shipped, weights, holders)


def share_weights(new: Compiled, loaded: Compiled, changing: Container[str]) -> Compiled:
    """Let `new` read the equal weights of `loaded`, such as the pieces that a pass has cut."""

    def form(program: Compiled, key: str) -> tuple[object, ...]:
        spec, dtype, tensor = program.weights[key]
        return spec, dtype, tensor.dtype, program.holders[key]

    alike = defaultdict(list)
    for key in loaded.weights.keys() - new.holders.keys():
        if key not in changing:
            alike[form(loaded, key)].append(key)
    digest = cache(lambda key: _digest(loaded.weights[key].tensor))
    twins = {}
    for key, weight in new.weights.items():
        if candidates := sorted(alike[form(new, key)]):
            own = _digest(weight.tensor)
            twins[key] = next((each for each in candidates if digest(each) == own), key)
    held = {name: twins.get(key, key) for name, key in new.shipped.held.items()}
    missing = {key: weight for key, weight in new.weights.items() if twins.get(key, key) == key}
    return Compiled(new.shipped._replace(held=held), missing, new.holders)


def _digest(tensor: ir.TensorProtocol) -> int:
    digest = xxhash.xxh3_128()
    for piece in read_bytes(tensor):
        digest.update(piece)
    return digest.intdigest()


def trained_forms(manager: PassManager) -> Iterator[Forms]:
    parts = manager.get(GradientParts)  # the planner's sketch stops before that pass
    gradients = (end.spec for end in manager[ModelBoundaries].outputs[1:] if end.spec)
    for weight, gradient in zip(manager[BackwardPass].trained, gradients, strict=False):
        specs = manager[Layouts].spec(weight), gradient, manager[UpdateSpecs].specs[weight]
        makers = tuple(parts.by_stage.get(weight, ())) if parts else ()
        yield Forms(weight, *specs, manager[Staging].holders(weight), makers)


def _gives(manager: PassManager) -> dict[str, str]:
    statistics, backward = manager[RunningStatistics].updated, manager[BackwardPass]
    gives = {new.name or "": statistic.name or "" for statistic, new in statistics.items()}
    for weight in backward.trained:
        parts = manager[GradientParts].by_stage.get(weight) or {0: backward.gradients[weight]}
        gives |= {part.name or "": weight.name or "" for part in parts.values()}
    # A rank passes over what its stage does not give, so a lost name would go unnoticed there.
    assert gives.keys() <= {value.name for value in manager.graph.outputs}
    return gives
