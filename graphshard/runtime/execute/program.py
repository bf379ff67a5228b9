"""A graph as a list of steps: segments, the collectives between them, and If and Loop."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import onnx

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.runtime.comm.channel import Recv, Send
from graphshard.runtime.comm.collectives import Collective
from graphshard.runtime.execute.scope import Scope, reads, writes
from graphshard.runtime.execute.segment import Segment
from graphshard.runtime.timeline import Label, Timeline
from graphshard.runtime.values import DTYPES, Array, Value, to_host

Nodes = Sequence[onnx.NodeProto]


class Step(Protocol):
    reads: list[str]
    writes: list[str]
    required: bool  # runs even if nothing reads its results
    label: Label

    def run(self, values: dict[str, Value]) -> None: ...


class Plan(NamedTuple):
    """The steps that a run takes, each with the values to free after it, and what they need."""

    steps: list[tuple[Step, list[str]]]
    needs: frozenset[str]
    turn: int  # the number of steps before a pipeline's backward pass
    timeline: Timeline

    def run(self, values: dict[str, Value], start: int = 0, stop: int | None = None) -> None:
        recording = self.timeline.recording
        for step, spent in self.steps[start:stop]:
            began = time.time_ns() if recording else 0
            step.run(values)
            if recording:
                self.timeline.add(step.label, began, [values[name] for name in step.writes])
            for name in spent:
                del values[name]


class Program:
    def __init__(self, scope: Scope, parts: Iterable[Nodes], exposed: Iterable[str]) -> None:
        """No segment spans two `parts`. A run may ask for any of the `exposed` values."""
        self._timeline = scope.rank.timeline
        pieces = [piece for part in parts for piece in _cut(part)]
        exposed = set(exposed)
        readers = Counter(itertools.chain(exposed, *map(reads, pieces)))
        # A segment's result has memory of its own, so its only reader may write over it.
        fresh = writes(node for piece in pieces if not ops.communicates(piece[0]) for node in piece)
        spent = {name for name in fresh if readers[name] == 1}
        self.steps = [_step(scope, piece, readers, spent) for piece in pieces]
        self._backward = {s for s, p in zip(self.steps, pieces, strict=True) if _is_backward(p[0])}
        outside_segments = exposed.union(*(step.reads for step in self.steps))
        self.constants = {
            name: scope.load(scope.constants[name])
            for name in outside_segments & scope.constants.keys()
        }

    def plan(self, wanted: Iterable[str], given: frozenset[str] = frozenset()) -> Plan:
        """Leaves out the steps whose results are `given` or not needed."""
        live = set(wanted)
        steps = []
        for step in reversed(self.steps):
            if step.required or any(name in live and name not in given for name in step.writes):
                touched = dict.fromkeys([*step.reads, *step.writes])
                steps.append((step, [name for name in touched if name not in live]))
                live.difference_update(step.writes)
                live.update(step.reads)
        turn = sum(step not in self._backward for step, _ in steps)
        return Plan(steps[::-1], frozenset(live - self.constants.keys()), turn, self._timeline)


def _cut(nodes: Nodes) -> Iterator[Nodes]:
    runs = itertools.groupby(nodes, lambda node: (ops.communicates(node), _is_backward(node)))
    for (communicating, _), run in runs:
        if communicating:
            yield from ([node] for node in run)
        else:
            yield list(run)


def _is_backward(node: onnx.NodeProto) -> bool:
    return ops.BACKWARD in ops.metadata(node)


def _step(scope: Scope, nodes: Nodes, wanted: Container[str], spent: Container[str]) -> Step:
    node = nodes[0]
    if not ops.communicates(node):
        return Segment(scope, nodes, wanted)
    if node.domain == ops.DOMAIN:
        message = _MESSAGES.get(node.op_type)
        return message(scope, node) if message else Collective(scope, node, spent)
    if node.op_type not in _CONTROL_FLOW:
        raise InputError(f"collectives may stand in If and Loop, but not in {node.op_type}")
    return _CONTROL_FLOW[node.op_type](scope, node)


class Body:
    """A subgraph that holds collectives, as a function of its inputs and the values around it."""

    def __init__(self, scope: Scope, node: onnx.NodeProto, attribute: str) -> None:
        self.graph: onnx.GraphProto = onnx.helper.get_node_attr_value(node, attribute)
        self._inputs = [info.name for info in self.graph.input]
        self._outputs = [info.name for info in self.graph.output]
        self.program = Program(scope, [scope.take_constants(self.graph)], self._outputs)
        self._plan = self.program.plan(self._outputs)
        self.captures = sorted(self._plan.needs.difference(self._inputs))
        self.required = any(step.required for step in self.program.steps)

    def __call__(self, outer: dict[str, Value], *arguments: Value) -> list[Value]:
        values = self.program.constants | {name: outer[name] for name in self.captures}
        values.update(zip(self._inputs, arguments, strict=True))
        self._plan.run(values)
        return [values[name] for name in self._outputs]


class _ControlFlow:
    def __init__(self, node: onnx.NodeProto, *bodies: Body) -> None:
        self.bodies = bodies
        self.label = Label("control flow", node.op_type, {"node": node.name})
        self._inputs, self._outputs = list(node.input), list(node.output)
        captures = (name for body in bodies for name in body.captures)
        self.reads = [name for name in (*node.input, *captures) if name]
        self.writes = [name for name in node.output if name]
        self.required = any(body.required for body in bodies)

    def _store(self, values: dict[str, Value], results: Iterable[Value]) -> None:
        values.update(pair for pair in zip(self._outputs, results, strict=False) if pair[0])


class If(_ControlFlow):
    def __init__(self, scope: Scope, node: onnx.NodeProto) -> None:
        super().__init__(node, Body(scope, node, "else_branch"), Body(scope, node, "then_branch"))

    def run(self, values: dict[str, Value]) -> None:
        self._store(values, self.bodies[to_host(values[self._inputs[0]]).item()](values))


class Loop(_ControlFlow):
    def __init__(self, scope: Scope, node: onnx.NodeProto) -> None:
        graph = onnx.helper.get_node_attr_value(node, "body")
        # Exporters declare the trip number and the condition as scalars or as vectors of one.
        self._shapes = [(1,) * len(info.type.tensor_type.shape.dim) for info in graph.input[:2]]
        for info in graph.input[2:]:
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")  # may change from trip to trip
        super().__init__(node, Body(scope, node, "body"))

    def run(self, values: dict[str, Value]) -> None:
        (body,) = self.bodies
        limit, condition, *carried = (values[name] if name else None for name in self._inputs)
        trips = itertools.count() if limit is None else range(to_host(limit).item())
        scanned = body.graph.output[1 + len(carried) :]
        rows: list[list[Array]] = [[] for _ in scanned]
        for trip in trips:
            if condition is not None and not to_host(condition).item():
                break
            number, going = np.full(self._shapes[0], trip, np.int64), np.ones(self._shapes[1], bool)
            condition, *results = body(values, number, going, *carried)
            for row, result in zip(rows, results[len(carried) :], strict=True):
                row.append(to_host(result))
            carried = results[: len(carried)]
        self._store(values, [*carried, *map(_stack, rows, scanned)])


def _stack(rows: list[Array], info: onnx.ValueInfoProto) -> Array:
    kind = info.type.tensor_type
    if not rows:
        return np.empty((0, *(dim.dim_value for dim in kind.shape.dim)), DTYPES[kind.elem_type])
    return np.stack(rows)


_MESSAGES: dict[str, type[Send | Recv]] = {ops.SEND: Send, ops.RECV: Recv}
_CONTROL_FLOW: dict[str, type[If | Loop]] = {"If": If, "Loop": Loop}
