"""What each rank holds and computes, from the shapes and metadata of the SPMD graph."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce

import numpy as np
import onnx

from graphshard.format import ops
from graphshard.format.external import byte_count
from graphshard.format.manifest import Manifest
from graphshard.format.stages import AXIS
from graphshard.format.weights import bits
from graphshard.planner.ranks import ByRank, RankSizes, same
from graphshard.planner.stage import Stage
from graphshard.sharding import Mesh, ShardingSpec
from graphshard.sharding.size import Shape, Size, parse
from graphshard.sharding.spec import own_coordinates

_NO_WEIGHTS = onnx.TensorProto.INT64, onnx.TensorProto.STRING
# onnxruntime gives their result the memory of an operand that nothing else needs.
_IN_PLACE = ops.VIEWS | {"Softmax"}
Tensor = tuple[int, Shape]
_NOTHING: Tensor = onnx.TensorProto.UINT8, (0,)


class Costs:
    """Costs on every rank. A size that depends on data counts as 0, and a loop's body once."""

    def __init__(
        self, graphs: Iterable[onnx.GraphProto], manifest: Manifest, sizes: RankSizes
    ) -> None:
        """`graphs` declare the values: the SPMD graph, and then what lowering has made of it."""
        self.sizes = sizes
        self.values = {
            value.name: value
            for graph in reversed(list(graphs))
            for part in ops.graphs(graph)
            for value in (*part.output, *part.value_info, *part.input)
        }
        # The model's own inputs and outputs keep their declared shapes, which may be free text.
        self._shapes = {
            end.name: end.spec.shape if end.shard else _local_shape(end.spec)
            for end in (*manifest.inputs, *manifest.outputs)
            if end.spec
        }
        self._local_shape = cache(_local_shape)
        self._tensors: dict[str, Tensor] = {
            weight.name: (weight.dtype, self._local_shape(weight.spec))
            for weight in manifest.weights
        }
        self._bytes: dict[Tensor, ByRank] = {}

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

    def bodies(self, node: onnx.NodeProto) -> list[onnx.GraphProto]:
        """The subgraphs that may run."""
        if text := ops.metadata(node).get(ops.THEN_IF_POSITIVE):
            taken = "then_branch" if self.sizes(parse(text))[0] > 0 else "else_branch"
            return [onnx.helper.get_node_attr_value(node, taken)]
        return list(ops.subgraphs(node))

    def flops(self, graph: onnx.GraphProto) -> ByRank:
        """The work of a graph, taking the dearer branch of each If."""
        total = same(0)
        for node in graph.node:
            if text := ops.metadata(node).get(ops.FLOPS):
                total = total + self.sizes(parse(text))
            if inner := list(map(self.flops, self.bodies(node))):
                total = total + _largest(inner)
        return total

    def peak_bytes(
        self,
        graph: onnx.GraphProto,
        weigh: Callable[[str], ByRank] | None = None,
        scratch: Callable[[onnx.NodeProto], ByRank | int] = lambda node: 0,
    ) -> ByRank:
        """The most bytes of live values, each held from its node until its last use.

        `weigh` gives a value's bytes, and `scratch` those that a node takes only while it runs.
        """
        weigh = weigh or self.value_bytes
        inputs = [value.name for value in graph.input]
        last_step = dict.fromkeys(inputs, 0)
        for step, node in enumerate(graph.node):
            read = (name for inner in ops.walk([node]) for name in inner.input if name in last_step)
            last_step.update(dict.fromkeys([*read, *_made(node)], step))
        for value in graph.output:
            last_step.pop(value.name, None)
        freed = defaultdict(list)
        for name, step in last_step.items():
            freed[step].append(name)

        live = peak = sum(map(weigh, inputs), same(0))
        for step, node in enumerate(graph.node):
            inner = [live + self.peak_bytes(body, weigh, scratch) for body in self.bodies(node)]
            during = sum(map(weigh, _made(node)), live)
            live = during - sum(map(weigh, freed[step]))
            own = live if node.op_type in _IN_PLACE else during + scratch(node)
            peak = _largest([peak, own, *inner])
        return peak

    def total(self, names: Iterable[str]) -> ByRank:
        return sum(map(self.value_bytes, names), same(0))

    def weight_bytes(self, stage: Stage) -> ByRank:
        # Small weights stay in the graph, beside the int64 constants of its size arithmetic.
        small = (t for t in stage.inline if t.data_type not in _NO_WEIGHTS)
        return sum(map(self.value_bytes, stage.weights), same(sum(map(byte_count, small))))

    def by_stage(self, mesh: Mesh, amounts: Iterable[Sequence[ByRank]]) -> list[list[int]]:
        """From the same few amounts for each stage, a list of each for all ranks."""
        stages, rows = self.sizes(own_coordinates(mesh).get(AXIS, 0)), list(amounts)
        found = np.zeros((len(rows[0]), mesh.size), object)
        for stage, own in enumerate(rows):
            for row, amount in zip(found, own, strict=True):
                np.copyto(row, amount, where=stages == stage)
        lists: list[list[int]] = found.tolist()
        return lists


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
