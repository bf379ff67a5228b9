"""What takes a rank's time: flops, bytes of memory, nodes and collectives."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import onnx

from graphshard.format import ops
from graphshard.planner.cluster import Cluster
from graphshard.planner.costs import Costs
from graphshard.planner.ranks import ByRank, same

_FREE = ops.VIEWS | {"Shape", "Size"}
# They read no more than they write.
_PICKS = {ops.SCATTER, "Slice", "EmbedLayerNormalization"}
_PICKS |= {"Gather", "GatherBlockQuantized", "GatherElements", "GatherND"}
Kind = tuple[str, tuple[str, ...]]  # an op, and its mesh axes


class Work:
    """Amounts have a column for each mesh that is priced."""

    def __init__(self) -> None:
        self.flops = self.traffic = same(0)
        self.nodes = 0
        self.messages: Counter[Kind] = Counter()
        self.sent: defaultdict[Kind, ByRank] = defaultdict(lambda: same(0))

    @classmethod
    def of(cls, graph: onnx.GraphProto, costs: Costs) -> "Work":
        work = cls()
        work.flops = costs.flops(graph)
        work._add(graph, costs)
        return work

    def computing(self, cluster: Cluster, column: int = 0) -> float:
        flops, traffic = at(self.flops, column), at(self.traffic, column)
        return cluster.rank.seconds(flops, traffic, self.nodes)

    def communicating(self, cluster: Cluster, mesh: Mapping[str, int], column: int = 0) -> float:
        return sum(
            cluster.seconds(op, mesh, axes, at(size, column), self.messages[op, axes])
            for (op, axes), size in self.sent.items()
        )

    def _add(self, graph: onnx.GraphProto, costs: Costs) -> None:
        for node in graph.node:
            if bodies := costs.bodies(node):
                self._add(max(bodies, key=lambda body: costs.flops(body)[0]), costs)
            elif node.domain == ops.DOMAIN and node.op_type != ops.SCATTER:
                axes = onnx.helper.get_node_attr_value(node, "axes")
                kind = node.op_type, tuple(axis.decode() for axis in axes)
                self.messages[kind] += 1
                self.sent[kind] = self.sent[kind] + costs.total(node.input[: len(node.output)])
            elif node.op_type not in _FREE:
                read = node.output if node.op_type in _PICKS else node.input
                self.traffic = self.traffic + costs.total([*read, *node.output])
                self.nodes += 1


def at(amounts: ByRank, column: int) -> int:
    number: int = amounts[column % len(amounts)]
    return number
