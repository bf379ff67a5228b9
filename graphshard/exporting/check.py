"""Compare an exported model with its module on the example inputs, in this process.

In eval mode the outputs are compared. In training, so are the gradients and the updated buffers.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from numpy.typing import NDArray

from graphshard.autodiff import NoGradient, differentiate
from graphshard.errors import InputError
from graphshard.exporting.call import ModuleCall, Tensors
from graphshard.exporting.reference import WORDS, FixedDraws
from graphshard.exporting.state import in_mode, named_state, on_copies
from graphshard.format import ops
from graphshard.graph.builder import Builder
from graphshard.graph.facts import is_floating, set_contents, shape_of
from graphshard.graph.marks import updates
from graphshard.graph.modes import trains
from graphshard.graph.program import Program
from graphshard.graph.publish import is_large, publish
from graphshard.graph.training_form import take_form
from graphshard.passes.context import Context
from graphshard.passes.manager import PassManager
from graphshard.passes.prepare.canonicalize import Canonicalize
from graphshard.passes.prepare.fold_sizes import FoldSizes
from graphshard.passes.prepare.infer_sizes import InferSizes
from graphshard.passes.prepare.simplify import Simplify
from graphshard.passes.training.results import RunningStatistics, TrainingSetup
from graphshard.passes.training.set_mode import SetMode
from graphshard.plan.syntax import Plan
from graphshard.sharding import Mesh
from graphshard.sharding.size import Shape, product

Arrays = dict[str, NDArray[Any]]
TOLERANCE = 2e-4  # of the length of a float32 tensor
_NOISE_MARGIN = 10
_WHOLE = 1 << 16  # of a gradient with more elements, a weighted sum of each row is compared
_OUTPUT, _GRADIENT, _UPDATE = "the output {!r}", "the gradient of {!r}", "the new value of {!r}"


class TorchComparison(NamedTuple):
    differences: list[str]
    #: The parameters before an op that has no gradient. Training refuses them by itself.
    blocked: list[str]


def check_training(model: ir.Model, call: ModuleCall) -> None:
    """Raises InputError, naming what differs."""
    try:
        found = compare(model, call).differences
    except (InputError, RuntimeError) as error:
        raise InputError(
            f"{type(call.module).__name__} cannot be compared with its export: {error}. "
            "To export it unchecked, give --no-check or check=False"
        ) from error
    if found:
        more = f", and {len(found) - 3} more differ" if len(found) > 3 else ""
        raise InputError(
            f"the export of {type(call.module).__name__} would not train as torch does: "
            f"{'; '.join(found[:3])}{more}"
        )


def compare(model: ir.Model, call: ModuleCall) -> TorchComparison:
    learning = _Graph(model, call.module, training=True)
    found = list(_differences(learning, call))
    inferring = _Graph(model, call.module, training=False)
    found += [f"in eval mode, {line}" for line in _differences(inferring, call)]
    return TorchComparison(found, learning.blocked)


def _differences(graph: "_Graph", call: ModuleCall) -> Iterator[str]:
    inputs = {name: _telling(x) for name, x in call.inputs.items()}
    got = graph.run(inputs)
    expected = _run_module(call, inputs, graph)
    noisy: Arrays = {}
    for what in expected:
        ours = got.get(what, np.zeros_like(expected[what]))
        if ours.shape != expected[what].shape:
            yield f"{what} has the shape {ours.shape}, not {expected[what].shape}"
            continue
        error, length = _distance(ours, expected[what]), _distance(0, expected[what])
        allowed = _tolerance(ours) * length
        if not error <= allowed:
            noisy = noisy or _run_module(call, inputs, graph, jitter=True)
            noise = _distance(noisy[what], expected[what])
            if not error <= allowed + _NOISE_MARGIN * noise:
                yield f"{what} is off by {error:.3g}, and its norm is {length:.3g}"


class _FixedWords(SetMode):
    def run(self) -> RunningStatistics:
        self.replace_draws()  # in eval mode too
        return super().run()

    def words(self, b: Builder, salt: str, shape: Shape) -> ir.Value:
        places = b.Mod(b.Range(0, product(shape), 1), len(WORDS))
        return b.reshape(b.Gather(WORDS, places), shape)


class _Graph:
    """The model as training prepares it, with an output for each thing to compare."""

    def __init__(self, model: ir.Model, module: torch.nn.Module, training: bool) -> None:
        self.training = training
        self.blocked: list[str] = []
        take_form(model := model.clone(), training)
        context = Context(Program(model), Plan(Mesh({"dp": 1})))
        manager = PassManager([Canonicalize, InferSizes, _FixedWords, Simplify, FoldSizes], context)
        self._program, graph = context.program, model.graph
        manager.give(TrainingSetup([], evaluates=not training))
        manager.run(until=InferSizes)
        weights = [graph.initializers[n] for n in named_state(module) if n in graph.initializers]
        self.trained = [
            name for name, p in module.named_parameters() if training and p.requires_grad
        ]
        norms = (n for n in graph if n.op_type == "BatchNormalization" and trains(n))
        changing = {*updates(graph), *(value for norm in norms for value in norm.inputs[3:])}
        self.updated = [value.name or "" for value in weights if value in changing]
        for weight in weights:
            if weight in changing or is_floating(weight):
                set_contents(weight, None)
        manager.run(until=FoldSizes)
        statistics = manager[RunningStatistics].updated
        ends = {_OUTPUT.format(y.name): y for y in graph.outputs}
        ends |= {_UPDATE.format(old.name): new for old, new in statistics.items()}
        ends |= self._gradients()
        b = Builder(self._program, graph)
        graph.outputs[:] = [b.Identity(value) for value in ends.values()]
        self._ends = list(ends)
        manager.run()
        self._program.remove_unused()
        del model.opset_imports[ops.DOMAIN]

    def _gradients(self) -> dict[str, ir.Value]:
        graph = self._program.graph
        b = Builder(self._program, graph)
        wrt = [graph.initializers[name] for name in self.trained if name in graph.initializers]
        seeds = {
            y: _pattern(b, y, shape, at)
            for at, y in enumerate(graph.outputs)
            if wrt and is_floating(y) and (shape := shape_of(y)) is not None
        }
        try:
            found = differentiate(self._program, seeds, wrt).of
        except NoGradient as error:
            self.blocked += [weight.name or "" for weight in error.blocked]
            self.trained = [name for name in self.trained if name not in self.blocked]
            return self._gradients()
        return {_GRADIENT.format(w.name): _summary(b, found[w], w) for w in wrt if w in found}

    def run(self, inputs: Tensors) -> Arrays:
        """Large weights are fed, which copies none, and keeps the model under protobuf's limit."""
        weights = list(filter(is_large, self._program.graph.initializers.values()))
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena, options.log_severity_level = False, 4
        serialized = publish(self._program, weights).SerializeToString()
        try:
            feed = {name: x.numpy(force=True) for name, x in inputs.items()}
            feed |= {
                w.name or "": w.const_value.numpy() for w in weights if w.const_value is not None
            }
            session = onnxruntime.InferenceSession(serialized, options, ["CPUExecutionProvider"])
            return dict(zip(self._ends, session.run(None, feed), strict=True))
        except Exception as error:  # onnxruntime's errors have no common class
            raise InputError(f"onnxruntime cannot run the graph: {error}") from error


