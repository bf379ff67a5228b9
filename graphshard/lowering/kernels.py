"""Steering onnxruntime away from kernels that are slow, or wrong."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx
from onnx import helper

from graphshard.format.element_types import DTYPES
from graphshard.format.ops import BACKWARD, SEGMENT
from graphshard.lowering.dataflow import (
    bodies,
    count_readers,
    declarations,
    declared_shape,
    discard,
    initializers,
    nodes_of,
)

_SKIP_NORM_EPSILON = 1e-12


def optimizers_to_avoid(graph: onnx.GraphProto, accelerated: bool) -> Iterator[str]:
    """`rewrite` steers clear of the wrong ones where it can, which files of version 1 do not."""
    if not accelerated:  # the CPU's fused kernel takes several times as long as its parts
        yield "SkipLayerNormFusion"
    infos, tensors = declarations(graph), initializers(graph)
    factors = (node.input[1] for node in nodes_of(graph) if node.op_type == "MatMul")
    shapes = (tensors[n].dims if n in tensors else declared_shape(infos.get(n)) for n in factors)
    if any(len(shape or ()) == 1 for shape in shapes):  # it loses a Transpose before a vector
        yield "MatmulTransposeFusion"
    if any(map(_defeats_transposes, nodes_of(graph))):
        yield from ("TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider")


def _defeats_transposes(node: onnx.NodeProto) -> bool:
    """Whether onnxruntime gets the node wrong when it moves a Transpose past it."""
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        return "block_size" in attributes and attributes["block_size"].i > 0
    return (
        any(node.input[3:])
        if node.op_type == "Pad"
        else node.op_type == "Resize" and "axes" in attributes
    )


def quicken_softmax_guards(graph: onnx.GraphProto) -> None:
    """torch writes `Where(IsNaN(p), 0, p)` after each attention's Softmax, for masked rows.

    No p is negative and NaN is not above 0, so ThresholdedRelu gives the same, ten times as fast.
    """
    infos, standard = declarations(graph), [n for n in nodes_of(graph) if not n.domain]
    odds = {node.output[0] for node in standard if node.op_type == "Softmax"} & infos.keys()
    tests = {node.output[0]: node for node in standard if node.op_type == "IsNaN"}
    zeros = {name for name, tensor in initializers(graph).items() if _is_scalar_zero(tensor)}
    zeros -= {info.name for info in graph.input}
    for node in standard:
        if node.op_type == "Where" and (test := tests.get(node.input[0])):
            _, fill, p = node.input
            is_float = p in odds and infos[p].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
            if is_float and p == test.input[0] and fill in zeros:
                node.op_type, node.input[:] = "ThresholdedRelu", [p]
                node.attribute.append(helper.make_attribute("alpha", 0.0))
    if tests:  # onnxruntime would run those that nothing reads any more
        unread = tests.keys() - count_readers(graph).keys()
        for part in list(bodies(graph)):
            discard(part.node, lambda node: not unread.isdisjoint(node.output))


def spell_out_skip_norms(graph: onnx.GraphProto) -> None:
    """A float32 SkipLayerNormalization takes six times as long as Add and LayerNormalization."""
    infos = declarations(graph)
    for body in list(bodies(graph)):
        for at, node in reversed(list(enumerate(body.node))):
            if (node.domain, node.op_type) != ("com.microsoft", "SkipLayerNormalization"):
                continue
            x, skip, scale, shift, bias, *unknown = [*node.input, "", ""]
            y, mean, deviation, total, *_ = [*node.output, "", "", ""]
            is_float = y in infos and infos[y].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
            settings = {each.name: each.f for each in node.attribute}
            if is_float and not any([mean, deviation, *unknown]) and settings.keys() <= {"epsilon"}:
                total, epsilon = total or f"{y}/sum", settings.get("epsilon", _SKIP_NORM_EPSILON)
                node.domain, node.op_type = "", "LayerNormalization"
                node.input[:], node.output[:] = filter(None, [total, scale, shift]), [y]
                del node.attribute[:]
                node.attribute.append(helper.make_attribute("epsilon", epsilon))
                skipped = f"{y}/skipped" if bias else total
                for name in {total, skipped} - infos.keys():
                    body.value_info.add(name=name, type=infos[y].type)
                if bias:
                    body.node.insert(at, _beside(node, "Add", [skipped, bias], total))
                body.node.insert(at, _beside(node, "Add", [x, skip], skipped))


def widen_rows_alone(graph: onnx.GraphProto) -> None:
    """onnxruntime casts a whole float16 table to float32, unless a Cast follows its look-up."""
    half, wide = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    tables = {name for name, tensor in initializers(graph).items() if tensor.data_type == half}
    for body in list(bodies(graph)) if tables else ():
        for at, node in reversed(list(enumerate(body.node))):
            if (node.domain, node.op_type) == ("", "Gather") and node.input[0] in tables:
                (rows,) = node.output
                node.output[0], widened = f"{rows}/stored", f"{rows}/wide"
                body.node.insert(at + 1, _beside(node, "Cast", [widened], rows, to=half))
                body.node.insert(at + 1, _beside(node, "Cast", node.output, widened, to=wide))


def _beside(
    node: onnx.NodeProto, op_type: str, inputs: Sequence[str], output: str, **attributes: Any
) -> onnx.NodeProto:
    """A new node in the segment of `node`."""
    new = helper.make_node(op_type, inputs, [output], **attributes)
    new.metadata_props.extend(e for e in node.metadata_props if e.key in (BACKWARD, SEGMENT))
    return new


def _is_scalar_zero(tensor: onnx.TensorProto) -> bool:
    inline = tensor.data_location != onnx.TensorProto.EXTERNAL
    if tensor.dims or not inline or tensor.data_type not in DTYPES:
        return False
    return not any(onnx.numpy_helper.to_array(tensor).tobytes())
