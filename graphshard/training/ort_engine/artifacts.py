"""From a model to the files that onnxruntime-training trains with."""

import math
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.files import MAX_MODEL_BYTES
from graphshard.graph.builder import Builder
from graphshard.graph.facts import known_shape
from graphshard.graph.marks import BY_FREQUENCY, PADDING, role_of
from graphshard.graph.modes import stop_training, trains
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.program import Program, replace_value
from graphshard.graph.publish import publish
from graphshard.passes.context import Context
from graphshard.passes.manager import PassManager
from graphshard.passes.results import Original
from graphshard.passes.training.add_loss import AddLoss
from graphshard.passes.training.added import add_input, added_inputs
from graphshard.passes.training.results import TrainingSetup
from graphshard.runtime.values import Array
from graphshard.sharding.size import static
from graphshard.training.settings import Settings

LAST_OPSET, IR_VERSION = 21, 10
# Its gradient rules read these ops' optional results.
_RESULTS = {"Dropout": 2, "LayerNormalization": 3, "MaxPool": 2, "SoftmaxCrossEntropyLoss": 2}
_TORCH_ADAM_MODE = 0
_STDERR = 2


class Artifacts(NamedTuple):
    files: dict[str, Array]  # the bytes of each, by name
    #: The graphs take these of the model's inputs, then any labels, then the loss's scale.
    inputs: list[str]
    trained: list[str]
    statistics: list[str]


def require_package() -> None:
    where = "in an environment of its own: see docs/training.md"
    if find_spec("onnxruntime.training") is None:
        raise InputError(f"--engine ort-training needs onnxruntime-training-cpu 1.19.2, {where}")
    try:
        import_module("onnxruntime.training.api")
    except ImportError as error:
        raise InputError(
            f"onnxruntime-training does not load ({error}). It must be {where}"
        ) from None


def make_artifacts(manager: PassManager, settings: Settings) -> Artifacts:
    program, graph, setup = manager.context.program, manager.graph, manager[TrainingSetup]
    if (opset := program.model.opset_imports[""]) > LAST_OPSET:
        raise InputError(
            f"--engine ort-training reads opsets up to {LAST_OPSET}, and the model has {opset}: "
            "export it again, or use --engine graphshard"
        )
    too_large = manager[Original].weight_bytes > MAX_MODEL_BYTES
    if too_large or any(w.dtype != ir.DataType.FLOAT for w in setup.trained):
        raise InputError(
            "--engine ort-training trains up to 2 GB of float32 weights: use --engine graphshard"
        )
    for node in graph:
        if lost := role_of(node) or (BY_FREQUENCY in node.metadata_props and "scale_grad_by_freq"):
            raise InputError(
                f"--engine ort-training would not train node {node.name!r} as torch does "
                f"({lost}): use --engine graphshard"
            )
    statistics = _set_modes(program)
    _add_scaled_loss(manager.context, setup)
    program.remove_unused()
    for value in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(value)
    for node in graph:
        _spell_out(program, node)
    inputs = [v.name or "" for v in graph.inputs if v.name not in added_inputs(graph).values()]
    trained = [weight.name or "" for weight in setup.trained if weight.uses()]
    del program.model.opset_imports[ops.DOMAIN]
    files = _generate(publish(program, []), trained, statistics, settings)
    return Artifacts(files, inputs, trained, statistics)


def _set_modes(program: Program) -> list[str]:
    """Returns the running statistics. The package makes every BatchNormalization train."""
    statistics = []
    for node in list(program.graph):
        name, b, op = op_name(node), Builder(program, node), Op(node)
        if name == "Dropout":
            # The package scales the gradient by the ratio, also where the switch is off.
            on, switch = trains(node), b.value(np.array(True))
            ratio = op.input(1) if on and op.has(1) else b.value(np.array(0.5 * on, np.float32))
            node.resize_inputs(3)
            node.replace_input_with(1, ratio)
            node.replace_input_with(2, switch)
        elif name == "BatchNormalization" and trains(node):
            stop_training(node)
            statistics += [op.input(at).name or "" for at in (3, 4)]
        elif name == "BatchNormalization":
            with suppress(NoRule):
                replace_value(node.outputs[0], _fixed_normalization(b, op))
        elif PADDING in node.metadata_props:
            replace_value(node.outputs[0], _padded_lookup(b, op))
        elif name == "Gelu" and op.attribute("approximate") == "tanh":
            replace_value(node.outputs[0], _tanh_gelu(b, op.input()))
    return list(dict.fromkeys(statistics))


