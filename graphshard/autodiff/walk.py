"""The reverse walk: from the seeds back to the weights, one rule a node.

    y = Add (x, bias)            →     y         = Add (x, bias)
                                       bias/grad = ReduceSum (y/grad, [0])

Rules know nothing of broadcasting, types or values with several uses. The walk handles those.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphshard.autodiff import rules  # noqa: F401
from graphshard.autodiff.backward import (
    DEFINITIONS,
    GRADIENTS,
    Backward,
    BackwardBuilder,
    forward_of,
    gradient_terms,
    is_backward,
    known_shape,
)
from graphshard.autodiff.custom import custom_backwards, release_patterns
from graphshard.errors import InputError
from graphshard.graph.facts import is_floating, reads, subgraphs
from graphshard.graph.marks import Role, role_of
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.program import Program, remove_node
from graphshard.graph.quantized import holds_codes
from graphshard.sharding.size import Shape, Size

_FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True)
class Gradients:
    #: Each forward value that got a gradient, and that gradient, in the value's type and shape.
    #: That of a quantized activation is float32.
    #: Values may share one, but that of each value in `wrt` is the result of a node of its own.
    of: Mapping[ir.Value, ir.Value]


class NoGradient(InputError):
    #: The values that would have needed the missing gradients.
    blocked: Sequence[ir.Value] = ()


def differentiate(
    program: Program, seeds: Mapping[ir.Value, ir.Value], wrt: Sequence[ir.Value]
) -> Gradients:
    """Append the nodes that carry `seeds`, the gradients of some values, back to `wrt`.

    The program's sizes must be inferred and not yet folded. A value that no seed depends on gets
    no gradient. Raises NoGradient, naming every op on the way that has none.
    """
    program.graph.sort()
    forward = list(program.graph)
    walk = _Walk(program, program.graph, wrt)
    try:
        walk.run(forward, seeds)
    except NoRule as reason:
        raise InputError(f"no gradient can be found: {reason}") from None
    if walk.failures:
        error = NoGradient(_explain(walk.failures))
        error.blocked = walk.blocked(wrt)
        raise error
    found = {value: dy for value, dy in walk.gradients.items() if not _is_recomputed(value)}
    for value in filter(found.__contains__, wrt):
        found[value] = walk.builder(value).Identity(found[value])
    release_patterns(program.graph)
    _remove_unused(program.graph, set(found.values()))
    program.graph.sort()
    return Gradients(found)


def pull_back(
    program: Program, nodes: Sequence[ir.Node], y: ir.Value, dy: ir.Value, wrt: Iterable[ir.Value]
) -> Mapping[ir.Value, ir.Value]:
    """As `differentiate`, through a few nodes that are known to have gradients, in any subgraph."""
    assert y.graph is not None
    walk = _Walk(program, y.graph, wrt)
    walk.run(nodes, {y: dy})
    assert not walk.failures, _explain(walk.failures)
    return walk.gradients


class _Walk:
    def __init__(self, program: Program, graph: ir.Graph, wrt: Iterable[ir.Value]) -> None:
        self._program, self._graph = program, graph
        self._varying = set(filter(_may_vary, wrt))
        self._custom = custom_backwards(graph)
        self._origin: ir.Node | None = None
        self.gradients: dict[ir.Value, ir.Value] = {}
        # The nodes that have no gradient, by op and reason.
        self.failures: dict[tuple[str, str], list[ir.Node]] = {}

    def builder(self, value: ir.Value) -> BackwardBuilder:
        b = BackwardBuilder(self._program, self._graph, f"{value.name}/grad")
        b.origin = self._origin
        return b

    def run(self, nodes: Sequence[ir.Node], seeds: Mapping[ir.Value, ir.Value]) -> None:
        for node in nodes:
            if not self._varying.isdisjoint(self._sources(node)):
                self._varying.update(filter(_may_vary, node.outputs))
        for value, seed in seeds.items():
            self._accumulate(value, seed)
        for node in reversed(nodes):
            if any(value in self.gradients for value in node.outputs):
                self._origin = forward_of(node) or node
                try:
                    self._step(node)
                except NoRule as reason:
                    self._fail(node, str(reason))
                self._origin = forward_of(node)

    def blocked(self, wrt: Iterable[ir.Value]) -> list[ir.Value]:
        """Those of `wrt` that come before a node with no gradient."""
        failed = {node for nodes in self.failures.values() for node in nodes}
        before: set[ir.Value] = set()
        for node in reversed(self._graph):
            if node in failed or not before.isdisjoint(node.outputs):
                before.update(self._sources(node))
        return [value for value in wrt if value in before]

    def _sources(self, node: ir.Node) -> Iterable[ir.Value]:
        """The values that the gradient of a node's results goes on to."""
        if role_of(node) == Role.DETACH:
            return ()
        if custom := self._custom.get(node):
            return custom.inputs
        if op_name(node) == "CastLike":
            return filter(None, node.inputs[:1])
        return reads(node) if any(subgraphs(node)) else filter(None, node.inputs)

    def _step(self, node: ir.Node) -> None:
        for value in filter(None, (*node.inputs, *node.outputs)):
            self._program.inference.refresh(value)
        name, b = op_name(node), self.builder(node.outputs[0])
        if custom := self._custom.get(node):
            for x, dx in custom.gradients(b, self.gradients[node.outputs[0]]):
                self._accumulate(x, dx)
        elif rule := GRADIENTS.get(name):
            found = rule(Backward(node, b, self.gradients, self._varying))
            for operand, part in zip(node.inputs, found, strict=False):
                if operand is not None and part is not None:
                    self._accumulate(operand, part)
        elif define := DEFINITIONS.get(name):
            self._step_through(node, b, define(b, Op(node)))
        else:
            raise NoRule("")

    def _step_through(self, node: ir.Node, b: BackwardBuilder, results: Sequence[ir.Value]) -> None:
        if any(value in self.gradients for value in node.outputs[len(results) :]):
            raise NoRule("the loss depends on one of its optional results")
        # Each result gets a value of its own, since a definition may return an input.
        pairs = zip(node.outputs, results, strict=False)
        seeds = {b.Identity(new): dy for old, new in pairs if (dy := self.gradients.get(old))}
        self.run(b.nodes, seeds)

    def _accumulate(self, value: ir.Value, part: ir.Value) -> None:
        if value not in self._varying:
            return
        b = self.builder(value)
        dtype = _FLOAT if holds_codes(value) else value.dtype
        part = b.cast(_unbroadcast(b, part, known_shape(value)), dtype)
        if self._origin:
            gradient_terms(self._origin).setdefault(value, []).append(part)
        earlier = self.gradients.get(value)
        self.gradients[value] = part if earlier is None else b.Add(earlier, part)

    def _fail(self, node: ir.Node, reason: str) -> None:
        self.failures.setdefault((op_name(node), reason), []).append(node)
        # Any value of the right shape lets the walk go on to the next failure.
        for value in self._varying.intersection(self._sources(node)):
            stand_in = self.builder(value).Cast(value, to=_FLOAT) if holds_codes(value) else value
            self.gradients.setdefault(value, stand_in)


