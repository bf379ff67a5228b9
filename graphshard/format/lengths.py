"""The lengths of text at which a model starts to compute differently, or can go no further.

Longrope is the usual case: past its original length, a model rotates every key by other angles, so
the keys in its cache are stale. Such a graph compares the text's length with a constant. To find
that, its arithmetic on sizes and positions is worked out for two lengths, and extended in a line.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx

from graphshard.format import ops
from graphshard.format.manifest import Weight
from graphshard.sharding.size import static

Feed = Mapping[str, np.typing.NDArray[Any]]
Numbers = np.typing.NDArray[np.float64]

_UNKNOWN: Numbers = np.empty(0)
_LENGTH = 6
_NEW_TOKENS = 2  # more than one, to tell the last position from each token's own
_MOST_NUMBERS = 16
_COMPARISONS = {
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
# Which input has a row for each position, such as its cosines.
_POSITION_TABLES = {
    ("com.microsoft", "EmbedLayerNormalization"): 3,
    ("com.microsoft", "QEmbedLayerNormalization"): 3,
    ("com.microsoft", "GroupQueryAttention"): 7,
    ("com.microsoft", "RotaryEmbedding"): 2,
    ("", "RotaryEmbedding"): 1,
}
_CHECKING = {"Cast", "Equal", "Gather", "Not", "Or", "ReduceSum"}
_SAME_TABLE = {"AllGather", "Cast", "Identity", ops.SEND, ops.RECV}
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


class Lengths:
    def __init__(
        self, graph: onnx.GraphProto, feed: Callable[[range], Feed], weights: Iterable[Weight] = ()
    ) -> None:
        """`feed` gives the inputs of a step from the positions of its new tokens."""
        self._graph, self._weights, constants = graph, weights, dict(_constants(graph))
        self._first, self._second = (
            _work_out(graph, constants, feed(range(length - _NEW_TOKENS, length)))
            for length in (_LENGTH, _LENGTH + 1)
        )

    def switches(self) -> set[int]:
        """Each length at which a comparison comes out otherwise than for a token less."""
        lengths = set()
        for node in ops.walk(self._graph.node):
            if holds := _COMPARISONS.get(node.op_type):
                gap, slope = self._line(node.input)
                if slope and math.isfinite(steps := -gap / slope):
                    for step in math.floor(steps), math.floor(steps) + 1:
                        if holds(gap + slope * step, 0) != holds(gap + slope * (step - 1), 0):
                            lengths.add(_LENGTH + step)
        return lengths

    def steady_until(self) -> int | None:
        """Where dynamic rope begins to take its angles, by a power, from the last position."""
        nodes = list(ops.walk(self._graph.node))
        lasts = [n.output[0] for n in nodes if n.op_type == "ReduceMax" and self._last(n.output[0])]
        reached = flows_from(self._graph, lasts, lambda op: op not in (*_COMPARISONS, "Range"))
        powers = (node for node in nodes if node.op_type == "Pow")
        # Any other way from the last position to the logits would reach a norm's square.
        if not any(reached.intersection(node.input) for node in powers):
            return None
        floors = (n for n in nodes if n.op_type in ("Clip", "Max") and n.output[0] in reached)
        lines = (self._line(node.input[:2]) for node in floors if len(node.input) > 1)
        kinks = [_LENGTH - gap / slope for gap, slope in lines if slope and math.isfinite(slope)]
        return max(1, math.floor(min(kinks, default=1)))

    def limit(self) -> int | None:
        """The most tokens that the model's tables of positions have rows for."""
        rows, limits = self._table_rows(), []
        for node in ops.walk(self._graph.node):
            table = _POSITION_TABLES.get((node.domain, node.op_type), len(node.input))
            if table < len(node.input) and node.input[table] in rows:
                limits.append(rows[node.input[table]])
            elif node.op_type == "Gather" and node.input[0] in rows:
                along_rows = not any(each.name == "axis" and each.i for each in node.attribute)
                if along_rows and (last := self._last(node.input[1])):
                    limits.append(rows[node.input[0]] - (last + 1 - _LENGTH))
            elif node.op_type == "GreaterOrEqual" and self._last(node.input[0]):
                end = self._first.get(node.input[1], _UNKNOWN)
                if len(end) == 1 and self._is_refusal(node):
                    limits.append(int(end[0] - self._first[node.input[0]][-1]) - 1 + _LENGTH)
        return min(limits, default=None)

    def _is_refusal(self, comparison: onnx.NodeProto) -> bool:
        """A table whose rows are split has a check of its own that no index is past its end."""
        reached = flows_from(self._graph, comparison.output, _CHECKING.__contains__)
        checks = (node for node in ops.walk(self._graph.node) if ops.REQUIRES in ops.metadata(node))
        return any(node.output[0] in reached for node in checks)

    def _line(self, sides: Sequence[str]) -> tuple[float, float]:
        """The left side less the right, and what a token more adds to that."""
        gap = _gap(sides, self._first)
        return gap, _gap(sides, self._second) - gap

    def _last(self, name: str) -> int | None:
        """The last number of a value, if that rises by one with each token."""
        first, second = (known.get(name, _UNKNOWN) for known in (self._first, self._second))
        rises = len(first) and len(second) and second[-1] - first[-1] == 1
        return int(first[-1]) if rises else None

    def _table_rows(self) -> dict[str, int]:
        """Of each constant matrix. Of two that an If chooses between, the longer counts."""
        graph = self._graph
        shapes = {t.name: tuple(t.dims) for part in ops.graphs(graph) for t in part.initializer}
        shapes |= {weight.name: static(weight.spec.shape) for weight in self._weights}
        rows = {name: shape[0] for name, shape in shapes.items() if len(shape) == 2}

        def follow(nodes: Iterable[onnx.NodeProto]) -> None:
            for node in nodes:
                for body in (bodies := list(ops.subgraphs(node))):
                    follow(body.node)
                if node.op_type == "If":
                    for at, name in enumerate(node.output):
                        if all(body.output[at].name in rows for body in bodies):
                            rows[name] = max(rows[body.output[at].name] for body in bodies)
                elif node.op_type == "Constant" and len(dims := node.attribute[0].t.dims) == 2:
                    rows[node.output[0]] = dims[0]
                elif node.op_type in _SAME_TABLE:
                    pairs = zip(node.input, node.output, strict=False)
                    rows.update({new: rows[old] for old, new in pairs if old in rows})

        follow(graph.node)
        return rows


def flows_from(
    graph: onnx.GraphProto, sources: Iterable[str], passes: Callable[[str], bool] = bool
) -> set[str]:
    """The values that depend on the numbers in `sources`, by the types of op that it `passes`."""
    reached = set(sources)
    for node in graph.node:
        bodies = list(ops.subgraphs(node))
        for body in bodies:
            reached = flows_from(body, reached, passes)
        read = [*node.input, *(info.name for body in bodies for info in body.output)]
        blocks = node.op_type in ("Shape", "Size") or not passes(node.op_type)
        if not blocks and not reached.isdisjoint(read):
            reached.update(filter(None, node.output))
    return reached


def _gap(sides: Sequence[str], known: Mapping[str, Numbers]) -> float:
    """The left side less the right; NaN unless each is one known number."""
    left, right = (
        known[name].item() if len(known.get(name, ())) == 1 else math.nan for name in sides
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
