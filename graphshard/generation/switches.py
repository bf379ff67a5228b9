"""The lengths of text at which a model starts to compute all positions differently.

Longrope is the usual case: past its original length, a model rotates every key by other angles, so
the keys in its cache are stale. Such a graph compares the text's length with a constant. To find
that, its arithmetic on sizes and positions is worked out for two lengths, and extended in a line.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx

from graphshard.format import ops

Feed = Mapping[str, np.typing.NDArray[Any]]
Numbers = np.typing.NDArray[np.float64]

_LENGTH = 6
_NEW_TOKENS = 2  # more than one, to tell the last position from each token's own
_MOST_NUMBERS = 16
_COMPARISONS = {
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
# With one sequence, a value's numbers can be kept flat, and whole instead of in shards.
_UNCHANGED = {"Cast", "CastLike", "Expand", "Flatten", "Identity", "Reshape", "Squeeze"}
_UNCHANGED |= {"Unsqueeze", "AllGather", "AllReduce", ops.SCATTER, ops.SEND, ops.RECV}
_LINEAR: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_UNCHANGED, lambda x, *_: x),
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Concat": lambda *parts: np.concatenate(parts),
    "CumSum": lambda x, *_: x.cumsum(),
    "Gather": lambda x, at: x[at.astype(int)],
    "Range": lambda *ends: range(*(int(end.item()) for end in ends))[:_MOST_NUMBERS],
    "ReduceMax": lambda x, *_: x.max(),
    "ReduceSum": lambda x, *_: x.sum(),
    "Slice": lambda x, start, stop, *_: x[int(start.item()) : int(stop.item())],
}


def switch_lengths(graph: onnx.GraphProto, feed: Callable[[range], Feed]) -> frozenset[int]:
    """Each length at which a comparison in `graph` comes out otherwise than for a token less.

    `feed` gives the inputs of a step from the positions of its new tokens.
    """
    constants = dict(_constants(graph))
    first, second = (
        _work_out(graph, constants, feed(range(length - _NEW_TOKENS, length)))
        for length in (_LENGTH, _LENGTH + 1)
    )
    lengths = set()
    for node in ops.walk(graph.node):
        if holds := _COMPARISONS.get(node.op_type):
            gap = _gap(node, first)
            slope = _gap(node, second) - gap
            if slope and math.isfinite(steps := -gap / slope):
                for step in math.floor(steps), math.floor(steps) + 1:
                    if holds(gap + slope * step, 0) != holds(gap + slope * (step - 1), 0):
                        lengths.add(_LENGTH + step)
    return frozenset(lengths)


def _gap(comparison: onnx.NodeProto, known: Mapping[str, Numbers]) -> float:
    """The left side less the right; NaN unless each is one known number."""
    left, right = (
        known[name].item() if len(known.get(name, ())) == 1 else math.nan
        for name in comparison.input
    )
    return float(left - right)


def _work_out(graph: onnx.GraphProto, constants: Feed, feed: Feed) -> dict[str, Numbers]:
    known = {name: _flat(x) for name, x in {**constants, **feed}.items() if x.size <= _MOST_NUMBERS}
    shapes = {name: array.shape for name, array in feed.items()}
    for node in ops.walk(graph.node):
        if node.op_type in _UNCHANGED and node.domain == ops.DOMAIN and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
        if node.op_type == "Shape" and node.input[0] in shapes:
            ends = {attribute.name: attribute.i for attribute in node.attribute}
            shape = shapes[node.input[0]]
            known[node.output[0]] = _flat(shape[ends.get("start") : ends.get("end")])
        elif node.op_type == "Size" and node.input[0] in shapes:
            known[node.output[0]] = _flat(math.prod(shapes[node.input[0]]))
        elif compute := _LINEAR.get(node.op_type):
            names = node.input[:1] if node.op_type in _UNCHANGED else filter(None, node.input)
            with suppress(LookupError, TypeError, ValueError, OverflowError):  # it stays unknown
                if len(result := _flat(compute(*(known[name] for name in names)))) <= _MOST_NUMBERS:
                    known[node.output[0]] = result
    return known


def _constants(graph: onnx.GraphProto) -> Iterator[tuple[str, np.typing.NDArray[Any]]]:
    found: dict[str, Any] = {t.name: t for part in ops.graphs(graph) for t in part.initializer}
    for node in ops.walk(graph.node):
        if node.op_type == "Constant":
            found[node.output[0]] = onnx.helper.get_attribute_value(node.attribute[0])
    for name, value in found.items():
        if isinstance(value, onnx.TensorProto):
            if math.prod(value.dims) > _MOST_NUMBERS or value.external_data:
                continue
            value = onnx.numpy_helper.to_array(value)
        if (array := np.asarray(value)).dtype.kind in "iuf":
            yield name, array


def _flat(numbers: Any) -> Numbers:
    return np.ravel(numbers).astype(np.float64)
