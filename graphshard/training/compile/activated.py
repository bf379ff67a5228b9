"""Layers that onnxruntime has fused with their activations, in a model that it saved optimized.

Training takes them apart, since a gradient needs what lies between. onnxruntime fuses them again
where nothing does.
"""

import numpy as np
import onnx_ir as ir

from graphshard.graph.builder import Draft
from graphshard.graph.op import Op
from graphshard.graph.program import Program, remove_node, replace_value

_LAYERS = {"FusedConv": "Conv", "FusedGemm": "Gemm"}
_PREFIX = "activation"
# What a FusedConv's `activation_params` are, for each activation but Clip.
_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


def part_activations(model: ir.Model) -> None:
    fused = [n for n in model.graph if n.domain == "com.microsoft" and n.op_type in _LAYERS]
    if not fused:
        return
    program = Program(model)
    for node in fused:
        b, op = Draft(program, node), Op(node)
        own = {k: v for k, v in node.attributes.items() if not k.startswith(_PREFIX)}
        (y,) = b.node(_LAYERS[op.type], op.inputs[:3], own)
        b.nodes[-1].name = node.name
        y = b.Add(y, op.input(3)) if op.has(3) else y
        replace_value(op.outputs[0], _activate(b, op, y) if op.attribute(_PREFIX) else y)
        remove_node(node)


def _activate(b: Draft, op: Op, y: ir.Value) -> ir.Value:
    kind, listed = op.attribute(_PREFIX), op.attribute(f"{_PREFIX}_params", ())
    if kind == "Clip" and b.program.model.opset_imports[""] < 11:
        return b.Clip(y, min=listed[0], max=listed[1])
    if kind == "Clip":
        return b.Clip(y, *(b.CastLike(np.array(bound, np.float32), y) for bound in listed))
    named = {name: op.attribute(f"{_PREFIX}_{name}") for name in ("alpha", "beta", "gamma")}
    named |= dict(zip(_PARAMETERS.get(kind, ()), listed, strict=False))
    return b.node(kind, [y], {name: value for name, value in named.items() if value is not None})[0]
