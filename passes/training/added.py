"""The nodes and the inputs that training adds to a model."""

from collections.abc import Iterable

import onnx_ir as ir

from graphshard.autodiff import is_backward
from graphshard.graph.program import Program

_ADDED = "added for training"


def add_input(
    program: Program, role: str, dtype: ir.DataType, shape: Iterable[int | None]
) -> ir.Value:
    value = ir.val(program.name(role), dtype, list(shape))
    value.meta[_ADDED] = role
    program.graph.inputs.append(value)
    return value


def added_inputs(graph: ir.Graph) -> dict[str, str]:
    """Their names, by role: "labels", "random" and "scale"."""
    return {value.meta[_ADDED]: value.name or "" for value in graph.inputs if _ADDED in value.meta}


def mark_added(nodes: Iterable[ir.Node]) -> None:
    for node in nodes:
        node.meta[_ADDED] = True


def is_of_model(node: ir.Node) -> bool:
    """Whether inference would run the node too."""
    return _ADDED not in node.meta and not is_backward(node)
