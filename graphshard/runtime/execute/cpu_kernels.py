"""Steering onnxruntime's CPU provider away from its slow kernels. The numbers stay the same."""

import onnx
from onnx import helper

from graphshard.format import ops
from graphshard.runtime.values import DTYPES

# Its SkipLayerNormalization takes several times as long as Add and LayerNormalization.
DISABLED_OPTIMIZERS = "SkipLayerNormFusion"


def quicken_softmax_guards(graph: onnx.GraphProto) -> None:
    """torch writes `Where(IsNaN(p), 0, p)` after each attention's Softmax, for masked rows.

    No p is negative and NaN is not above 0, so ThresholdedRelu gives the same, ten times as fast.
    """
    floats = {
        info.name
        for info in (*graph.value_info, *graph.output)
        if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    }
    standard = [node for node in graph.node if not node.domain]
    odds = floats.intersection(node.output[0] for node in standard if node.op_type == "Softmax")
    tests = {node.output[0]: node for node in standard if node.op_type == "IsNaN"}
    zeros = {tensor.name for tensor in graph.initializer if _is_scalar_zero(tensor)}
    for node in standard:
        if node.op_type == "Where" and (test := tests.get(node.input[0])):
            _, fill, p = node.input
            if p in odds and p == test.input[0] and fill in zeros:
                node.CopyFrom(
                    helper.make_node("ThresholdedRelu", [p], node.output, node.name, alpha=0.0)
                )
    if tests:  # onnxruntime would run those that nothing reads any more
        read = {name for node in ops.walk(graph.node) for name in node.input}
        read.update(info.name for part in ops.graphs(graph) for info in part.output)
        for name in tests.keys() - read:
            graph.node.remove(tests[name])


def _is_scalar_zero(tensor: onnx.TensorProto) -> bool:
    inline = tensor.data_location != onnx.TensorProto.EXTERNAL
    if tensor.dims or not inline or tensor.data_type not in DTYPES:
        return False
    return not any(onnx.numpy_helper.to_array(tensor).tobytes())
