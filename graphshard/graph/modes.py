"""Nodes that draw random numbers, or that do one thing in training and another in inference."""

import onnx_ir as ir

from graphshard.graph.facts import constant_of
from graphshard.graph.op import Op, op_name

# Metadata of a node that is stored in inference mode, but trains.
TRAINS = "graphshard.training"
_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


def trains(node: ir.Node) -> bool:
    op, marked = Op(node), node.metadata_props.get(TRAINS) == "1"
    if op_name(node) == "BatchNormalization":
        return marked or bool(op.attribute("training_mode")) or op.has_result(1)
    if op_name(node) != "Dropout":
        return False
    if marked or not op.has(2):
        return marked
    switch = op.input(2)
    while (source := switch.producer()) and source.op_type in ("Cast", "Identity"):
        switch = Op(source).input()
    fixed = ir.convenience.get_const_tensor(switch)
    return fixed is None or bool(fixed.numpy().any())


def stop_training(node: ir.Node) -> None:
    """Put a node that `trains` in inference mode, unless the graph reads its statistics."""
    if node.op_type == "Dropout":
        node.resize_inputs(min(len(node.inputs), 2))
    elif not any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        node.attributes.pop("training_mode", None)
        node.resize_outputs(1)
    node.metadata_props[TRAINS] = "1"


def draws(node: ir.Node) -> bool:
    """In any version of the op, since replicas that drew apart would be wrong."""
    if node.domain:
        return False
    if node.op_type == "Dropout" and (op := Op(node)).has(2):
        training = constant_of(op.input(2))
        return training is None or bool(training.any())
    return node.op_type in _RANDOM
