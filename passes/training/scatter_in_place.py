"""Add the gradient of a look-up to what a table has already, and not to a table of zeros.

    head   = Gemm (logits/grad, h)
    rows   = ScatterElements (zeros, ids, dx)           head   = Gemm (logits/grad, h)
    w/grad = Add (head, rows)                    →      w/grad = ScatterElements (head, ids, dx)

The product moves down to its use, so the whole table's gradient does not wait through the backward
pass. Zeros that remain are filled in at run time: onnxruntime would keep them as a constant.
"""

import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import constant_of, shape_of
from graphshard.graph.op import Op, op_name
from graphshard.graph.phases import given_phases
from graphshard.graph.program import remove_node, replace_value
from graphshard.passes.context import GraphState, Pass
from graphshard.sharding.size import substitute
from graphshard.sharding.spec import COORDINATE_PREFIX


class ScatterInPlace(Pass):
    name = "scatter_in_place"
    requires = GraphState.SCHEDULED

    def run(self) -> None:
        for node in filter(adds_to_zeros, list(self.graph.all_nodes())):
            if not self._join_sum(node) and self._fills_a_table(node):
                self._fill_late(node)
        self.program.remove_unused()

    def _join_sum(self, scatter: ir.Node) -> bool:
        (rows,) = scatter.outputs
        if len(rows.uses()) != 1 or rows.is_graph_output():
            return False
        ((add, position),) = rows.uses()
        if op_name(add) != "Add" or add.graph is not self.graph:
            return False
        other, total = Op(add).input(1 - position), add.outputs[0]
        if shape_of(other) != shape_of(rows) or given_phases(add) != given_phases(scatter):
            return False
        b, like = Builder(self.program, add), [(total.dtype, shape_of(total))]
        product = other.producer()
        if product and op_name(product) == "Gemm" and len(other.uses()) == 1:
            self.graph.remove(product)
            add.prepend(product)
        operands = [other, *scatter.inputs[1:]]
        replace_value(total, b.node(scatter.op_type, operands, scatter.attributes, like=like)[0])
        remove_node(add)
        return True

    def _fills_a_table(self, scatter: ir.Node) -> bool:
        """As a weight's gradient does: with wide floats, in a shape that is constant on a rank."""
        zeros = Op(scatter).input()
        wide = zeros.dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
        if scatter.op_type != "ScatterElements" or not wide or (shape := shape_of(zeros)) is None:
            return False
        first = {COORDINATE_PREFIX + axis: 0 for axis in self.mesh}
        return all(isinstance(substitute(size, first), int) for size in shape)

    def _fill_late(self, scatter: ir.Node) -> None:
        zeros, updates = Op(scatter).input(), Op(scatter).input(2)
        b = Builder(self.program, scatter)
        nothing = b.Slice(updates, [0], [0])
        zero, like = b.ReduceSum(nothing, keepdims=0), [(zeros.dtype, shape_of(zeros))]
        scatter.replace_input_with(0, b.node("Expand", [zero, shape_of(zeros)], like=like)[0])


def adds_to_zeros(node: ir.Node) -> bool:
    """Whether the node is the gradient of a look-up."""
    scatters = op_name(node) in ("ScatterElements", "ScatterND")
    return scatters and Op(node).attribute("reduction") == "add" and _is_zero(Op(node).input())


def _is_zero(value: ir.Value) -> bool:
    if (node := value.producer()) is None:
        return (number := constant_of(value)) is not None and not number.any()
    op = Op(node)
    if op_name(node) == "Where":  # by which only one rank adds what was there
        return _is_zero(op.input(1)) and _is_zero(op.input(2))
    fill = op.attribute("value")
    return op_name(node) == "ConstantOfShape" and (fill is None or not fill.numpy().any())
