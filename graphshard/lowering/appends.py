"""Finding the KV caches that can grow in place: their attention takes a past with room to spare."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx

from graphshard.format import ops
from graphshard.format.manifest import Manifest
from graphshard.lowering.dataflow import count_readers, declarations, writes
from graphshard.sharding.size import Size, parse, symbols

_QUERY, _KEY, PASTS, LAST_POSITIONS, _TOTAL, _QUERY_LENGTHS = 0, 1, slice(3, 5), 5, 6, 16
TOKENS = 2  # the dimension of such a cache that grows


class Append(NamedTuple):
    """One half of a layer's cache, by the names of an input and an output of a rank's graph."""

    past: str
    present: str
    tokens: Size  # how many a run adds
    conditions: tuple[str, ...]  # each row's last position, the total length, and any If's choice


def find_appends(graph: onnx.GraphProto, manifest: Manifest) -> Iterator[Append]:
    """The shared buffers that hold all of a text, and of which it is known what a run adds."""
    if not (found := list(_shared_buffers(graph))):
        return
    infos = declarations(graph)
    for past, present, node, guard in found:
        counts = {_tokens(infos.get(name)) for name in node.input[_QUERY : _KEY + 1] if name}
        tokens = counts.pop()
        if counts or tokens is None or not symbols(tokens) <= manifest.symbols.keys():
            continue
        if not (window_of(node) or any(node.input[_QUERY_LENGTHS:])):
            conditions = node.input[LAST_POSITIONS], node.input[_TOTAL], *guard
            yield Append(past, present, tokens, conditions)


def shared_buffers(graph: onnx.GraphProto) -> dict[str, str]:
    """Each input that can be one array with an output, and that output."""
    return {past: present for past, present, _, _ in _shared_buffers(graph)}


def is_attention(node: onnx.NodeProto) -> bool:
    return (node.domain, node.op_type) == ("com.microsoft", "GroupQueryAttention")


def window_of(attention: onnx.NodeProto) -> int:
    """The sliding window, if the attention's cache holds no more than about that. Otherwise 0."""
    settings = {each.name: each.i for each in attention.attribute}
    return settings.get("local_window_size", 0) if settings.get("sliding_window_cache") else 0


def _shared_buffers(graph: onnx.GraphProto) -> Iterator[tuple[str, str, onnx.NodeProto, list[str]]]:
    """The caches that go from an input through one attention to an output, and nowhere else."""
    if not (attentions := list(_attentions(graph))):
        return
    inputs, outputs = ({info.name for info in side} for side in (graph.input, graph.output))
    readers = count_readers(graph)
    for node, guard, outer_names in attentions:
        for past, made in zip(node.input[PASTS], node.output[1:], strict=False):
            present = outer_names.get(made, made)
            private = readers[past] == readers[made] == readers[present] == 1
            if private and past in inputs and present in outputs:
                yield past, present, node, guard


def _attentions(
    graph: onnx.GraphProto,
) -> Iterator[tuple[onnx.NodeProto, list[str], dict[str, str]]]:
    """Each attention. If an If guards it from empty shards: its condition, and results' names."""
    for node in graph.node:
        if is_attention(node):
            yield node, [], {}
        elif node.op_type == "If" and not ops.communicates(node):
            branch = onnx.helper.get_node_attr_value(node, "then_branch")
            sources = {n.output[0]: n.input[0] for n in branch.node if n.op_type == "Identity"}
            results = (sources.get(info.name, info.name) for info in branch.output)
            outer_names = dict(zip(results, node.output, strict=True))
            for inner in filter(is_attention, branch.node):
                if set(inner.input[LAST_POSITIONS : _TOTAL + 1]).isdisjoint(writes(branch.node)):
                    yield inner, [node.input[0]], outer_names


def _tokens(info: onnx.ValueInfoProto | None) -> Size | None:
    dims = info.type.tensor_type.shape.dim if info else []
    try:
        return parse(dims[1].dim_param) if dims[1].dim_param else dims[1].dim_value or None
    except (IndexError, ValueError):
        return None
