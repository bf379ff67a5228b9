"""Backward passes that came with the model, from torch's `autograd.Function`."""

from collections.abc import Iterator

import onnx_ir as ir

from graphshard.autodiff.backward import BackwardBuilder
from graphshard.graph.facts import shape_of
from graphshard.graph.marks import Role, role_of
from graphshard.graph.op import Op
from graphshard.graph.program import KEPT


class CustomBackward:
    """The nodes that follow from the gradient of one result. They are a pattern, and never run."""

    def __init__(self, incoming: ir.Node, place: dict[ir.Node, int]) -> None:
        self._incoming = incoming.outputs[0]
        found: set[ir.Node] = set()
        stack = [incoming]
        while stack:
            new = set(stack.pop().successors()) - found
            found |= new
            stack += new
        self._nodes = sorted(found, key=place.__getitem__)
        self._ends = [Op(node) for node in self._nodes if role_of(node) == Role.OUTGOING]
        self.inputs = [end.input(1) for end in self._ends]

    def gradients(self, b: BackwardBuilder, dy: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
        """Each input of the function, and its gradient."""
        copies = {self._incoming: dy}
        for node in self._nodes:
            if role_of(node) != Role.OUTGOING:
                operands = [value and copies.get(value, value) for value in node.inputs]
                like = [(value.dtype, shape_of(value)) for value in node.outputs]
                made = b.node(node.op_type, operands, node.attributes, like=like)
                copies.update(zip(node.outputs, made, strict=True))
        return ((end.input(1), copies[end.input()]) for end in self._ends)


def custom_backwards(graph: ir.Graph) -> dict[ir.Node | None, CustomBackward]:
    """By the node that gives the function's result."""
    place = {node: at for at, node in enumerate(graph)}
    starts = (node for node in graph if role_of(node) == Role.INCOMING)
    return {Op(node).input().producer(): CustomBackward(node, place) for node in starts}


def release_patterns(graph: ir.Graph) -> None:
    """Let the patterns be removed like any nodes that nothing reads."""
    for node in graph:
        if role_of(node) == Role.OUTGOING:
            node.meta.pop(KEPT, None)
