"""Bringing old opsets up to the one that rules and inserted nodes are written for.

ONNX's version converter would copy every weight, drop metadata, and refuse contrib ops.
"""

import numpy as np
import onnx
import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.graph.builder import Draft
from graphshard.graph.facts import all_nodes
from graphshard.graph.old_ops import OLD_OPS
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.program import Program, remove_node, replace_value
from graphshard.graph.validity import require_valid

OPSET = 18
OLDEST_OPSET = 7  # also onnxruntime's

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare"
# The opset from which these attributes are inputs, in order after the first input.
_NOW_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "Clip": (11, ("min", "max")),
    "Dropout": (12, ("ratio",)),
    "Pad": (11, ("pads", "value")),
    "ReduceSum": (13, ("axes",)),
    "Reshape": (5, ("shape",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "TopK": (10, ("k",)),
    "Unsqueeze": (13, ("axes",)),
    "Upsample": (9, ("scales",)),
    **{f"Reduce{kind}": (18, ("axes",)) for kind in _REDUCTIONS.split()},
}


def upgrade(program: Program) -> None:
    opsets = program.model.opset_imports
    *_, old = OPSET, *(version for domain, version in opsets.items() if domain in ("", "ai.onnx"))
    opsets.pop("ai.onnx", None)
    opsets[""] = max(old, OPSET)
    for node in list(all_nodes(program.graph)):
        if op_name(node) == "com.microsoft.TransposeMatMul":  # its former name
            node.op_type = "FusedMatMul"
        elif not node.domain and old < OPSET:
            _refuse_ancient(node, old)
            _move_attributes(program, node, old)
            _keep_meaning(node, old)
            _spell_out(program, node, old)


def _refuse_ancient(node: ir.Node, old: int) -> None:
    if old >= OLDEST_OPSET or not onnx.defs.has(node.op_type, OLDEST_OPSET):
        return
    if node.op_type in ("Dropout", "Reshape"):  # onnxruntime removes the one, and has the other
        node.attributes.pop("consumed_inputs", None)
        node.attributes.pop("is_test", None)
    elif onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version > old:
        raise InputError(
            f"onnxruntime has no {node.op_type} of opset {old}: "
            f"export the model at opset {OLDEST_OPSET} or later"
        )


def _move_attributes(program: Program, node: ir.Node, old: int) -> None:
    since, names = _NOW_INPUTS.get(node.op_type, (0, ()))
    for index, name in enumerate(names if old < since else (), start=1):
        if (attribute := node.attributes.pop(name, None)) is None:
            continue
        floats = attribute.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS)
        array = np.array(attribute.value, np.float32 if floats else np.int64, ndmin=int(not floats))
        value = program.constant(array)
        if floats and node.op_type in ("Clip", "Pad"):
            value = Draft(program, node).CastLike(value, node.inputs[0])
        node.resize_inputs(index + 1)
        node.replace_input_with(index, value)


def _keep_meaning(node: ir.Node, old: int) -> None:
    op, attributes = Op(node), node.attributes
    match node.op_type:
        case "Softmax" | "LogSoftmax" | "Hardmax" if old < 13:
            attributes.add(ir.AttrInt64("axis", op.attribute("axis", 1)))
            node.meta[SPANS_TRAILING_DIMS] = True
        case "Split" if not op.has(1):
            attributes.add(ir.AttrInt64("num_outputs", len(node.outputs)))
        case "Scatter":
            node.op_type = "ScatterElements"
        case "RoiAlign" if old < 16:
            attributes.add(ir.AttrString("coordinate_transformation_mode", "output_half_pixel"))
        case "LayerNormalization" if old < 17:
            node.meta[MAY_MIX_TYPES] = True


def _spell_out(program: Program, node: ir.Node, old: int) -> None:
    spellings = [spell for until, spell in OLD_OPS.get(node.op_type, {}).items() if old < until]
    if not spellings:
        return
    b = Draft(program, node)
    try:
        results = spellings[0](b, Op(node))
    except (NoRule, LookupError, TypeError, ValueError):
        require_valid(program.graph)
        raise InputError(
            f"node {node.name!r} ({node.op_type}) lacks an attribute or an input that it needs"
        ) from None
    if results is None:
        return
    for added in b.nodes:
        added.metadata_props.update(node.metadata_props)
    for value, result in zip(node.outputs, results, strict=False):
        if value.name:
            result.type = value.type
            replace_value(value, result)
    if last := results[0].producer():
        last.name = node.name
    remove_node(node)


# Marks onnxruntime's own LayerNormalization, whose input and scale may differ in type.
MAY_MIX_TYPES = "may mix types"
# Marks an old Softmax, which acts on all dimensions from its axis on. Mending it takes the rank.
SPANS_TRAILING_DIMS = "spans trailing dims"
