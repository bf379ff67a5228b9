"""Let a run ask a language model for the logits of its last positions only.

    logits = MatMul (hidden, head)       →     kept = Slice (hidden, first_position, ..., axis 1)
                                               logits = MatMul (kept, head)

`first_position` is an input whose default is 0. A prompt's logits are its largest tensor, and much
of its work.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx
from onnx import helper

from graphshard.format import ops
from graphshard.lowering.dataflow import (
    constants,
    count_readers,
    declarations,
    declared_shape,
    prune,
)

FIRST_POSITION = "graphshard/first_position"
_PRODUCTS = {"FusedMatMul", "Gemm", "MatMul", "MatMulNBits"}
_ELEMENTWISE = {"Add", "AllReduce", "Cast", "Div", "Identity", "Mul", "Sub", "Tanh"}


def logits_among(outputs: Iterable[str]) -> str | None:
    found = [name for name in outputs if "logits" in name.lower()]
    return found[0] if len(found) == 1 else None


def slice_positions(graph: onnx.GraphProto, logits: str) -> None:
    """Does nothing unless each row of `logits` comes from the same row before the last product."""
    if not (chain := _head(graph, logits)):
        return
    infos, numbers = declarations(graph), _Numbers(graph)
    hidden, kept = chain[0].input[0], f"{logits}/positions"
    graph.input.append(helper.make_tensor_value_info(FIRST_POSITION, onnx.TensorProto.INT64, [1]))
    graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(1, np.int64), FIRST_POSITION))
    bounds = FIRST_POSITION, numbers(2**63 - 1), numbers(1)
    graph.value_info.append(ops.copy(infos[hidden]))
    infos[kept], graph.value_info[-1].name = graph.value_info[-1], kept
    leading = {3: f"{kept}/batch_and_tokens", 2: f"{kept}/rows"}
    added = [
        helper.make_node("Slice", [hidden, *bounds], [kept]),
        helper.make_node("Shape", [kept], [leading[3]], end=2),
        helper.make_node("ReduceProd", [leading[3]], [leading[2]]),
    ]
    chain[0].input[0] = kept
    for name in kept, *(node.output[0] for node in chain):
        infos[name].type.tensor_type.shape.dim[-2].Clear()
    for node in chain:
        if node.op_type == "Reshape":
            dims, node.input[1] = (
                infos[node.output[0]].type.tensor_type.shape.dim,
                f"{kept}/{len(added)}",
            )
            parts = leading[len(dims)], numbers(dims[-1].dim_value)
            added.append(helper.make_node("Concat", parts, [node.input[1]], axis=0))
            del node.attribute[:]
            node.attribute.append(helper.make_attribute("allowzero", 1))
    place = next(at for at, node in enumerate(graph.node) if node.output == chain[0].output)
    for node in reversed(added):
        graph.node.insert(place, node)
    prune(graph)


def _head(graph: onnx.GraphProto, logits: str) -> list[onnx.NodeProto]:
    """The nodes from the last [batch, tokens, width] before a product to the logits."""
    infos, fixed, readers = declarations(graph), constants(graph), count_readers(graph)
    producers = {node.output[0]: node for node in graph.node if len(node.output) == 1}
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    fixed.update(shapes)  # a weight that several products share is an input with a default

    def shape(name: str) -> Sequence[int | str]:
        return shapes.get(name) or declared_shape(infos.get(name)) or ()

    def has_rows(name: str) -> bool:
        dims = shape(name)
        return len(dims) == 2 or (len(dims) == 3 and dims[:2] == shape(logits)[:2])

    def goes_by_row(node: onnx.NodeProto) -> bool:
        if node.op_type == "Reshape":
            width = shape(node.output[0])[-1]
            return isinstance(width, int) and width == shape(node.input[0])[-1] and width > 0
        others = [name for name in node.input[1:] if name]
        if node.op_type == "MatMulNBits":
            return fixed.issuperset(others)
        is_product = node.op_type in _PRODUCTS
        turns = any(a.i for a in node.attribute if a.name.startswith(("transA", "transBatch")))
        matrices = all(len(shape(name)) == 2 for name in others[:is_product])
        vectors = all(set(shape(name)[:-1]) <= {1} for name in others[is_product:])
        known = is_product or node.op_type in _ELEMENTWISE
        return known and matrices and vectors and not turns and fixed.issuperset(others)

    chain, name = list[onnx.NodeProto](), logits
    while len(shape(logits)) == 3 and all(shape(logits)[:2]) and readers[name] == 1:
        node = producers.get(name)
        if not (node and node.input and has_rows(name := node.input[0]) and goes_by_row(node)):
            break
        chain.insert(0, node)
        if len(shape(name)) == 3 and any(each.op_type in _PRODUCTS for each in chain):
            return chain
    return []


class _Numbers:
    """Vectors of one int64, as initializers."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph, self._made = graph, set[str]()

    def __call__(self, number: int) -> str:
        if (name := f"graphshard/{number}") not in self._made:
            self._made.add(name)
            vector = np.array([number], np.int64)
            self._graph.initializer.append(onnx.numpy_helper.from_array(vector, name))
        return name