def _fixed_normalization(b: Builder, op: Op) -> ir.Value:
    channels = [op.shape()[1], *[1] * (op.rank() - 2)]
    scale, bias, mean, variance = (b.reshape(op.input(at), channels) for at in range(1, 5))
    deviation = b.Sqrt(b.Add(variance, b.number(op.attribute("epsilon", 1e-5), variance)))
    return b.Add(b.Mul(b.Sub(op.input(), mean), b.Div(scale, deviation)), bias)


def _padded_lookup(b: Builder, op: Op) -> ir.Value:
    """The padding row goes through fixed point, since no gradient passes through integers."""
    ids, index = op.input(1), int(op.node.metadata_props[PADDING])
    rows = b.Gather(op.input(), ids)
    unit = b.number(2.0**-40, rows)
    fixed = b.Mul(b.cast(b.cast(b.Div(rows, unit), ir.DataType.INT64), rows.dtype), unit)
    return b.Where(b.Unsqueeze(b.Equal(ids, b.number(index, ids)), [-1]), fixed, rows)


def _tanh_gelu(b: Builder, x: ir.Value) -> ir.Value:
    """The package gives every Gelu node the slope of the exact form."""
    cubic = b.Mul(b.Mul(b.Mul(x, x), x), b.number(0.044715, x))
    return b.Mul(x, b.Sigmoid(b.Mul(b.Add(x, cubic), b.number(2 * math.sqrt(2 / math.pi), x))))


def _add_scaled_loss(context: Context, setup: TrainingSetup) -> None:
    program, sums = context.program, AddLoss(context, setup).run().value
    b = Builder(program, program.graph, "loss")
    scale = add_input(program, "scale", ir.DataType.FLOAT, static(known_shape(sums)) or [1])
    loss = b.ReduceSum(b.Mul(sums, scale), keepdims=0)
    loss.shape = ir.Shape([])
    program.graph.outputs[:] = [loss]


def _spell_out(program: Program, node: ir.Node) -> None:
    """The package fails on a node that leaves these to their defaults."""
    if op_name(node) == "Transpose" and "perm" not in node.attributes:
        node.attributes.add(ir.AttrInt64s("perm", range(Op(node).rank())[::-1]))
    if count := _RESULTS.get(op_name(node)):
        node.resize_outputs(count)
        for result in node.outputs:
            result.name = result.name or program.name(f"{node.name}/saved")


def _generate(
    model: onnx.ModelProto, trained: list[str], statistics: list[str], settings: Settings
) -> dict[str, Array]:
    from onnxruntime.training import artifacts, onnxblock

    model.ir_version = IR_VERSION
    adamw = settings.optimizer == "adamw"
    tuning = {"betas": settings.betas, "eps": settings.eps, "weight_decay": settings.weight_decay}
    with tempfile.TemporaryDirectory() as folder, _as_old_onnx(), _without_stderr():
        try:
            artifacts.generate_artifacts(
                model,
                requires_grad=trained,
                frozen_params=statistics,
                optimizer=onnxblock.optim.AdamW(**tuning) if adamw else onnxblock.optim.SGD(),
                artifact_directory=folder,
            )
        except Exception as error:  # its own classes have no common base
            cause = re.sub(r"/\S+\.(cc|h):\d+ ", "", str(error)).strip()
            raise InputError(
                f"onnxruntime-training cannot train this model, so use --engine graphshard: {cause}"
            ) from error
        _decay_as_torch_does(Path(folder, "optimizer_model.onnx"))
        return {file.name: np.fromfile(file, np.uint8) for file in Path(folder).iterdir()}


def _decay_as_torch_does(path: Path) -> None:
    model = onnx.load(path)
    for attribute in (a for node in model.graph.node for a in node.attribute):
        if attribute.name == "adam_mode":
            attribute.i = _TORCH_ADAM_MODE
    onnx.save(model, path)


@contextmanager
def _as_old_onnx() -> Iterator[None]:
    """The package stamps its models with onnx's newest IR version, which it cannot read."""
    newest, vars(onnx)["IR_VERSION"] = onnx.IR_VERSION, IR_VERSION
    try:
        yield
    finally:
        vars(onnx)["IR_VERSION"] = newest


@contextmanager
def _without_stderr() -> Iterator[None]:
    """The package logs every graph pass there, whatever the level. Its errors are raised."""
    saved = os.dup(_STDERR)
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), _STDERR)
    try:
        yield
    finally:
        os.dup2(saved, _STDERR)
        os.close(saved)
