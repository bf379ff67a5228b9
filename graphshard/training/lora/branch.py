"""An adapter's nodes: putting them beside a layer, and taking them off again.

y = MatMul (x, w)                    →     y = Add (MatMul (x, w), MatMul (MatMul (x, a), b))
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from graphshard.graph.facts import all_nodes
from graphshard.graph.op import Op, op_name
from graphshard.graph.program import Program, remove_node
from graphshard.runtime.values import Array
from graphshard.training.lora.linear import ATTENTION, FUSED_PRODUCTS, Linear

_MARK = "graphshard.lora"  # on the Add that ends a branch: the name of its adapter
SUFFIXES = ".lora_A.weight", ".lora_B.weight"


def add_branch(
    program: Program, linear: Linear, a: ir.Value, b: ir.Value, scale: float = 1
) -> None:
    layer, op, nodes = linear.node, Op(linear.node), list[ir.Node]()
    graph = layer.graph
    assert graph is not None

    def add(op_type: str, *inputs: ir.Value, domain: str = "", **attributes: Any) -> ir.Value:
        # With the layer's name and metadata, the node lies in the layer's module.
        name = program.name(f"{layer.name or linear.y.name}_lora_{op_type}")
        result = ir.Value(name=program.name(f"{name}_output"), type=ir.TensorType(linear.dtype))
        nodes.append(ir.node(op_type, inputs, attributes, domain=domain, outputs=[result]))
        nodes[-1].name = name
        nodes[-1].metadata_props.update(layer.metadata_props)
        return result

    if op_name(layer) == ATTENTION:  # its product is inside, so the sum must be of weights
        base, low = op.input(1), a
    elif op_name(layer) in FUSED_PRODUCTS:
        order = {key: op.attribute(key, 0) for key in ("transA", "transBatchA")}
        base, low = linear.y, add("FusedMatMul", linear.x, a, domain=layer.domain, **order)
    else:
        x = add("Transpose", linear.x) if op.attribute("transA") else linear.x
        base, low = linear.y, add("MatMul", x, a)
    if (scale := scale * op.attribute("alpha", 1)) != 1:
        low = add("Mul", low, program.constant(np.array(scale, linear.dtype.numpy())))
    uses = list(base.uses())
    total = add("Add", base, add("MatMul", low, b))
    nodes[-1].metadata_props[_MARK] = (a.name or "").removesuffix(SUFFIXES[0])
    if base is not linear.y:
        graph.insert_before(layer, nodes)
        layer.replace_input_with(1, total)
        return
    graph.insert_after(base.producer() or layer, nodes)
    for user, position in uses:
        user.replace_input_with(position, total)
    _take_over(total, base)


def remove_branches(graph: ir.Graph) -> dict[ir.Node, tuple[Array, Array]]:
    """Undo `add_branch`. Returns the two factors that each layer's last node had beside it."""
    found, dropped = {}, set[ir.Value]()
    for end in [node for node in all_nodes(graph) if _MARK in node.metadata_props]:
        factors = [graph.initializers.get(end.metadata_props[_MARK] + each) for each in SUFFIXES]
        a, b = (factor.const_value if factor else None for factor in factors)
        base, total = Op(end).input(), end.outputs[0]
        if a is None or b is None or not (nodes := _branch(end, factors)):
            continue  # another tool has changed it, and it is now a part of the model
        if any(op_name(user) == ATTENTION and at == 1 for user, at in total.uses()):
            layer: ir.Node | None = total.consumers()[0]
        else:
            layer = base.producer()
            _take_over(base, total)
        assert layer is not None
        found[layer] = np.array(a.numpy()), np.array(b.numpy())
        total.replace_all_uses_with(base)
        for node in nodes:
            dropped.update(value for value in node.inputs if value and value.is_initializer())
            remove_node(node)
    for value in dropped:
        if not value.uses():
            if value.is_graph_input():
                graph.inputs.remove(value)
            del graph.initializers[value.name or ""]
    return found


def _branch(end: ir.Node, factors: list[ir.Value | None]) -> list[ir.Node]:
    """The nodes of a branch from its end back, or none if it is not as it was made."""
    nodes, value = [end], end.inputs[1]
    while value and (node := value.producer()) and "_lora_" in (node.name or ""):
        if _MARK in node.metadata_props:
            break
        nodes.append(node)
        value = node.inputs[0]
    return nodes if {v for node in nodes for v in node.inputs}.issuperset(factors) else []


def _take_over(new: ir.Value, old: ir.Value) -> None:
    """`new` gets the name of `old`, and its place among the graph's outputs."""
    new.name, old.name = old.name, new.name
    new.type, new.shape = old.type or new.type, old.shape
    if old.is_graph_output() and (graph := old.graph) is not None:
        graph.outputs[:] = [new if value is old else value for value in graph.outputs]
