"""A module's graphs for inference and for training, as one model.

Left alone, torch's exporter folds parameters into constants, merges equal ones, drops zero biases,
unties tables, and forgets which BatchNormalization and Dropout nodes are in training mode.
"""

import logging
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common

from graphshard.errors import InputError
from graphshard.exporting.autograd import Untrainable
from graphshard.exporting.call import ModuleCall
from graphshard.exporting.capture import Capture, capture
from graphshard.exporting.check import check_training
from graphshard.exporting.difference import record_difference
from graphshard.exporting.hidden_state import refuse_hidden_state
from graphshard.exporting.state import hooked, in_mode, named_state
from graphshard.graph.facts import reads
from graphshard.graph.marks import FROZEN, ROLE, Role, role_of
from graphshard.graph.modes import TRAINS
from graphshard.graph.op import Op
from graphshard.graph.training_form import UNTRAINABLE

TIED = "graphshard.tied"  # a weight's other torch names, separated by spaces
_SOURCE = "pkg.torch.onnx.fx_node"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_TRAINING_NORM = "aten._native_batch_norm_legit_functional"
_SWITCH = "dropout_is_"
_UNKNOWN = "unknown.to.the.optimizer"
_BOUNDS = "Max", "Min", "Relu"
_ARITHMETIC = {"Add", "Cast", "Clip", "Identity", "Max", "Mul", "Reshape", "Squeeze", "Sub"}


def trace(call: ModuleCall, opset: int, training: bool, check: bool) -> ir.Model:
    """The module in eval mode. It trains in that mode too, unless `training`."""
    with _quietly():
        model = _both_forms(call, opset, training)
        if training and check:
            check_training(model, call)
    return model


def _both_forms(call: ModuleCall, opset: int, training: bool) -> ir.Model:
    with in_mode(call.module, False):
        inferring = capture(call, opset, training=False)
    model, learning = inferring.model, None
    try:
        if names := hooked(call.module):
            raise Untrainable(f"{names[0]!r} has a backward hook: use an autograd.Function")
        if training or inferring.misses_training:
            with in_mode(call.module, training):
                traced = capture(call, opset, training=True)
            with in_mode(call.module, training):
                refuse_hidden_state(call, traced.updated)
            learning = traced
    except (Untrainable, InputError) as reason:
        if training:
            name = type(call.module).__name__
            raise InputError(f"{name} cannot be exported for training: {reason}") from reason
        model.metadata_props[UNTRAINABLE] = str(reason)
    needed = _finish(learning, call.module, learning.updated) if learning else set()
    weights = _finish(inferring, call.module, needed)
    if learning:
        record_difference(model, learning.model.graph, weights)
    for name, value in model.graph.initializers.items():
        if name not in weights:
            value.metadata_props.setdefault(_KIND, "CONSTANT_TENSOR")
    return model


def _finish(found: Capture, module: torch.nn.Module, needed: Collection[str]) -> set[str]:
    """Optimize the graph. Returns the names of its weights, among which are those `needed`."""
    model, graph = found.model, found.model.graph
    common.InlinePass()(model)
    weights = _restore_weights(graph, module, needed)
    _mark_updates(found)
    _drop_idle_detaches(graph)
    _keep_small_chances(graph)
    _switch_dropout(graph, on=True)  # or the optimizer would remove attention's
    _optimize_around(model, weights)
    del graph.outputs[len(found.outputs) :]
    _mark_training(model)
    common.NameFixPass()(model)
    return {weight.name or "" for weight in weights}


def _restore_weights(
    graph: ir.Graph, module: torch.nn.Module, needed: Collection[str]
) -> list[ir.Value]:
    """Every parameter, and each saved buffer in use, as one value under its first name."""
    state, saved = named_state(module), module.state_dict(keep_vars=True)
    aliases: dict[int, list[str]] = {}
    for name, tensor in state.items():
        aliases.setdefault(id(tensor), []).append(name)
    weights = []
    for name, *others in aliases.values():
        found = [graph.initializers[n] for n in (name, *others) if n in graph.initializers]
        is_parameter = isinstance(state[name], torch.nn.Parameter)
        if not (is_parameter or name in needed or (found and name in saved)):
            continue
        first, *twins = found or [_unused_weight(graph, name, state[name])]
        for twin in twins:
            twin.replace_all_uses_with(first)
            del graph.initializers[twin.name or ""]
        first.name = name
        first.metadata_props[_KIND] = "PARAMETER" if is_parameter else "BUFFER"
        if others:
            first.metadata_props[TIED] = " ".join(others)
        if is_parameter and not state[name].requires_grad:
            first.metadata_props[FROZEN] = "1"
        weights.append(first)
    return weights


