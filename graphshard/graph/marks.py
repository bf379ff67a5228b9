"""What torch knows about training and ONNX has no word for, as metadata on standard ops."""

from enum import StrEnum

import onnx_ir as ir

from graphshard.graph.op import Op

FROZEN = "graphshard.frozen"  # of a parameter that does not require a gradient
PADDING = "graphshard.padding_idx"  # of a Gather: the row that gets no gradient
BY_FREQUENCY = "graphshard.scale_grad_by_freq"  # of a Gather: a row gets its gradients' mean
ROLE = "graphshard.role"


class Role(StrEnum):
    #: `Identity (x)`, through which no gradient passes.
    DETACH = "detach"
    #: `CastLike (new, buffer)`: what the buffer holds after the forward pass.
    UPDATE = "update"
    #: `Identity (y)`: the result of a function that has a backward pass of its own.
    CUSTOM = "custom"
    #: `Identity (custom)` stands for the gradient of that result, and starts the backward pass.
    INCOMING = "incoming"
    #: `CastLike (dx, x)` ends it, with the gradient of the function's input `x`.
    OUTGOING = "outgoing"


def role_of(node: ir.Node) -> str | None:
    return node.metadata_props.get(ROLE)


def updates(graph: ir.Graph) -> dict[ir.Value, ir.Node]:
    """Each buffer that the forward pass updates, and the node that gives its new value."""
    return {Op(node).input(1): node for node in graph if role_of(node) == Role.UPDATE}
