"""Give every value a memory kind and a device.

    s = Shape (x)                              s: cpu:0
    y = Reshape (x, s)                   →     y: device:local

Accelerator memory is the rank's own device. Host memory has device 0 on every rank: onnxruntime
knows no other. Sizes stay on the host, with whatever is computed from them and small constants.
"""

import onnx_ir as ir

from graphshard.format import ops
from graphshard.graph.facts import all_nodes, is_arithmetic, reads, subgraphs, values
from graphshard.passes.context import GraphState, Pass
from graphshard.sharding.spec import COORDINATE_PREFIX

SMALL_CONSTANT = 100  # elements; onnxruntime lets a node stay on the host beside one this small
# They read sizes on the host, and fill a tensor of any size on the device.
_GENERATORS = {"ConstantOfShape", "Expand", "Range", "Tile"}


class Place(Pass):
    name = "place"
    requires, ensures = GraphState.SCHEDULED, GraphState.PLACED

    def run(self) -> None:
        coordinates = {COORDINATE_PREFIX + axis for axis in self.mesh}
        host = {value for value in self.graph.inputs if value.name in coordinates}
        for node in all_nodes(self.graph):
            if _runs_on_host(node, host):
                host.update(node.outputs)
        for value in values(self.graph):
            on_host = value in host or value.dtype == ir.DataType.STRING or _is_index(value)
            value.metadata_props[ops.LOCATION] = ops.HOST if on_host else ops.DEVICE


def _runs_on_host(node: ir.Node, host: set[ir.Value]) -> bool:
    if is_arithmetic(node) or node.op_identifier()[:2] in (("", "Shape"), ("", "Size")):
        return True
    if node.domain or node.op_type in _GENERATORS or any(subgraphs(node)):
        return False
    inputs = list(reads(node))
    return not host.isdisjoint(inputs) and all(v in host or _is_small(v) for v in inputs)


def _is_small(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.size <= SMALL_CONSTANT


def _is_index(value: ir.Value) -> bool:
    """A constant such as a shape or a list of axes."""
    return _is_small(value) and value.dtype == ir.DataType.INT64
