"""Fix the one order in which all ranks run the nodes, with collectives side by side.

    k = AllGather (k_shard)                    k = AllGather (k_shard)
    s = MatMul (q, k)                    →     v = AllGather (v_shard)
    v = AllGather (v_shard)                    s = MatMul (q, k)

Size arithmetic comes first. Other nodes keep their order, so memory peaks as in the original. A
collective waits until its result is needed, and then all others that are ready go with it. A
weight is gathered only for the node that needs it.
"""

from collections import Counter, defaultdict

import onnx_ir as ir

from graphshard.format import ops
from graphshard.graph.facts import is_arithmetic, reads
from graphshard.passes.context import GraphState, Pass


class Schedule(Pass):
    name = "schedule"
    requires, ensures = GraphState.LOCAL, GraphState.SCHEDULED

    def run(self) -> None:
        self.graph.sort()
        for graph in list(self.program.graphs()):
            order = _Order(graph).nodes
            graph.remove(order)
            graph.extend(order)


class _Order:
    def __init__(self, graph: ir.Graph) -> None:
        self._done: dict[ir.Node, None] = {}
        self._before = {node: _predecessors(node) for node in graph}
        self._after: defaultdict[ir.Node, list[ir.Node]] = defaultdict(list)
        self._waiting = Counter({node: len(before) for node, before in self._before.items()})
        self._ready: list[ir.Node] = []
        self._activations: set[ir.Node] = set()
        for node, before in self._before.items():
            for earlier in before:
                self._after[earlier].append(node)
            fed = any(v.producer() is None and not v.is_initializer() for v in reads(node))
            if not is_arithmetic(node) and (fed or self._activations.intersection(before)):
                self._activations.add(node)

        for node in graph:
            if is_arithmetic(node) and not self._waiting[node]:
                self._emit(node)
        for node in graph:
            if not _moves_data(node):
                self._need(node)
        for node in graph:
            self._need(node)

    @property
    def nodes(self) -> list[ir.Node]:
        return list(self._done)

    def _need(self, node: ir.Node) -> None:
        if node in self._done:
            return
        if missing := [earlier for earlier in self._before[node] if earlier not in self._done]:
            for earlier in missing:
                self._need(earlier)
            while self._ready:
                self._emit(self._ready.pop(0))
        self._emit(node)

    def _emit(self, node: ir.Node) -> None:
        if node in self._done:
            return
        self._done[node] = None
        for later in self._after[node]:
            self._waiting[later] -= 1
            if not self._waiting[later] and _moves_data(later) and later in self._activations:
                self._ready.append(later)


def _predecessors(node: ir.Node) -> list[ir.Node]:
    producers = dict.fromkeys(value.producer() for value in reads(node))
    return [other for other in producers if other is not None and other.graph is node.graph]


def _moves_data(node: ir.Node) -> bool:
    return node.domain == ops.DOMAIN and node.op_type != ops.SCATTER
