"""The nodes that a pipeline cut tells apart, in the order in which it meets them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from graphshard.graph.facts import is_arithmetic, is_floating, reads, subgraphs
from graphshard.graph.publish import is_large
from graphshard.rules.op_sharding import OpSharding


def operands(node: ir.Node) -> list[ir.Value]:
    """What a node of the main graph, or any node inside it, reads from the main graph."""
    return [value for value in dict.fromkeys(reads(node)) if value.graph is node.graph]


def sources(node: ir.Node) -> list[ir.Node]:
    return list(dict.fromkeys(filter(None, (value.producer() for value in operands(node)))))


def readers_by_value(graph: ir.Graph) -> defaultdict[ir.Value, list[ir.Node]]:
    readers = defaultdict(list)
    for node in graph:
        for value in operands(node):
            readers[value].append(node)
    return readers


def nested(node: ir.Node) -> Iterator[ir.Node]:
    """The node, and all inside it."""
    yield node
    for graph in subgraphs(node):
        yield from graph.all_nodes()


class Trunk:
    """Sorts the model's nodes, which are those with `op_shardings`, into three kinds.

    A *light* node can be made again wherever it is needed: it computes sizes or a mask, or
    rearranges a weight. The others are `nodes`. Of those, one that the model itself names is
    `named`; the rest were made by passes, and go with the node that reads them.
    """

    def __init__(
        self,
        graph: ir.Graph,
        op_shardings: Sequence[OpSharding],
        names: Collection[str],
        draws: set[ir.Node],
    ) -> None:
        self.graph = graph
        owners = {inner: node for node in graph for inner in nested(node)}
        self.op_shardings: defaultdict[ir.Node, list[OpSharding]] = defaultdict(list)
        for sharding in op_shardings:
            self.op_shardings[owners[sharding.node]].append(sharding)
        self.light = self._find_light({owners[node] for node in draws})
        self.sources = {
            node: [source for source in sources(node) if source not in self.light]
            for node in graph
            if node not in self.light and (node in self.op_shardings or is_arithmetic(node))
        }
        for node, before in self.sources.items():
            self.sources[node] = [source for source in before if source in self.sources]
        self.nodes = self._in_order()
        self.named = {
            node
            for node in self.nodes
            if not is_arithmetic(node) and any(v.name and v.name in names for v in node.outputs)
        }

    def _find_light(self, draws: set[ir.Node]) -> set[ir.Node]:
        fixed = set(self.graph.initializers.values())
        cheap = fixed | {value for value in self.graph.inputs if not is_floating(value)}
        light = set()
        large = set(filter(is_large, fixed))
        for node in self.graph:
            read, op_shardings = operands(node), self.op_shardings.get(node, [])
            if is_arithmetic(node):
                is_light = all(value in cheap or value.is_graph_input() for value in read)
            else:
                costly = any(sharding.rule.flops or sharding.reason for sharding in op_shardings)
                looks_up = not large.isdisjoint(read) and not fixed.issuperset(read)
                barred = costly or looks_up or node in draws or any(subgraphs(node))
                is_light = not barred and cheap.issuperset(read)
            if is_light:
                light.add(node)
                cheap.update(node.outputs)
                if is_arithmetic(node) or fixed.issuperset(read):
                    fixed.update(node.outputs)
                if not is_arithmetic(node) and not large.isdisjoint(read):
                    large.update(node.outputs)
        return light

    def _in_order(self) -> list[ir.Node]:
        """The longest path, with each branch just before it joins or just after it leaves."""
        depths: dict[ir.Node, int] = {}
        for node, before in self.sources.items():
            depths[node] = 1 + max(map(depths.__getitem__, before), default=0)
        places: dict[ir.Node, int] = {}
        stack = [(max(depths, key=depths.__getitem__), False)] if depths else []
        while stack:
            node, ready = stack.pop()
            if ready:
                places.setdefault(node, len(places))
            elif node not in places:
                stack.append((node, True))
                stack += [(n, False) for n in sorted(self.sources[node], key=depths.__getitem__)]
        for node, before in self.sources.items():
            places.setdefault(node, max(map(places.__getitem__, before), default=-1))
        return sorted(places, key=places.__getitem__)
