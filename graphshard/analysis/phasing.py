"""The phases of all nodes, from those that have been given one."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import onnx_ir as ir

from graphshard.analysis.trunk import sources
from graphshard.graph.facts import is_arithmetic
from graphshard.graph.phases import given_phases


class Phasing:
    """A node with no phase of its own runs in the first that needs it, or else after its operands.

    One that depends on no phase's results is `free`: it runs in every phase that needs it.
    """

    def __init__(self, nodes: Iterable[ir.Node], count: int, bound: Collection[ir.Node] = ()):
        """The `bound` nodes run only once, whatever they depend on."""
        self._sources = {node: sources(node) for node in nodes}
        self.phases = {node: set(given) for node in self._sources if (given := given_phases(node))}
        self.free: set[ir.Node] = set()
        for node, before in self._sources.items():
            if node not in self.phases and node not in bound and self.free.issuperset(before):
                self.free.add(node)
        self._follow_users()
        for node, before in self._sources.items():
            if node not in self.phases and node not in self.free:
                starts = (min(self.phases[source]) for source in before if source not in self.free)
                self.phases[node] = {max(starts, default=0)}
        self._spread_free_nodes(count)

    def _follow_users(self) -> None:
        needed: dict[ir.Node, int] = {}
        for node, before in reversed(self._sources.items()):
            if node in needed and node not in self.free:
                self.phases.setdefault(node, {needed[node]})
            for source in before if node in self.phases else ():
                first = min(self.phases[node])
                needed[source] = min(first, needed.get(source, first))

    def _spread_free_nodes(self, count: int) -> None:
        needed: defaultdict[ir.Node, set[int]] = defaultdict(set)
        for node, before in reversed(self._sources.items()):
            if node in self.free:
                # Every stage checks the sizes, before it works with them.
                unread = set(range(count)) if is_arithmetic(node) else {0}
                self.phases[node] = needed[node] or unread
            for source in before:
                needed[source] |= self.phases[node]
