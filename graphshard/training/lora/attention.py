"""Taking the projection out of a fused attention, so that an adapter can stand beside it.

y = Attention (x, w, bias)           →     q, k, v = Split (MatMul (x, w))
                                           y = MultiHeadAttention (q, k, v, bias)
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from graphshard.graph.op import Op
from graphshard.graph.program import Program
from graphshard.training.lora.linear import Linear

_KEPT = "num_heads", "unidirectional", "scale", "mask_filter_value"
_SIZES_AS_INPUT = 13  # the opset from which Split takes them so


def take_out_projection(program: Program, linear: Linear) -> Linear:
    """`linear` is an Attention or a QAttention with no past."""
    node, op, width = linear.node, Op(linear.node), linear.features[1]
    given = [*node.inputs, *[None] * 8]
    if op.type == "Attention":
        product, rest = ir.node("MatMul", given[:2]), [given[at] for at in (2, 3, 5)]
    else:
        operands = [given[at] for at in (0, 1, 3, 4, 6, 7)]
        product = ir.node("MatMulIntegerToFloat", operands, domain=node.domain)
        rest = [given[2], given[5]]
    (packed,) = product.outputs
    sizes = list(op.attribute("qkv_hidden_sizes") or [width // 3] * 3)
    if program.model.opset_imports[""] < _SIZES_AS_INPUT:
        split = ir.node("Split", [packed], {"axis": 2, "split": sizes}, num_outputs=3)
    else:
        split = ir.node(
            "Split", [packed, program.constant(np.array(sizes))], {"axis": 2}, num_outputs=3
        )
    for new in product, split:
        new.name = program.name(f"{node.name or linear.y.name}_{new.op_type}")
        new.metadata_props.update(node.metadata_props)
        for result in new.outputs:
            result.name, result.dtype = program.name(f"{new.name}_output"), linear.dtype
    node.prepend([product, split])
    node.op_type = "MultiHeadAttention"
    node.resize_inputs(3 + len(rest))
    node.resize_outputs(1)
    for at, value in enumerate([*split.outputs, *rest]):
        node.replace_input_with(at, value)
    for name in node.attributes.keys() - _KEPT:
        del node.attributes[name]
    return replace(linear, node=product, y=packed)
