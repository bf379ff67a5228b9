"""The stages that a plan's `[stage]` table, or the model's annotations, give the nodes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphshard.analysis.trunk import Trunk, nested, readers_by_value, sources
from graphshard.errors import InputError
from graphshard.graph.facts import is_arithmetic
from graphshard.plan.names import Names
from graphshard.plan.syntax import StageEntry

ALL = -1


class _Pin(NamedTuple):
    stage: int
    entry: StageEntry


class StageTable:
    def __init__(self, trunk: Trunk, names: Names, entries: Sequence[StageEntry]) -> None:
        self._trunk, self._names = trunk, names
        self._owners = {inner: node for node in trunk.graph for inner in nested(node)}
        self._readers = readers_by_value(trunk.graph)
        #: The weights that every stage is to hold.
        self.everywhere: set[ir.Value] = set()
        self._pins: dict[ir.Node, _Pin] = {}
        matches = [(entry, *self._nodes(entry)) for entry in entries]
        # An exact name outranks the rest, and then whatever names fewer nodes.
        for entry, _, nodes in sorted(matches, key=lambda m: (m[1], -len(m[2]))):
            pin = _Pin(ALL if entry.stage is None else entry.stage, entry)
            self._pins |= dict.fromkeys(nodes, pin)

    @property
    def cuts(self) -> bool:
        """Whether it says where to cut, and not only what every stage has."""
        return any(pin.stage != ALL for pin in self._pins.values())

    def in_order(self) -> dict[ir.Node, int]:
        """Each named node on the stage of the last one before it that an entry places."""
        found, current = {}, 0
        for node in self._trunk.nodes:
            if node in self._pins and self._pins[node].stage != ALL:
                current = self._pins[node].stage
            if node in self._trunk.named:
                found[node] = current
        return found

    def stages(self, preferred: Mapping[ir.Node, int]) -> dict[ir.Node, int]:
        """The entries' stages, and the `preferred` ones as far as nothing then flows backwards."""
        limits = self._limits()
        found = {node: pin.stage for node, pin in self._pins.items()}
        floors: dict[ir.Node, int] = {}
        for node in self._trunk.graph:
            floor = max((floors[source] for source in sources(node)), default=0)
            if node in preferred and node not in found:
                limit = limits[node].stage if node in limits else preferred[node]
                found[node] = max(floor, min(preferred[node], limit))
            floors[node] = max(floor, found.get(node, 0))
        return found

    def _limits(self) -> dict[ir.Node, _Pin]:
        """For each node, the earliest stage that needs its results, and the entry that says so."""
        limits: dict[ir.Node, _Pin] = {}
        for node in reversed(self._trunk.graph):
            limit = limits.get(node)
            if pin := self._pins.get(node):
                if limit and pin.stage > limit.stage:
                    raise InputError(
                        f"the stages would send backwards: {pin.entry} puts node {node.name!r} on "
                        f"stage {pin.stage}, but {limit.entry} needs its result on stage "
                        f"{limit.stage}; a stage can read only from earlier ones"
                    )
                limit = pin._replace(stage=max(pin.stage, 0))
            for source in sources(node):
                if limit and (source not in limits or limit.stage < limits[source].stage):
                    limits[source] = limit
        return limits

    def _nodes(self, entry: StageEntry) -> tuple[bool, set[ir.Node]]:
        """Whether the entry names nodes or values exactly, and the nodes that it places."""
        if entry.from_model:
            named = self._names.values(entry.name)
            self.everywhere.update(v for v in named if v.is_initializer() and entry.stage is None)
            made = (value.producer() for value in named)
            return True, {self._owners[node] for node in made if node and not is_arithmetic(node)}
        torch = self._names.torch
        names, exact = self._names.match(entry.name)
        own = [target.value for target in self._names.tensors(names)]
        own += [
            v for n in names for made in torch.nodes.get(n, ()) for v in self._names.values(made)
        ]
        modules = self._names.modules(names)
        inside = [
            v for m in modules for n in torch.modules[m].members for v in self._names.values(n)
        ]
        if entry.stage is None:
            held = (target.value for module in modules for target in self._names.parameters(module))
            self.everywhere.update(v for v in (*own, *held) if v.is_initializer())
        nodes = {self._owners[node] for value in own + inside if (node := value.producer())}
        exact = exact and not modules
        # A mask or a size that happens to lie in a module is still made wherever it is needed.
        nodes = {n for n in nodes if not is_arithmetic(n) and (exact or n not in self._trunk.light)}
        if entry.stage is not None:
            nodes |= self._users([value for value in own if value.producer() is None])
        return exact, nodes

    def _users(self, values: list[ir.Value]) -> set[ir.Node]:
        """The first nodes, past any light ones, that read these weights or inputs."""
        seen: set[ir.Node] = set()
        while values:
            for node in self._readers[values.pop()]:
                if node not in seen and not is_arithmetic(node):
                    seen.add(node)
                    values += node.outputs if node in self._trunk.light else ()
        return {node for node in seen if node in self._trunk.sources}
