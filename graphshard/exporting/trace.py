"""torch's dynamo exporter, kept from harming what training needs.

Left alone, it folds parameters into constants, merges equal ones, drops zero biases, unties
tables, and forgets which BatchNormalization and Dropout nodes are in training mode.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common

from graphshard.errors import InputError
from graphshard.exporting.call import Call
from graphshard.graph.modes import TRAINS

TIED = "graphshard.tied"  # a weight's other torch names, separated by spaces
_SOURCE = "pkg.torch.onnx.fx_node"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_TRAINING_NORM = "aten._native_batch_norm_legit_functional"
_SWITCH = "dropout_is_"
_PREFIX = "traced_module"


def trace(call: Call, opset: int, training: bool) -> ir.Model:
    with _in_mode(call.module, training), _quietly():
        model = _export(call, opset)
        _drop_prefix(model.graph)
        weights = _restore_weights(model.graph, call.module)
        _switch_dropout(model.graph, on=True)  # or the optimizer would remove attention's
        _optimize_around(model, weights)
    _mark_training(model)
    common.NameFixPass()(model)
    return model


class _Flat(torch.nn.Module):
    """Takes and gives tensors by position."""

    def __init__(self, call: Call, on_outputs: Callable[[list[str]], None]) -> None:
        super().__init__()
        self.add_module(_PREFIX, call.module)
        self._run, self._inputs, self._on_outputs = call.run, list(call.inputs), on_outputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = self._run(dict(zip(self._inputs, tensors, strict=True)))
        self._on_outputs(list(results))
        return tuple(results.values())


def _export(call: Call, opset: int) -> ir.Model:
    traces: list[list[str]] = []
    try:
        model: ir.Model = torch.onnx.export(
            _Flat(call, traces.append),
            tuple(call.inputs.values()),
            input_names=list(call.inputs),
            dynamic_shapes=(tuple(dict(call.dims.get(name, {})) for name in call.inputs),),
            opset_version=opset,
            optimize=False,
            verbose=False,
        ).model
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().split("\n\n")[0]
        raise InputError(f"torch cannot export {type(call.module).__name__}: {cause}") from error
    if not model.graph.outputs:
        raise InputError(f"{type(call.module).__name__} returns no tensor")
    for at, name in enumerate(traces[-1]):
        old = model.graph.outputs[at]
        new = model.graph.outputs[at] = ir.Value(name=name, type=old.type, shape=old.shape)
        model.graph.append(ir.node("Identity", [old], outputs=[new]))
    return model


def _restore_weights(graph: ir.Graph, module: torch.nn.Module) -> list[ir.Value]:
    """Every parameter, and each saved buffer in use, as one value under its first name."""
    state = module.state_dict(keep_vars=True)
    aliases: dict[int, list[str]] = {}
    for name, tensor in state.items():
        aliases.setdefault(id(tensor), []).append(name)
    weights = []
    for names in aliases.values():
        found = [graph.initializers[name] for name in names if name in graph.initializers]
        if not found and not isinstance(state[names[0]], torch.nn.Parameter):
            continue
        first, *twins = found or [_unused_parameter(graph, names[0], state[names[0]])]
        for twin in twins:
            twin.replace_all_uses_with(first)
            del graph.initializers[twin.name or ""]
        first.name = names[0]
        if names[1:]:
            first.metadata_props[TIED] = " ".join(names[1:])
        weights.append(first)
    return weights


def _unused_parameter(graph: ir.Graph, name: str, parameter: torch.Tensor) -> ir.Value:
    tensor = ir.tensor(parameter.detach())
    value = ir.val(name, tensor.dtype, list(parameter.shape), const_value=tensor)
    value.metadata_props[_KIND] = "PARAMETER"
    graph.register_initializer(value)
    return value


def _drop_prefix(graph: ir.Graph) -> None:
    """Names and module paths become those of the module itself, not of its wrapper."""
    for value in list(graph.initializers.values()):
        value.name = (value.name or "").removeprefix(f"{_PREFIX}.")
    for notes in graph.metadata_props, *(node.metadata_props for node in graph.all_nodes()):
        notes.pop("pkg.torch.onnx.stack_trace", None)  # it holds the user's paths
        notes |= {k: v.replace(f"{_PREFIX}.", "").replace(_PREFIX, "") for k, v in notes.items()}


def _optimize_around(model: ir.Model, weights: list[ir.Value]) -> None:
    """While they are inputs, the optimizer knows nothing of the weights' numbers."""
    graph, tensors = model.graph, [weight.const_value for weight in weights]
    for weight in weights:
        del graph.initializers[weight.name or ""]
        weight.const_value = None
    graph.inputs.extend(weights)
    onnxscript.optimizer.optimize_ir(model)
    for weight, tensor in zip(weights, tensors, strict=True):
        graph.inputs.remove(weight)
        weight.const_value = tensor
        graph.register_initializer(weight)


def _switch_dropout(graph: ir.Graph, on: bool) -> None:
    switch = ir.val(f"{_SWITCH}{on}", const_value=ir.tensor(np.array(on)))
    graph.register_initializer(switch)
    for node in graph.all_nodes():
        if node.op_type == "Dropout" and _trains(node):
            node.resize_inputs(3)
            node.replace_input_with(2, switch)


def _trains(node: ir.Node) -> bool:
    """Whether the node comes from a layer in training mode."""
    if node.op_type == "Dropout":
        switch = node.inputs[2] if len(node.inputs) > 2 else None
        fixed = ir.convenience.get_const_tensor(switch) if switch else None
        return fixed is None or bool(fixed.numpy())
    source = node.metadata_props.get(_SOURCE, "")
    return node.op_type == "BatchNormalization" and _TRAINING_NORM in source


def _mark_training(model: ir.Model) -> None:
    """A marked node trains, and stays right for inference. In training mode, onnxruntime would
    write running statistics over any small weight that happens to equal them."""
    for node in filter(_trains, model.graph.all_nodes()):
        node.metadata_props[TRAINS] = "1"
    _switch_dropout(model.graph, on=False)
    for switch in [w for name, w in model.graph.initializers.items() if name.startswith(_SWITCH)]:
        if not switch.uses():
            del model.graph.initializers[switch.name or ""]


@contextmanager
def _in_mode(module: torch.nn.Module, training: bool) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.train(training)
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns at length about matters that are handled here."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
