"""Bringing old opsets up to the one that rules and inserted nodes are written for.

ONNX's version converter would copy every weight, drop metadata, and refuse contrib ops.
"""

import numpy as np
import onnx
import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.graph.facts import all_nodes
from graphshard.graph.op import Op
from graphshard.graph.program import Program

OPSET = 18
OLDEST_OPSET = 7  # also onnxruntime's

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare"
# The opset from which these attributes are inputs, in order after the first input.
_NOW_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "Clip": (11, ("min", "max")),
    "Dropout": (12, ("ratio",)),
    "Pad": (11, ("pads", "value")),
    "ReduceSum": (13, ("axes",)),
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
    if "ai.onnx" in opsets:
        opsets[""] = opsets.pop("ai.onnx")
    old = opsets.get("", OPSET)
    opsets[""] = max(old, OPSET)
    for node in list(all_nodes(program.graph)) if old < OPSET else ():
        if not node.domain:
            _refuse_ancient(node, old)
            _move_attributes(program, node, old)
            _keep_meaning(program, node, old)


def _refuse_ancient(node: ir.Node, old: int) -> None:
    if old >= OLDEST_OPSET or not onnx.defs.has(node.op_type, OLDEST_OPSET):
        return
    if onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version > old:
        raise InputError(f"the model has opset {old}: export it at opset {OLDEST_OPSET} or later")


def _move_attributes(program: Program, node: ir.Node, old: int) -> None:
    since, names = _NOW_INPUTS.get(node.op_type, (0, ()))
    for index, name in enumerate(names if old < since else (), start=1):
        if (attribute := node.attributes.pop(name, None)) is None:
            continue
        floats = attribute.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS)
        array = np.array(attribute.value, np.float32 if floats else np.int64, ndmin=int(not floats))
        value = program.constant(array)
        if floats and node.op_type in ("Clip", "Pad"):
            value = _insert(program, node, "CastLike", value, node.inputs[0])
        node.resize_inputs(index + 1)
        node.replace_input_with(index, value)


def _keep_meaning(program: Program, node: ir.Node, old: int) -> None:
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
        case "BatchNormalization" if old < 14:
            attributes.pop("spatial", None)
            if any(op.has_result(index) for index in range(1, 5)):
                raise InputError(
                    f"node {node.name!r} is in training mode: export at opset 14 or later"
                )
            node.resize_outputs(1)
        case "Upsample" | "Resize" if old < 11:
            _upgrade_resize(op)
        case "Scan" if old < 9:
            raise InputError(f"node {node.name!r} is a Scan of opset 8: export at a later opset")


def _upgrade_resize(op: Op) -> None:
    node, scales = op.node, op.input(1)
    # Before opset 11, onnxruntime rounds down when it enlarges and up when it shrinks.
    known = None if scales.const_value is None else scales.const_value.numpy()
    shrinks = known is not None and bool((known < 1).any())
    rounds = op.attribute("mode", "nearest") == "nearest" and op.type == "Resize"
    if rounds and (known is None or (shrinks and (known > 1).any())):
        raise InputError(f"node {node.name!r} is a Resize of opset 10: export at a later opset")
    node.op_type = "Resize"
    node.resize_inputs(3)
    node.replace_input_with(1, None)
    node.replace_input_with(2, scales)
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
    node.attributes.add(ir.AttrString("nearest_mode", "ceil" if shrinks else "floor"))


def _insert(program: Program, before: ir.Node, op_type: str, *inputs: ir.Value | None) -> ir.Value:
    name = program.name(f"{before.outputs[0].name}/{op_type}")
    node = ir.node(op_type, inputs, outputs=[ir.Value(name=name)], name=name)
    before.prepend(node)
    return node.outputs[0]


# Marks an old Softmax, which acts on all dimensions from its axis on. Mending it takes the rank.
SPANS_TRAILING_DIMS = "spans trailing dims"
