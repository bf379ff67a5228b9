"""Which nodes of a scheduled gradient program wait for what.

onnxruntime keeps the given order, but runs the nodes that its optimizer has made only when no other
is ready. So all that does not depend on them runs early, and its results wait in memory.
"""

from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir

from graphshard.analysis.trunk import sources
from graphshard.graph.builder import Builder, Operand
from graphshard.graph.facts import is_arithmetic, known_shape, reads
from graphshard.passes.training.added import added_inputs

RESHAPABLE = {ir.DataType[name] for name in ("UINT8", "INT8", "FLOAT", "FLOAT16", "BFLOAT16")}


def directions(graph: ir.Graph) -> tuple[list[ir.Node], list[ir.Node]]:
    """The forward pass, and the nodes that carry gradients. The rest only serve the latter."""
    scale = added_inputs(graph)["scale"]
    carrying = downstream(graph, (v for v in graph.inputs if v.name == scale))
    forward = {graph.outputs[0].producer()}
    for node in reversed(graph):
        ends = any(v.is_graph_output() for v in node.outputs) or not node.successors()
        if (ends or is_arithmetic(node)) and carrying.isdisjoint(node.outputs):
            forward.add(node)
        if node in forward:
            forward.update(sources(node))
    return (
        [node for node in graph if node in forward],
        [n for n in graph if n not in forward and not carrying.isdisjoint(n.outputs)],
    )


def downstream(nodes: Collection[ir.Node], starts: Iterable[ir.Value]) -> set[ir.Value]:
    """The values that depend on the elements of `starts`, and not only on their sizes."""
    found = set(starts)
    for node in nodes:
        if not is_arithmetic(node) and not found.isdisjoint(reads(node)):
            found.update(node.outputs)
    return found


def after(b: Builder, value: ir.Value, earlier: ir.Value) -> ir.Value:
    """`value` as it is, once `earlier` has been computed."""

    def sizes(op_type: str, *operands: Operand, length: int = 1) -> ir.Value:
        return b.node(op_type, operands, like=[(ir.DataType.INT64, (length,))])[0]

    shape = known_shape(value)
    least = sizes("ReduceMin", sizes("Shape", earlier, length=len(known_shape(earlier))))
    own = sizes("Shape", value, length=len(shape))
    same = sizes("Add", own, sizes("Min", least, np.zeros(1, np.int64)), length=len(shape))
    return b.node("Reshape", [value, same], {"allowzero": 1}, like=[(value.dtype, shape)])[0]
