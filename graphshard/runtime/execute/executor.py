"""Runs a rank's program: as one onnxruntime session, wherever one can serve.

A program is cut into segments at a pipeline's Send and Recv, which carry values of any type, where
its backward pass begins, and before each block that is recomputed. On an accelerator it is cut at
collectives too, so that the transport gets them in the device's memory.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from graphshard.format import ops
from graphshard.format.manifest import Manifest
from graphshard.lowering.calls import TOKEN
from graphshard.lowering.dataflow import reads
from graphshard.lowering.program import RankProgram, lower
from graphshard.runtime.comm.errors import StalledError
from graphshard.runtime.execute.calls import Calls
from graphshard.runtime.execute.communication import Collective, Recv, Send
from graphshard.runtime.execute.segment import Buffers, Scope, Segment, unmet
from graphshard.runtime.execute.stored import load_constant, locate_weights
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Value, read_only, shape_of

Shapes = Mapping[str, tuple[int, ...]]
Step = Segment | Collective | Send | Recv
_CACHED_SHAPES = 256


class Halfway(NamedTuple):
    """A run that has all but its backward pass behind it."""

    executor: "Executor"
    values: dict[str, Value]

    def finish(self) -> dict[str, Value]:
        """The program's outputs."""
        self.executor._advance(self.values, backward=True)
        return self.values


class Executor:
    """All ranks make theirs together, and make the same calls of `run`."""

    @classmethod
    def of(cls, rank: Rank, model: onnx.ModelProto, entropy: int = 0) -> "Executor":
        """For an SPMD graph that is fed all it reads, and has no manifest."""
        manifest, accelerated = Manifest(rank.mesh), rank.engine.accelerated
        return cls(
            rank, lower(model, manifest, rank.number, entropy=entropy, accelerated=accelerated)
        )

    def __init__(self, rank: Rank, program: RankProgram, folder: Path = Path()) -> None:
        """Takes over `program`, whose weights lie in `folder`."""
        self._rank, self.program, graph = rank, program, program.model.graph
        for axes in program.groups:
            rank.group(axes)
        self._routes = {target: rank.among(target) for target in program.routes}
        model = program.model
        self._header = onnx.ModelProto(
            ir_version=model.ir_version,
            opset_import=[entry for entry in model.opset_import if entry.domain != ops.DOMAIN],
            functions=model.functions,
            graph=onnx.GraphProto(name=graph.name or "program"),
        )
        self._calls = Calls(rank, program.calls, self._header)
        self._folder = locate_weights(graph, folder)
        scope = Scope(rank, self._header, graph, self._calls, self._folder)
        self.inputs = {info.name for info in graph.input}
        self.outputs = {info.name for info in graph.output}

        pieces = list(_cut(graph.node))
        wanted = self.outputs.union(*map(reads, pieces))
        self.steps = [_step(scope, piece, wanted) for piece in pieces]
        self._turn = sum(not ops.is_backward(piece[0]) for piece in pieces)
        self._spent = _spent(self.steps, self.outputs)
        outside = self.outputs.union(*(s.reads for s in self.steps if not isinstance(s, Segment)))
        self._read_on_device = {name for step in self.steps for name in _on_device(scope, step)}
        load = partial(load_constant, rank.engine, self._header, folder=self._folder)
        self._constants = {
            name: self.place(name, load(scope.initializers[name]))
            for name in outside & scope.initializers.keys()
        }
        self._constants[TOKEN] = np.empty(0, np.int64)

        measures, equalities, checks = program.sizes
        locate_weights(checks, folder)
        self._checks = self.side_graph(checks)
        sides = (side for each in equalities for side in (each.left, each.right))
        self._measured = list(dict.fromkeys(m.source for m in (*measures.values(), *sides)))
        self._cached_sizes = lru_cache(_CACHED_SHAPES)(self._sizes)

    def side_graph(self, graph: onnx.GraphProto) -> Segment | None:
        """A small graph on the host, which neither communicates nor draws."""
        scope = Scope(self._rank, self._header, graph, self._calls, self._folder)
        outputs = {info.name for info in graph.output}
        return Segment(scope, graph.node, outputs, on_host=True) if graph.node else None

    def place(self, name: str, value: Value) -> Value:
        """A value that many runs read as `name`, in the memory where they read it."""
        moves = name in self._read_on_device and isinstance(value, np.ndarray)
        return self._rank.engine.provider.upload(value) if moves else value

    def sizes(self, shapes: Shapes) -> dict[str, Value]:
        """The feeds that tell the program its whole inputs' `shapes`, once those are checked."""
        return self._cached_sizes(*map(shapes.__getitem__, self._measured))

    def run(self, feeds: Mapping[str, Value], buffers: Buffers | None = None) -> dict[str, Value]:
        """The outputs, but for those in `buffers`. `feeds` include the `sizes`.

        Only `buffers` are written to. An output may be a feed or a constant itself, not a copy.
        """
        values = {**self._constants, **feeds}
        self._advance(values, backward=False, buffers=buffers)
        return values

    def begin(self, feeds: Mapping[str, Value]) -> Halfway:
        """Run on whole inputs, as far as where a pipeline's training program turns back."""
        shapes = {name: shape_of(feeds[name]) for name in self._measured}
        return Halfway(self, self.run({**feeds, **self.sizes(shapes)}))

    def compute(self, feeds: Mapping[str, Value]) -> list[Value]:
        """The outputs in their order, from whole inputs."""
        values = self.begin(feeds).finish()
        return [values[info.name] for info in self.program.model.graph.output]

    def flush(self) -> None:
        """Wait for what runs have sent to other stages. Until then, their feeds must not change."""
        for (_, target), group in self._routes.items():
            try:
                group.flush()
            except StalledError as error:
                raise StalledError(f"a Send to stage {target} {error}") from None

    def _advance(
        self, values: dict[str, Value], *, backward: bool, buffers: Buffers | None = None
    ) -> None:
        self._calls.prepare()
        self._rank.timeline.lap(None)
        try:
            for at in range(self._turn, len(self.steps)) if backward else range(self._turn):
                if isinstance(step := self.steps[at], Segment):
                    step.run(values, buffers)
                else:
                    step.run(values)
                for name in self._spent[at]:
                    values.pop(name, None)
        except BaseException:
            # A collective that was cut off goes on at the reset, and may read these until then.
            self._rank.undo.append(lambda: (values, buffers))
            raise

    def _sizes(self, *shapes: tuple[int, ...]) -> dict[str, Value]:
        measures, equalities, _ = self.program.sizes
        by_input = dict(zip(self._measured, shapes, strict=True))
        for left, right, requirement in equalities:
            if by_input[left.source][left.span] != by_input[right.source][right.span]:
                raise unmet(requirement)
        sizes = {name: read_only(each(by_input[each.source])) for name, each in measures.items()}
        if self._checks:
            self._checks.run(dict(sizes))
        return sizes