def _unused_weight(graph: ir.Graph, name: str, weight: torch.Tensor) -> ir.Value:
    tensor = ir.tensor(weight.detach())
    value = ir.val(name, tensor.dtype, list(weight.shape), const_value=tensor)
    graph.register_initializer(value)
    return value


def _mark_updates(found: Capture) -> None:
    graph = found.model.graph
    for at, name in enumerate(found.updated, len(found.outputs)):
        old, new = graph.initializers[name], graph.outputs[at]
        end = graph.outputs[at] = ir.Value(name=f"{name}/next", type=old.type, shape=old.shape)
        notes: dict[str, str] = {ROLE: Role.UPDATE.value}
        graph.append(ir.node("CastLike", [new, old], outputs=[end], metadata_props=notes))


def _drop_idle_detaches(graph: ir.Graph) -> None:
    """Those that no gradient would pass anyway."""
    weights = graph.initializers.values()
    learnt = {value for value in weights if value.metadata_props.get(_KIND) == "PARAMETER"}
    for node in graph:
        passes = node.op_type != "Shape" and not learnt.isdisjoint(reads(node))
        if role_of(node) != Role.DETACH:
            learnt.update(node.outputs if passes or role_of(node) == Role.CUSTOM else ())
        elif not passes:
            del node.metadata_props[ROLE]


def _keep_small_chances(graph: ir.Graph) -> None:
    """onnxruntime's Sigmoid is 0 below -18, and coarse before. That matters to a logarithm."""
    logged: set[ir.Value] = set()
    for node in reversed(graph):
        is_logged = node.outputs[0] in logged
        if node.op_type == "Log" or (is_logged and node.op_type in _ARITHMETIC):
            logged.update(reads(node))
        elif is_logged and node.op_type == "Sigmoid" and node.outputs[0].dtype == ir.DataType.FLOAT:
            x = Op(node).input()
            for op_type in "Neg", "Softplus", "Neg":
                node.prepend(
                    step := ir.node(op_type, [x], metadata_props=dict(node.metadata_props))
                )
                x = step.outputs[0]
            node.op_type = "Exp"
            node.replace_input_with(0, x)


def _optimize_around(model: ir.Model, weights: list[ir.Value]) -> None:
    """While they are inputs, the optimizer knows nothing of the weights' numbers."""
    graph, tensors = model.graph, [weight.const_value for weight in weights]
    for weight in weights:
        del graph.initializers[weight.name or ""]
        weight.const_value = None
    graph.inputs.extend(weights)
    graph.opset_imports[_UNKNOWN] = 1
    for node in [node for node in graph.all_nodes() if _must_stay(node)]:
        node.domain, node.overload = _UNKNOWN, role_of(node) or ""
    onnxscript.optimizer.optimize_ir(model)
    for node in graph.all_nodes():
        if node.domain == _UNKNOWN:
            node.domain = node.overload = ""
    graph.opset_imports.pop(_UNKNOWN, None)
    for weight, tensor in zip(weights, tensors, strict=True):
        graph.inputs.remove(weight)
        weight.const_value = tensor
        graph.register_initializer(weight)


def _must_stay(node: ir.Node) -> bool:
    """The optimizer would drop a marked node, and join two bounds to a Clip with other kinks."""
    near = (*node.predecessors(), *node.successors())
    joins = any(other.op_type in (*_BOUNDS, "Clip") for other in near)
    dtype = node.outputs[0].dtype
    is_bound = node.op_type in _BOUNDS and dtype is not None and dtype.is_floating_point()
    return bool(role_of(node)) or (is_bound and joins)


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
def _quietly() -> Iterator[None]:
    """The exporter warns at length about matters that are handled here."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
