"""Make a column of each vector that a matrix is multiplied by.

    t = Transpose (w)                          t = Transpose (w)
    y = MatMul (t, v)                    →     y = Squeeze (MatMul (t, Unsqueeze (v)))

onnxruntime folds a Transpose into the product after it, and that kernel ignores `transA` if B is a
vector. Its optimizer also moves Transposes, so every such product is rewritten, whatever makes A.
"""

from typing import Any

import onnx_ir as ir

from graphshard.graph.builder import Builder, Operand
from graphshard.graph.facts import all_nodes, shape_of
from graphshard.graph.op import Op, op_name
from graphshard.graph.program import remove_node
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import Layouts

_INT64 = ir.DataType.INT64


class WidenVectors(Pass):
    name = "widen_vectors"
    requires = GraphState.LOCAL

    layouts: Layouts

    def run(self) -> None:
        for node in list(all_nodes(self.graph)):
            if op_name(node) not in ("MatMul", "com.microsoft.FusedMatMul"):
                continue
            op = Op(node)
            left, right = shape_of(op.input(0)), shape_of(op.input(1))
            if left is not None and len(left) == 1:
                continue
            if right is None and not op.attribute("transB"):
                self._replace(node, _by_any_rank(Builder(self.program, node), op))
            elif right is not None and len(right) == 1:
                node.attributes.pop("transB", None)  # it means nothing for a vector
                self._replace(node, _by_column(Builder(self.program, node), op))

    def _replace(self, node: ir.Node, result: ir.Value) -> None:
        self.layouts.replace(node.outputs[0], result)
        remove_node(node)


def _by_column(b: Builder, op: Op) -> ir.Value:
    product = _multiply(b, op, b.Unsqueeze(op.input(1), [-1]))
    return _unshaped(b, product.dtype, "Squeeze", product, [-1])


def _by_any_rank(b: Builder, op: Op) -> ir.Value:
    """Only the run tells whether B is a vector: `added` is then [1], and otherwise empty."""

    def sizes(op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        return _unshaped(b, _INT64, op_type, *operands, **attributes)

    shape = sizes("Shape", op.input(1))
    added = sizes("Slice", [1, 1], sizes("Shape", shape), [2])
    wider = sizes("Concat", shape, added, axis=0)
    column = _unshaped(b, op.input(1).dtype, "Reshape", op.input(1), wider, allowzero=1)
    product = _multiply(b, op, column)
    made = sizes("Shape", product)
    kept = sizes("Slice", made, [0], sizes("Sub", sizes("Shape", made), sizes("Shape", added)))
    return _unshaped(b, product.dtype, "Reshape", product, kept, allowzero=1)


def _multiply(b: Builder, op: Op, right: ir.Value) -> ir.Value:
    node, shape = op.node, shape_of(op.outputs[0])
    is_column = shape is not None and shape_of(right) is not None
    like = [(op.outputs[0].dtype, (*(shape or ()), 1) if is_column else None)]
    (made,) = b.node(op.type, [op.input(), right], node.attributes, domain=node.domain, like=like)
    b.nodes[-1].name = node.name
    b.nodes[-1].metadata_props.update(node.metadata_props)
    return made


def _unshaped(
    b: Builder, dtype: ir.DataType | None, op_type: str, *operands: Operand, **attributes: Any
) -> ir.Value:
    return b.node(op_type, operands, attributes, like=[(dtype, None)])[0]