def _cut(nodes: Sequence[onnx.NodeProto]) -> Iterator[Sequence[onnx.NodeProto]]:
    runs = itertools.groupby(nodes, lambda node: (node.domain == ops.DOMAIN, ops.segment_of(node)))
    for (apart, _), run in runs:
        yield from ([node] for node in run) if apart else [list(run)]


def _step(scope: Scope, nodes: Sequence[onnx.NodeProto], wanted: set[str]) -> Step:
    node, infos = nodes[0], scope.infos
    if node.domain != ops.DOMAIN:
        return Segment(scope, nodes, wanted)
    if node.op_type == ops.SEND:
        return Send(scope.rank, node)
    if node.op_type == ops.RECV:
        return Recv(scope.rank, node, infos[node.output[0]].type)
    for source, result in zip(node.input, node.output, strict=False):
        if source in infos and result not in infos:
            code = infos[source].type.tensor_type.elem_type
            infos[result] = onnx.helper.make_tensor_value_info(result, code, None)
    return Collective(scope.rank, node, scope.on_device(node.output[0]))


def _on_device(scope: Scope, step: Step) -> list[str]:
    """What a step reads in an accelerator's memory."""
    if isinstance(step, Segment):
        return [name for name in step.reads if scope.on_device(name)]
    if isinstance(step, Collective) and (info := scope.infos.get(step.writes[0])):
        data = step.reads[: len(step.writes)]
        return data if step.works_on_device(info.type.tensor_type.elem_type) else []
    return []


def _spent(steps: Sequence[Step], outputs: set[str]) -> list[list[str]]:
    """The values to free after each step."""
    live, spent = set(outputs), []
    for step in reversed(steps):
        spent.append([name for name in (*step.reads, *step.writes) if name not in live])
        live.update(step.reads)
    return spent[::-1]
