"""A kept KV cache that grows in place, for attention that takes a past with room to spare.

A kept present is the filled start of a longer buffer. A run that only appends to all that is
filled uses that buffer as both past and present, which leaves every earlier start as it was. Any
other run works on a copy.
"""

import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from graphshard.format import ops
from graphshard.format.manifest import Boundary, Manifest
from graphshard.runtime.execute.executor import Executor
from graphshard.runtime.execute.scope import reads, writes
from graphshard.runtime.execute.segment import Destination
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Array, Value, to_host
from graphshard.sharding.size import Size, evaluate, parse, symbols

_QUERY, _KEY, _PAST_KEY, _PAST_VALUE, _LAST_POSITIONS, _TOTAL, _QUERY_LENGTHS = 0, 1, 3, 4, 5, 6, 16
_TOKENS = 2  # the dimension of the cache that grows
_SPARE_TOKENS = 64


class _Append(NamedTuple):
    """One half of a layer's cache, by the names of the values on a rank."""

    whole: str  # the model's input
    past: str
    present: str
    tokens: Size  # how many a run adds
    conditions: tuple[str, ...]  # each row's last position, the total length, and any If's choice


class Caches:
    def __init__(
        self,
        rank: Rank,
        model: onnx.ModelProto,
        graph: onnx.GraphProto,
        manifest: Manifest,
        inputs: Sequence[Boundary],
    ) -> None:
        """`graph` is the rank's own, and `inputs` are those that a run may feed as shards."""
        self._filled: dict[int, int] = {}  # tokens, by the buffer's id
        self._appends = [] if rank.engine.accelerated else list(_find_appends(graph, manifest))
        self._conditions = sorted({name for each in self._appends for name in each.conditions})
        probe = _upstream(graph, self._conditions)
        weights = {weight.name for weight in manifest.weights}
        if any(map(ops.communicates, probe.node)) or weights & {i.name for i in probe.input}:
            self._appends = []
        self._probe = Executor(rank, model, probe, inputs=inputs) if self._appends else None

    def prepare(
        self,
        feeds: dict[str, Value],
        shapes: dict[str, tuple[int, ...]],
        sizes: Mapping[str, int],
        kept: Collection[str],
    ) -> dict[str, Array]:
        """Change a run's `feeds` and `shapes` so that it appends in place to what will be `kept`.

        Returns those values, which the run then fills.
        """
        appends = [a for a in self._appends if a.present in kept and _is_fed(a, feeds)]
        pasts, presents = {append.past for append in appends}, {}
        _compact(feeds, feeds.keys() - pasts)
        if self._probe and appends:
            results = zip(self._conditions, self._probe.run(feeds, None, shapes), strict=True)
            found = {name: set(to_host(value).ravel().tolist()) for name, value in results}
            for append in appends:
                past = feeds[append.past]
                total = past.shape[_TOKENS] + evaluate(append.tokens, sizes, 0)
                needed = zip(append.conditions, (total - 1, total, True), strict=False)
                # A padded row would be written earlier, over what a handle holds.
                if all(found[name] == {number} for name, number in needed):
                    shapes.setdefault(append.whole, past.shape)
                    feeds[append.past] = buffer = self._claim(past, total)
                    feeds[append.present] = Destination(buffer)
                    presents[append.present] = buffer[:, :, :total]
        _compact(feeds, pasts)
        return presents

    def _claim(self, past: Array, total: int) -> Array:
        """A buffer that starts with `past`, and whose tokens from there to `total` are free."""
        buffer, length = past.base, past.shape[_TOKENS]
        is_latest = self._filled.get(id(buffer)) == length
        if buffer is None or not is_latest or buffer.shape[_TOKENS] < total:
            batch, heads, _, width = past.shape
            buffer = np.zeros((batch, heads, total + total // 2 + _SPARE_TOKENS, width), past.dtype)
            buffer[:, :, :length] = past
            weakref.finalize(buffer, self._filled.pop, id(buffer))
        self._filled[id(buffer)] = total
        return buffer


def _is_fed(append: _Append, feeds: Mapping[str, Value]) -> bool:
    past = feeds.get(append.past)
    is_scattered_anew = append.whole != append.past and append.whole in feeds
    return isinstance(past, np.ndarray) and past.size > 0 and not is_scattered_anew


def _compact(feeds: dict[str, Value], names: Collection[str]) -> None:
    """onnxruntime takes no array with gaps."""
    for name in names:
        if isinstance(feeds[name], np.ndarray) and not feeds[name].flags.c_contiguous:
            feeds[name] = feeds[name].copy()


def _find_appends(graph: onnx.GraphProto, manifest: Manifest) -> Iterator[_Append]:
    """The caches that go from an input through one attention to an output, and nowhere else."""
    if not (attentions := list(_attentions(graph))):
        return
    inputs = {b.shard or b.name: b.name for b in manifest.inputs}
    readers = _count_readers(graph, set(inputs.values()))
    presents = {b.shard or b.name for b in manifest.outputs if readers[b.name] == 1}
    infos = {i.name: i for part in ops.graphs(graph) for i in (*part.input, *part.value_info)}
    for node, guard, outer_names in attentions:
        counts = {_tokens(infos.get(name)) for name in node.input[_QUERY : _KEY + 1] if name}
        tokens = counts.pop()
        if counts or tokens is None or not symbols(tokens) <= manifest.symbols.keys():
            continue
        conditions = node.input[_LAST_POSITIONS], node.input[_TOTAL], *guard
        pasts = node.input[_PAST_KEY : _PAST_VALUE + 1]
        for past, made in zip(pasts, node.output[1:], strict=False):
            present = outer_names.get(made, made)
            private = readers[past] == readers[made] == readers[present] == 1
            if private and past in inputs and present in presents:
                yield _Append(inputs[past], past, present, tokens, conditions)


def _count_readers(graph: onnx.GraphProto, inputs: Collection[str]) -> Counter[str]:
    """Leaves out the measuring of `inputs`, for which a run gives their shapes apart."""
    readers = Counter(info.name for part in ops.graphs(graph) for info in part.output)
    reading = (n for n in graph.node if n.op_type != "Shape" or n.input[0] not in inputs)
    readers.update(name for node in ops.walk(reading) for name in node.input)
    return readers


def _attentions(
    graph: onnx.GraphProto,
) -> Iterator[tuple[onnx.NodeProto, list[str], dict[str, str]]]:
    """Each attention. If an If guards it from empty shards: its condition, and results' names."""
    for node in graph.node:
        if _can_append(node):
            yield node, [], {}
        elif node.op_type == "If" and not ops.communicates(node):
            branch = onnx.helper.get_node_attr_value(node, "then_branch")
            sources = {n.output[0]: n.input[0] for n in branch.node if n.op_type == "Identity"}
            results = (sources.get(info.name, info.name) for info in branch.output)
            outer_names = dict(zip(results, node.output, strict=True))
            for inner in filter(_can_append, branch.node):
                if set(inner.input[_LAST_POSITIONS : _TOTAL + 1]).isdisjoint(writes(branch.node)):
                    yield inner, [node.input[0]], outer_names


def _can_append(node: onnx.NodeProto) -> bool:
    return (
        (node.domain, node.op_type) == ("com.microsoft", "GroupQueryAttention")
        and not any(node.input[_QUERY_LENGTHS:])
        and not any(each.name == "sliding_window_cache" and each.i for each in node.attribute)
    )


def _tokens(info: onnx.ValueInfoProto | None) -> Size | None:
    dims = info.type.tensor_type.shape.dim if info else []
    try:
        return parse(dims[1].dim_param) if dims[1].dim_param else dims[1].dim_value or None
    except (IndexError, ValueError):
        return None


def _upstream(graph: onnx.GraphProto, names: Sequence[str]) -> onnx.GraphProto:
    """The part of `graph` that computes `names`."""
    needed, nodes = set(names), []
    for node in reversed(graph.node if names else ()):
        if not needed.isdisjoint(node.output):
            nodes.append(node)
            needed.update(reads([node]))
    return onnx.GraphProto(
        node=nodes[::-1],
        input=[info for info in graph.input if info.name in needed],
        initializer=[tensor for tensor in graph.initializer if tensor.name in needed],
        value_info=[info for info in (*graph.value_info, *graph.output) if info.name in needed],
        output=[onnx.ValueInfoProto(name=name) for name in names],
    )
