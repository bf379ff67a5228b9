"""A second node that computes the same."""

from collections.abc import Iterator

import onnx_ir as ir

from graphshard.graph.facts import all_nodes, subgraphs, values
from graphshard.graph.program import Program


def copy_node(
    program: Program, node: ir.Node, suffix: str
) -> tuple[ir.Node, list[tuple[ir.Value, ir.Value]]]:
    """The copy, in no graph yet, and each value that the node or its subgraphs make with its copy.

    It reads what the node reads, and all in it has new names.
    """
    attributes = [
        ir.AttrGraph(name, each.as_graph().clone(allow_outer_scope_values=True))
        if each.type == ir.AttributeType.GRAPH
        else each
        for name, each in node.attributes.items()
    ]
    outputs = [ir.Value(name=old.name, type=old.type, shape=old.shape) for old in node.outputs]
    copy = ir.Node(node.domain, node.op_type, node.inputs, attributes, outputs=outputs)
    copy.name = node.name
    copy.meta.update(node.meta)
    copy.metadata_props.update(node.metadata_props)
    for source, target in zip(node.outputs, outputs, strict=True):
        target.meta.update(source.meta)
        target.metadata_props.update(source.metadata_props)
    pairs = list(zip(_made(node), _made(copy), strict=True))
    inner = (each for graph in subgraphs(copy) for each in all_nodes(graph))
    for named in (copy, *inner):
        named.name = program.name(f"{named.name}/{suffix}")
    for _, new in pairs:
        new.name = program.name(f"{new.name}/{suffix}")
    return copy, pairs


def _made(node: ir.Node) -> Iterator[ir.Value]:
    yield from (value for graph in subgraphs(node) for value in values(graph))
    yield from (value for value in node.outputs if value.name)
