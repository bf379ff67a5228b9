"""What each rank holds and computes, from the shapes and metadata of the SPMD graph."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache, reduce

import numpy as np
import onnx

from graphshard.format import ops
from graphshard.format.external import byte_count
from graphshard.format.manifest import Manifest, Weight
from graphshard.format.stages import AXIS, includes, stage_count, stage_graph
from graphshard.format.weights import bits
from graphshard.planner.ranks import ByRank, RankSizes, same
from graphshard.sharding import ShardingSpec
from graphshard.sharding.size import Shape, Size, parse
from graphshard.sharding.spec import own_coordinates

_NO_WEIGHTS = onnx.TensorProto.INT64, onnx.TensorProto.STRING
VIEWS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
# onnxruntime gives their result the memory of an operand that nothing else needs.
_IN_PLACE = VIEWS | {"Softmax"}
_COLLECTED_BYTES = 1 << 20
Tensor = tuple[int, Shape]
_NOTHING: Tensor = onnx.TensorProto.UINT8, (0,)


class Costs:
    """Costs on every rank. A size that depends on data counts as 0, and a loop's body once."""

    def __init__(self, graph: onnx.GraphProto, manifest: Manifest, sizes: RankSizes) -> None:
        self.sizes = sizes
        self.values = {
            value.name: value
            for part in ops.graphs(graph)
            for value in (*part.output, *part.value_info, *part.input)
        }
        self.weights = {weight.name for weight in manifest.weights}
        # The model's own inputs and outputs keep their declared shapes, which may be free text.
        self._shapes = {
            end.name: end.spec.shape if end.shard else _local_shape(end.spec)
            for end in (*manifest.inputs, *manifest.outputs)
            if end.spec
        }
        self._tensors: dict[str, Tensor] = {}
        self._local_shape = cache(_local_shape)
        self._bytes: dict[Tensor, ByRank] = {}
        fed = {end.spec.shape for end in manifest.inputs if end.spec and end.shard}
        #: The outputs that a Session takes in shards or keeps on its ranks, each with its shard.
        self.collected = {
            end.name: end.shard
            for end in manifest.outputs
            if end.shard and end.spec
            if max(self.value_bytes(end.name)) >= _COLLECTED_BYTES
            or any(_is_cache(past, end.spec.shape) for past in fed)
        }

    def tensor(self, name: str) -> Tensor:
        """A value's element type and its shape on a rank. What is no known tensor is empty."""
        if name not in self._tensors:
            tensor = self.values.get(name, onnx.ValueInfoProto()).type.tensor_type
            shape = self._shapes.get(name) or tuple(map(_size, tensor.shape.dim))
            known = tensor.elem_type and (tensor.HasField("shape") or name in self._shapes)
            self._tensors[name] = (tensor.elem_type, shape) if known else _NOTHING
        return self._tensors[name]

    def tensor_bytes(self, dtype: int, shape: Shape) -> ByRank:
        if (dtype, shape) not in self._bytes:
            dims = (np.maximum(self.sizes(size), 0) for size in shape)
            self._bytes[dtype, shape] = -(-math.prod(dims, start=same(bits(dtype))) // 8)
        return self._bytes[dtype, shape]

    def value_bytes(self, name: str) -> ByRank:
        return self.tensor_bytes(*self.tensor(name))

    def shard_bytes(self, dtype: int, spec: ShardingSpec) -> ByRank:
        return self.tensor_bytes(dtype, self._local_shape(spec))

    def flops(self, graph: onnx.GraphProto) -> ByRank:
        """The work of a graph, taking the dearer branch of each If."""
        total = same(0)
        for node in graph.node:
            if text := ops.metadata(node).get(ops.FLOPS):
                total = total + self.sizes(parse(text))
            if inner := list(map(self.flops, ops.subgraphs(node))):
                total = total + _largest(inner)
        return total

    def peak_bytes(self, graph: onnx.GraphProto) -> ByRank:
        """The most bytes of live values, each held from its node until its last use."""
        inputs = [value.name for value in graph.input if value.name not in self.weights]
        last_step = dict.fromkeys(inputs, 0)
        for step, node in enumerate(graph.node):
            read = (name for inner in ops.walk([node]) for name in inner.input if name in last_step)
            last_step.update(dict.fromkeys([*read, *_made(node)], step))
        for value in graph.output:
            last_step.pop(value.name, None)
        freed = defaultdict(list)
        for name, step in last_step.items():
            freed[step].append(name)

        live = peak = self.total(inputs)
        for step, node in enumerate(graph.node):
            inner = [live + self.peak_bytes(body) for body in ops.subgraphs(node)]
            during = live + self.total(_made(node))
            live = during - self.total(freed[step])
            peak = _largest([peak, live if node.op_type in _IN_PLACE else during, *inner])
        return peak

    def total(self, names: Iterable[str]) -> ByRank:
        return sum(map(self.value_bytes, names), same(0))

    def as_run(self, graph: onnx.GraphProto) -> onnx.GraphProto:
        """The graph without the gathers of the outputs that are `collected`."""
        if not self.collected:
            return graph
        run = onnx.GraphProto()
        run.CopyFrom(graph)
        places = {name: at for at, node in enumerate(graph.node) for name in node.output}
        readers = Counter(name for node in ops.walk(graph.node) for name in node.input)
        skipped = set()
        for output in run.output:
            shard, name = self.collected.get(output.name, output.name), output.name
            while name != shard and name in places and not readers[name]:
                skipped.add(places[name])
                name = graph.node[places[name]].input[0]
                readers[name] -= 1
            output.name = name
        for at in sorted(skipped, reverse=True):
            del run.node[at]
        return run


def rank_loads(costs: Costs, whole: onnx.GraphProto, manifest: Manifest) -> ByRank:
    """Three rows: each rank's weights, activations and flops."""
    mesh, whole = manifest.mesh, costs.as_run(whole)
    found = np.zeros((3, mesh.size), object)
    for stage in range(stage_count(mesh)):
        weights = [weight for weight in manifest.weights if includes(weight.stages, stage)]
        amounts = stage_load(costs, stage_graph(whole, stage), weights)
        here = costs.sizes(own_coordinates(mesh).get(AXIS, 0)) == stage
        for row, amount in zip(found, amounts, strict=True):
            np.copyto(row, amount, where=here)
    return found


def stage_load(
    costs: Costs, graph: onnx.GraphProto, weights: Iterable[Weight]
) -> tuple[ByRank, ByRank, ByRank]:
    """The weights, activations and flops of the ranks that run `graph`."""
    # Small weights stay in the graph, beside the int64 constants of its size arithmetic.
    small = (t for t in graph.initializer if t.data_type not in _NO_WEIGHTS)
    shards = (costs.shard_bytes(weight.dtype, weight.spec) for weight in weights)
    held = sum(shards, same(sum(map(byte_count, small))))
    return held, costs.peak_bytes(graph), costs.flops(graph)


def _is_cache(past: Shape, present: Shape) -> bool:
    """Whether an output is an input of [batch, heads, tokens, width] with more tokens."""
    if not len(past) == len(present) == 4:
        return False
    return past[:2] == present[:2] and isinstance(present[3], int) and _grows(past[2], present[2])


def _grows(before: Size, after: Size) -> bool:
    return before != after and not isinstance(before, int)


def _local_shape(spec: ShardingSpec) -> Shape:
    return spec.local_shape(own_coordinates(spec.mesh))


def _made(node: onnx.NodeProto) -> Iterable[str]:
    """A Send's result is its operand's own memory."""
    return () if ops.is_op(node, ops.SEND) else node.output


def _largest(amounts: Iterable[ByRank]) -> ByRank:
    return reduce(lambda a, b: np.maximum(a, b), amounts)


def _size(dim: onnx.TensorShapeProto.Dimension) -> Size:
    try:
        return parse(dim.dim_param) if dim.dim_param else dim.dim_value
    except ValueError:
        return 0