def _run_module(call: ModuleCall, inputs: Tensors, graph: _Graph, jitter: bool = False) -> Arrays:
    module = call.module
    with (
        in_mode(module, graph.training),
        on_copies(module, graph.updated),
        torch.random.fork_rng(devices=[]),
        torch.set_grad_enabled(graph.training),
        FixedDraws(jitter),
    ):
        before = {name: buffer.clone() for name, buffer in module.named_buffers()}
        outputs = call.run({name: x.clone() for name, x in inputs.items()})
        found = {_OUTPUT.format(name): y for name, y in outputs.items()}
        state = named_state(module)
        for name, buffer in module.named_buffers() if graph.training else ():
            stays = name in before and torch.allclose(buffer, before[name], 0, 0, equal_nan=True)
            if not stays and not name.endswith("num_batches_tracked"):
                found[_UPDATE.format(name)] = buffer
        found |= {_UPDATE.format(name): state[name] for name in graph.updated if graph.training}
        found |= _module_gradients(outputs, {name: state[name] for name in graph.trained})
        return {what: tensor.numpy(force=True).copy() for what, tensor in found.items()}


def _module_gradients(outputs: Tensors, weights: Mapping[str, torch.Tensor]) -> Tensors:
    total = sum(
        (y * _waves(y.numel(), at).to(y).reshape(y.shape)).sum()
        for at, y in enumerate(outputs.values())
        if y.requires_grad
    )
    if weights and isinstance(total, torch.Tensor):
        total.backward()
    found = {}
    for name, weight in weights.items():
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
        if weight.numel() > _WHOLE:
            rows = gradient.reshape(len(weight), -1)
            gradient = (rows * _waves(rows.shape[1]).to(rows)).sum(1)
        found[_GRADIENT.format(name)] = gradient
    return found


def _waves(count: int, start: int = 0) -> torch.Tensor:
    """Numbers from -1 to 2 with no pattern."""
    return torch.tensor(np.resize(np.roll(WORDS, -start) / 2**32 * 3 - 1, count))


def _pattern(b: Builder, like: ir.Value, shape: Shape, start: int = 0) -> ir.Value:
    """`_waves` in a graph."""
    places = b.Mod(b.Range(0, product(shape), 1), len(WORDS))
    return b.reshape(b.cast(b.Gather(_waves(len(WORDS), start).numpy(), places), like.dtype), shape)


def _summary(b: Builder, gradient: ir.Value, weight: ir.Value) -> ir.Value:
    assert weight.const_value is not None
    if weight.const_value.size <= _WHOLE:
        return gradient
    rows, *rest = weight.const_value.shape.numpy()
    matrix = b.reshape(gradient, [rows, math.prod(rest)])
    return b.ReduceSum(b.Mul(matrix, _pattern(b, gradient, (math.prod(rest),))), [1], keepdims=0)


def _telling(example: torch.Tensor) -> torch.Tensor:
    """Zeros are a common example, and would hide most differences."""
    if not example.is_floating_point() or example.any():
        return example
    return torch.rand(example.shape, generator=torch.Generator().manual_seed(0)).to(example)


def _tolerance(array: NDArray[Any]) -> float:
    return max(TOLERANCE, 16 * float(np.finfo(array.dtype).eps)) if array.dtype.kind == "f" else 0


def _distance(array: Any, expected: NDArray[Any]) -> float:
    """Over the elements that are finite in torch."""
    with np.errstate(all="ignore"):
        gaps = np.subtract(array, expected, dtype=np.float64)
        return float(np.linalg.norm(np.asarray(gaps)[np.isfinite(expected)]))
