"""Nodes that onnxruntime runs although they break ONNX's rules."""

from contextlib import suppress

import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.graph.builder import Builder
from graphshard.graph.facts import shape_of
from graphshard.graph.op import Op, op_name
from graphshard.graph.program import Program, replace_value
from graphshard.graph.upgrade import MAY_MIX_TYPES


def conform(program: Program, node: ir.Node) -> None:
    """Give the node the standard form that means the same, where one is known."""
    match op_name(node):
        case "Range":  # exporters also write its bounds as vectors of one
            for at, value in enumerate(node.inputs):
                if value is not None and shape_of(value):
                    node.replace_input_with(at, Builder(program, node).Reshape(value, []))
        case "STFT" if (signal := Op(node).input()) and len(shape_of(signal) or ()) == 2:
            node.replace_input_with(0, Builder(program, node).Unsqueeze(signal, [2]))
        case "LayerNormalization" if node.meta.pop(MAY_MIX_TYPES, False):
            _match_types(program, node)


def _match_types(program: Program, node: ir.Node) -> None:
    """Compute in a type that holds all operands. The result has the type of the scale."""
    x, scale = Op(node).input(0), Op(node).input(1)
    if x.dtype == scale.dtype and x.dtype is not None:
        return
    b, result = Builder(program, node), node.outputs[0]
    wide = ir.DataType.DOUBLE if ir.DataType.DOUBLE in (x.dtype, scale.dtype) else ir.DataType.FLOAT
    for at, value in enumerate(node.inputs):
        node.replace_input_with(at, value and b.cast(value, wide))
    if scale.dtype != wide:
        narrow = ir.Value(name=program.name(f"{result.name}/wide"), type=result.type)
        replace_value(result, narrow)
        result.type = ir.TensorType(wide)
        node.append(ir.node("CastLike", [result, scale], outputs=[narrow], name=result.name))


def hide_shapes(program: Program, node: ir.Node) -> None:
    """Keep the shapes of the node's operands from all inference, that of onnxruntime too.

    onnxruntime runs a node that ONNX's inference rejects only while it cannot tell those shapes,
    and it can tell more of a rewritten model. It knows nothing of what comes out of a sequence.
    """
    for at, value in enumerate(node.inputs):
        if value is None or value.is_initializer() or shape_of(value) is None:
            continue
        b = Builder(program, node)
        with suppress(InputError):  # no sequence holds the narrowest types
            held = b.SequenceInsert(b.SequenceEmpty(dtype=value.dtype), value)
            node.replace_input_with(at, b.SequenceAt(held, 0))
