"""The op shardings of a graph, in the order in which their results are made."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from graphshard.graph.facts import is_arithmetic, shape_of, subgraphs
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.program import Program
from graphshard.rules.labels import Dim
from graphshard.rules.op_sharding import OpSharding, Slot, slots_of
from graphshard.rules.rule import RULES, Rule

_WHOLE = Rule([], [])


def bind_rules(program: Program) -> list[OpSharding]:
    origins = program.symbols.origins
    # A size that is read from a result cannot also shape that result's shards.
    measured = {o.value for name, o in origins.items() if name in map(str, shape_of(o.value) or ())}
    op_shardings = list(_bind_graph(program.graph, measured, skipped=set()))
    read = set(origins.values())
    for sharding in op_shardings:
        for port in sharding.results:
            for dim, labels in enumerate(port.dims):
                if (port.value, dim) in read:
                    sharding.keep_whole(labels, "that size is known only at run time")
    return op_shardings


def _bind_graph(
    graph: ir.Graph, measured: set[ir.Value], skipped: set[ir.Node]
) -> Iterator[OpSharding]:
    for node in graph:
        if is_arithmetic(node) or node in skipped:
            continue
        if op_name(node) == "If":
            yield from _bind_if(node, measured)
        elif op_name(node) == "Loop":
            yield from _bind_loop(node, measured)
        elif any(subgraphs(node)):
            yield _bind_opaque(node)
        else:
            yield _bind_node(node, measured)


def _bind_node(node: ir.Node, measured: set[ir.Value]) -> OpSharding:
    try:
        if op_name(node) not in RULES:
            raise NoRule(f"{op_name(node)} has no rule")
        rule = RULES[op_name(node)](Op(node))
        if (rule.local or rule.fragile) and measured.intersection(node.outputs):
            raise NoRule("the shape of its result is known only at run time")
    except NoRule as reason:
        return OpSharding(node, _WHOLE, slots_of(node), node.outputs, str(reason))
    return OpSharding(node, rule, slots_of(node), node.outputs)


def _bind_opaque(node: ir.Node) -> OpSharding:
    """A node whose subgraphs specs do not enter: all that it reads from outside is whole."""
    graphs = [graph for body in subgraphs(node) for graph in (body, *body.subgraphs())]
    inner = [n for graph in graphs for n in graph if not is_arithmetic(n)]
    captured = [s for n in inner for s in slots_of(n) if s and s.value.graph not in graphs]
    reason = f"{op_name(node)} has no rule"
    return OpSharding(node, _WHOLE, [*slots_of(node), *captured], node.outputs, reason)


def _ends(graph: ir.Graph) -> list[Slot]:
    """Each output of a canonical subgraph is made by an Identity of its own."""
    return [Slot(node, 0) for value in graph.outputs if (node := value.producer())]


def _bind_body(graph: ir.Graph, measured: set[ir.Value]) -> Iterator[OpSharding]:
    return _bind_graph(graph, measured, {end.node for end in _ends(graph)})


def _tie(
    node: ir.Node, slots: Sequence[Slot], results: Sequence[ir.Value], stacked: int = 0
) -> OpSharding:
    """Values that stand for one another across the border of a subgraph."""
    shapes = [shape_of(slot.value) for slot in slots]
    shapes += [(shape := shape_of(value)) and shape[stacked:] for value in results]
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes) or len(set(map(len, known))) > 1:
        return OpSharding(node, _WHOLE, slots, results, f"the rank of {results[0].name!r} varies")
    columns = enumerate(zip(*known, strict=True))
    labels: list[Dim] = [dim if len(set(sizes)) == 1 else None for dim, sizes in columns]
    rule = Rule([labels] * len(slots), [[None] * stacked + labels] * len(results))
    return OpSharding(node, rule, slots, results)


def _bind_if(node: ir.Node, measured: set[ir.Value]) -> Iterator[OpSharding]:
    yield OpSharding(node, _WHOLE, slots_of(node), [])
    for branch in subgraphs(node):
        yield from _bind_body(branch, measured)
    for result, *ends in zip(node.outputs, *map(_ends, subgraphs(node)), strict=True):
        yield _tie(node, ends, [result])


def _bind_loop(node: ir.Node, measured: set[ir.Value]) -> Iterator[OpSharding]:
    (body,) = subgraphs(node)
    going, *ends = _ends(body)
    carried = len(node.inputs) - 2
    for at in range(carried):
        yield _tie(node, [Slot(node, at + 2), ends[at]], [node.outputs[at], body.inputs[at + 2]])
    yield from _bind_body(body, measured)
    yield OpSharding(node, _WHOLE, [*slots_of(node)[:2], going], [])
    for end, result in zip(ends[carried:], node.outputs[carried:], strict=False):
        yield _tie(node, [end], [result], stacked=1)
