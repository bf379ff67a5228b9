"""Make an attention's three quantized projections one, as they are in an unsharded decoder.

    q = MatMulNBits (x, wq)                    w = Concat (wq, wk, wv), which onnxruntime folds
    k = MatMulNBits (x, wk)              →     qkv = MatMulNBits (x, w)
    v = MatMulNBits (x, wv)
    y = GroupQueryAttention (q, k, v)          y = GroupQueryAttention (qkv)

For one token, entering a node and quantizing `x` take about as long as so small a product.
"""

from collections.abc import Sequence

import onnx
from onnx import helper

from graphshard.lowering.dataflow import (
    constants,
    count_readers,
    declarations,
    declared_shape,
    discard,
)
from graphshard.sharding.size import Size, parse

_GROUP_INDEX = 4  # the one weight that has no row for each of the result's columns


def pack_projections(graph: onnx.GraphProto) -> None:
    readers, fixed = count_readers(graph), constants(graph) & {t.name for t in graph.initializer}
    products = {
        node.output[0]: node
        for node in graph.node
        if (node.domain, node.op_type) == ("com.microsoft", "MatMulNBits")
        and readers[node.output[0]] == 1
        and all(name in fixed and readers[name] == 1 for name in node.input[1:] if name)
    }
    ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    infos, replaced = declarations(graph), set[str]()
    for at, node in reversed(list(enumerate(graph.node))):
        if (node.domain, node.op_type) == ("com.microsoft", "GroupQueryAttention"):
            parts = [products[name] for name in node.input[:3] if name in products]
            if len(parts) == 3 and _are_alike(parts, ranks):
                replaced.update(node.input[:3])
                results = [infos.get(name) for name in node.input[:3]]
                node.input[:3] = packed = [f"{node.input[0]}/packed", "", ""]
                graph.value_info.extend(_side_by_side(results, packed[0]))
                for added in reversed(_as_one(parts, packed[0])):
                    graph.node.insert(at, added)
    discard(graph.node, lambda node: not replaced.isdisjoint(node.output))
    discard(graph.value_info, lambda info: info.name in replaced)


def _are_alike(products: Sequence[onnx.NodeProto], ranks: dict[str, int]) -> bool:
    def form(node: onnx.NodeProto) -> object:
        settings = {each.name: each for each in node.attribute if each.name != "N"}
        return node.input[0], list(map(ranks.get, node.input[1:])), settings

    is_shuffled = any(products[0].input[_GROUP_INDEX : _GROUP_INDEX + 1])
    return not is_shuffled and all(form(node) == form(products[0]) for node in products)


def _side_by_side(
    infos: Sequence[onnx.ValueInfoProto | None], name: str
) -> list[onnx.ValueInfoProto]:
    """The declaration of these values joined along their last dimension, if they all have one."""
    shapes = [shape for shape in map(declared_shape, infos) if shape and shape[-1] != ""]
    if not infos[0] or len(shapes) < len(infos):
        return []
    width = sum(parse(str(shape[-1])) for shape in shapes)
    dims = [*(size if size != "" else None for size in shapes[0][:-1]), _spelled(width)]
    return [helper.make_tensor_value_info(name, infos[0].type.tensor_type.elem_type, dims)]


def _spelled(size: Size) -> int | str:
    return size if isinstance(size, int) else str(size)


def _as_one(products: Sequence[onnx.NodeProto], result: str) -> list[onnx.NodeProto]:
    _, *weights = zip(*(node.input for node in products), strict=True)
    names = [f"{result}/{at}" if parts[0] else "" for at, parts in enumerate(weights)]
    nodes = [
        helper.make_node("Concat", parts, [name], axis=0)
        for name, parts in zip(names, weights, strict=True)
        if name
    ]
    first, width = products[0], sum(helper.get_node_attr_value(node, "N") for node in products)
    product = helper.make_node(
        first.op_type, [first.input[0], *names], [result], first.name, domain=first.domain, N=width
    )
    product.attribute.extend(each for each in first.attribute if each.name != "N")
    return [*nodes, product]