def _unbroadcast(b: BackwardBuilder, part: ir.Value, shape: Shape) -> ir.Value:
    """Sum `part` over the dimensions along which a value of `shape` was repeated."""
    wide = known_shape(part)
    added = len(wide) - len(shape)
    factors: list[Size] = list(wide[:added])
    repeats = list(range(added))
    for size, own in zip(wide[added:], shape, strict=True):
        if size != own:
            repeats.append(len(factors))
        # Only the run tells whether `own` is 1 or `size`. These factors are right for both.
        factors += [size] if size == own or own == 1 else [size // own, own]
    keeps_rank = len(factors) == len(shape)
    return b.reshape(b.sum(b.reshape(part, factors), repeats, keep=keeps_rank), shape)


def _may_vary(value: ir.Value) -> bool:
    """Codes stand for real numbers, so a gradient must not end at them unnoticed."""
    return value.dtype is None or is_floating(value) or holds_codes(value)


def _is_recomputed(value: ir.Value) -> bool:
    return (source := value.producer()) is not None and is_backward(source)


def _remove_unused(graph: ir.Graph, kept: set[ir.Value]) -> None:
    for node in reversed(graph):
        if is_backward(node) and not any(value.uses() or value in kept for value in node.outputs):
            remove_node(node)


def _explain(failures: Mapping[tuple[str, str], Sequence[ir.Node]]) -> str:
    def describe(op: str, reason: str, nodes: Sequence[ir.Node]) -> str:
        more = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
        return f"{op} (node {nodes[-1].name!r}{more}{f': {reason}' if reason else ''})"

    ops = ", ".join(describe(*key, nodes) for key, nodes in sorted(failures.items()))
    return f"no gradient for {ops}: freeze the weights that come before, or replace the op"
