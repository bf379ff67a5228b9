"""Runs one SPMD graph on one rank."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import onnx

from graphshard.format import ops
from graphshard.format.manifest import Boundary
from graphshard.format.weights import StoredShard
from graphshard.runtime.comm.channel import routes
from graphshard.runtime.comm.collectives import axes_of
from graphshard.runtime.comm.transport import StalledError
from graphshard.runtime.execute.program import Nodes, Plan, Program
from graphshard.runtime.execute.scope import Scope, reads, writes
from graphshard.runtime.execute.sizes import Shapes, Sizes
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Value, shape_of

_CACHED_PLANS = 32


class Halfway(NamedTuple):
    """A run that has all but its backward pass behind it."""

    values: dict[str, Value]
    plan: Plan
    wanted: Sequence[str]

    def finish(self) -> list[Value]:
        self.plan.run(self.values, start=self.plan.turn)
        return [self.values[name] for name in self.wanted]


class Executor:
    """Every rank builds an executor for its own graph, and all make the same calls of `run`."""

    def __init__(
        self,
        rank: Rank,
        model: onnx.ModelProto,
        graph: onnx.GraphProto,
        stored: Sequence[StoredShard] = (),
        folder: Path = Path(),
        inputs: Sequence[Boundary] = (),
        outputs: Sequence[Boundary] = (),
    ) -> None:
        """Takes over `graph`, as `specialize` gave it from that of `model`.

        The graph inputs that are `stored` in `folder` become constants. A run may give the shards
        of `inputs`, and ask for the shards and shapes of `outputs`, in place of the whole values.
        """
        self._rank = rank
        # All ranks make a group together, so each needs to know of the other stages' too.
        nodes = list(ops.walk(model.graph.node))
        self._axes = dict.fromkeys(
            axes_of(n) for n in nodes if n.op_type in ops.COLLECTIVES and n.domain == ops.DOMAIN
        )
        self._routes = routes(model.graph)
        self._outputs = [info.name for info in graph.output]
        self._shards = frozenset(b.shard for b in inputs if b.shard and b.shard != b.name)
        exposed = {*self._outputs, *(name for b in outputs for name in (b.shard, b.shape) if name)}

        scope = Scope(rank, model, graph, stored, folder)
        nodes = scope.take_constants(graph)
        fed = {info.name for info in graph.input} - scope.constants.keys()
        self._defaults = {t.name: scope.load(t) for t in graph.initializer if t.name in fed}
        self._sizes = Sizes(scope, nodes, fed, exposed)
        early = {*scope.constants, *self._sizes.names}
        parts = _set_boundaries_apart(self._sizes.other_nodes, inputs, outputs, early)
        self.program = Program(scope, parts, exposed)
        self._plan = lru_cache(_CACHED_PLANS)(self.program.plan)

    def connect(self) -> None:
        """Make the groups that a run needs. Each run does so; all ranks must, together."""
        for axes in self._axes:
            self._rank.group(axes)
        for route in self._routes:
            self._rank.among(route)

    def flush(self) -> None:
        """Wait for what runs have sent to other stages. Until then, their feeds must not change."""
        for route in self._routes:
            try:
                self._rank.among(route).flush()
            except StalledError as error:
                raise StalledError(f"a Send to stage {route[1]} {error}") from None

    def needs(self, given: Collection[str], wanted: Sequence[str]) -> frozenset[str]:
        """The values that a run reads when it is `given` these inputs and shards."""
        return self._plan(tuple(wanted), self._shards.intersection(given)).needs

    def run(
        self,
        feeds: Mapping[str, Value],
        wanted: Sequence[str] | None = None,
        shapes: Shapes | None = None,
    ) -> list[Value]:
        """The `wanted` values, or all outputs. `shapes` has those of inputs fed as shards.

        Only a Destination is written to. A result may be a feed or a constant itself, not a copy.
        """
        return self.begin(feeds, wanted, shapes).finish()

    def begin(
        self,
        feeds: Mapping[str, Value],
        wanted: Sequence[str] | None = None,
        shapes: Shapes | None = None,
    ) -> Halfway:
        """As `run`, but stops where a pipeline's training program turns back."""
        wanted = tuple(self._outputs if wanted is None else wanted)
        self.connect()
        values = {**self._defaults, **self.program.constants, **feeds}
        measured = {name: shape_of(values[name]) for name in self._sizes.measured if name in values}
        values |= self._sizes({**measured, **(shapes or {})})
        plan = self._plan(wanted, self._shards.intersection(feeds))
        plan.run(values, stop=plan.turn)
        return Halfway(values, plan, wanted)


def _set_boundaries_apart(
    nodes: Nodes, inputs: Sequence[Boundary], outputs: Sequence[Boundary], early: set[str]
) -> Iterator[Nodes]:
    """Each input's scatter, the model, and each output's gather, so that runs can skip those."""
    producers = {name: node for node in nodes for name in writes([node])}
    readers = Counter(name for node in nodes for name in reads([node]))
    moved: set[int] = set()

    def chain(first: str | None, last: str | None) -> list[onnx.NodeProto]:
        found = []
        while last != first:
            node = producers.get(last or "")
            if node is None or not node.input or id(node) in moved:
                return []
            found.append(node)
            last = node.input[0]
        return found[::-1]

    gathers = []
    for boundary in inputs:
        scatter = chain(boundary.name, boundary.shard)
        if all(name == boundary.name or name in early for name in reads(scatter)):
            moved.update(map(id, scatter))
            yield scatter
    for boundary in outputs:
        gather = chain(boundary.shard, boundary.name)
        own = Counter(name for node in gather for name in reads([node]))
        if all(readers[name] == own[name] for name in writes(gather)):
            moved.update(map(id, gather))
            gathers.append(gather)
    yield [node for node in nodes if id(node) not in moved]
    yield from gathers
