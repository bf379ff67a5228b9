"""Feed the graph its inputs' dimensions, and take out the checks that depend on nothing else.

    g (x, mask) => (y) {                       g (x, n) => (y) {
        n = Shape (x)
        m = Shape (mask)                 →
        [check] Gather (one, n ≠ m)                         n = m is checked apart,
        y = Reshape (x, n)                         y = Reshape (x, n)       once for each shape
    }                                          }

An input may be fed as a shard, or as a buffer with room to spare, so its own shape tells nothing.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from graphshard.format import ops
from graphshard.lowering.dataflow import declared_shape, discard, prune, upstream


class Measure(NamedTuple):
    """A Shape or Size node on one of the model's whole inputs."""

    source: str
    span: slice
    counts: bool

    def __call__(self, shape: Sequence[int]) -> NDArray[np.int64]:
        return np.array(math.prod(shape) if self.counts else shape[self.span], np.int64)


class Equality(NamedTuple):
    left: Measure
    right: Measure
    requirement: str


class InputSizes(NamedTuple):
    measures: dict[str, Measure]  # by the inputs that they are, of the graph or of `checks`
    equalities: list[Equality]  # a decoder has several for each layer, and new shapes at each step
    checks: onnx.GraphProto  # the other requirements


def take_input_sizes(graph: onnx.GraphProto) -> InputSizes:
    measures = _feed_measures(graph)
    known = {"", *measures, *(t.name for t in graph.initializer)}
    known -= {info.name for info in graph.input} - measures.keys()
    producers = {name: node for node in graph.node for name in node.output}
    equalities, taken, checked = [], set(), []
    for node in graph.node:
        plain = not (node.domain or ops.draws(node) or any(ops.subgraphs(node)))
        if plain and known.issuperset(node.input):
            known.update(node.output)
            if sentence := ops.metadata(node).get(ops.REQUIRES):
                taken.add(node.output[0])
                sides = [measures.get(name) for name in _compared(node, producers)]
                match sides:
                    case Measure(counts=False) as left, Measure(counts=False) as right:
                        equalities.append(Equality(left, right, sentence))
                    case _:
                        checked.append(node.output[0])
    checks = upstream(graph, checked)
    for name in taken:
        discard(producers[name].metadata_props, lambda entry: entry.key == ops.REQUIRES)
    prune(graph)
    read = {info.name for info in (*graph.input, *checks.input)}
    return InputSizes({n: m for n, m in measures.items() if n in read}, equalities, checks)


def _feed_measures(graph: onnx.GraphProto) -> dict[str, Measure]:
    """A measure of static dimensions becomes a constant, and any other an input."""
    defaults = {tensor.name for tensor in graph.initializer}
    inputs = {info.name: info for info in graph.input if info.name not in defaults}
    declared = {info.name: info for info in graph.value_info}
    measures, replaced = {}, set()
    for node in graph.node:
        if not node.domain and node.op_type in ("Shape", "Size") and node.input[0] in inputs:
            (source,), (name,) = node.input, node.output
            bounds = {attribute.name: attribute.i for attribute in node.attribute}
            span = slice(bounds.get("start"), bounds.get("end"))
            measure, dims = (
                Measure(source, span, node.op_type == "Size"),
                declared_shape(inputs[source]),
            )
            replaced.add(name)
            if dims is not None and all(isinstance(size, int) for size in dims[span]):
                numbers = [size if isinstance(size, int) else 0 for size in dims]
                graph.initializer.append(onnx.numpy_helper.from_array(measure(numbers), name))
            else:
                measures[name] = measure
                untold = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, None)
                graph.input.append(declared.get(name, untold))
    discard(graph.node, lambda node: not replaced.isdisjoint(node.output))
    discard(graph.value_info, lambda info: info.name in measures)
    return measures


def _compared(check: onnx.NodeProto, producers: Mapping[str, onnx.NodeProto]) -> Sequence[str]:
    """The two values that a requirement holds equal, or none if it is of another kind."""
    operands = check.input[-1:]
    for op_type in "Cast", "Not", "Equal":
        if (node := producers.get(operands[0])) is None or node.op_type != op_type:
            return ()
        operands = node.input[:]
    return operands
