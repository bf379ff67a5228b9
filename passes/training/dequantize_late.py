"""Make each weight's dequantization wait for the activation that it is multiplied with.

                                               zero = Min (ReduceMin (Shape (x)), 0)
                                               late = Reshape (codes, Add (Shape (codes), zero))
    w = DequantizeLinear (codes, scale)  →     w    = DequantizeLinear (late, scale)
    y = MatMul (x, w)                          y    = MatMul (x, w)

onnxruntime would dequantize every weight first, and hold them all.
"""

from collections.abc import Iterator

import onnx_ir as ir

from graphshard.format import ops
from graphshard.graph.builder import Builder
from graphshard.graph.facts import all_nodes, shape_of
from graphshard.graph.op import Op
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.training.ordering import RESHAPABLE, after, downstream
from graphshard.sharding.spec import COORDINATE_PREFIX


class DequantizeLate(Pass):
    name = "dequantize_late"
    requires = GraphState.SCHEDULED

    def run(self) -> None:
        nodes = list(all_nodes(self.graph))
        if all(node.op_type != "DequantizeLinear" for node in nodes):
            return
        self._places = {node: at for at, node in enumerate(nodes)}
        coordinates = {COORDINATE_PREFIX + axis for axis in self.mesh}
        given = (value for value in self.graph.inputs if not value.is_initializer())
        self._fed = downstream(nodes, (value for value in given if value.name not in coordinates))
        for user in nodes:
            operands = [value for value in user.inputs if value and shape_of(value)]
            if activations := [value for value in operands if value in self._fed]:
                for weight in (value for value in operands if value not in self._fed):
                    self._hold_back(weight, activations[0], user)

    def _hold_back(self, weight: ir.Value, activation: ir.Value, user: ir.Node) -> None:
        way = list(self._way_to(weight, user))
        if all(node.op_type != "DequantizeLinear" for node in way):
            return
        first, position, value = next(
            (node, position, value)
            for node in reversed(way)
            for position, value in enumerate(node.inputs)
            if value and value.dtype in RESHAPABLE
        )
        b = Builder(self.program, user, value.name)
        first.replace_input_with(position, after(b, value, activation))
        moved = sorted(_between(first, user), key=self._places.__getitem__)
        assert user.graph is not None
        user.graph.remove(moved)
        user.prepend(moved)
        for node in (*b.nodes, *moved) if ops.SEGMENT in user.metadata_props else ():
            node.metadata_props[ops.SEGMENT] = user.metadata_props[ops.SEGMENT]

    def _way_to(self, value: ir.Value, user: ir.Node) -> Iterator[ir.Node]:
        """Back along first operands, the nodes that serve only `user` and move no data."""
        while (node := value.producer()) and node.inputs and node.domain != ops.DOMAIN:
            if node.graph is not user.graph or not self._serves_only(node, user):
                return
            yield node
            value = Op(node).input()

    def _serves_only(self, node: ir.Node, user: ir.Node) -> bool:
        if node is user or not self._fed.isdisjoint(node.outputs):
            return node is user
        return all(self._serves_only(later, user) for later in node.successors())


def _between(node: ir.Node, user: ir.Node) -> set[ir.Node]:
    return {node}.union(
        *(_between(later, user) for later in node.successors() if later is not user)
    )
