"""Finding a graph's attention, whether it is one node or written out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from graphshard.analysis.dimensions import Dimension, Dimensions
from graphshard.analysis.structure import Structure
from graphshard.graph.facts import constant_of, is_floating
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.shapes.size_rules import BROADCASTING
from graphshard.rules.op_sharding import OpSharding, PortsByValue, uses_by_value
from graphshard.rules.ops.elementwise import UNARY
from graphshard.rules.ops.ring import Recipe, ScoreOp

_ELEMENTWISE = frozenset(f"{UNARY} {BROADCASTING} Clip Identity Neg".split())


@dataclass(frozen=True)
class FoundAttention:
    # The fused node, or the product of queries and keys, with the numbers of some of its labels.
    sharding: OpSharding
    heads: set[int]
    queries: set[int]
    keys: set[int]
    # Where it is written out: the scores and all that has their dimensions and is made from them,
    # and the ops that read those, in order.
    scores: frozenset[ir.Value] = frozenset()
    readers: tuple[OpSharding, ...] = ()

    @property
    def op_shardings(self) -> tuple[OpSharding, ...]:
        return self.sharding, *self.readers

    @property
    def end(self) -> OpSharding:
        """The op that weighs the values. Later products belong to a backward pass."""
        return next((sharding for sharding in self.readers if sharding.rule.flops), self.sharding)

    @property
    def masks(self) -> list[ir.Value]:
        """What it reads beside queries, keys and values."""
        if not self.scores:
            return [port.value for port in self.sharding.operands if port.position > 2]
        ports = (
            port
            for sharding in self.readers
            if not sharding.rule.flops
            for port in sharding.operands
        )
        return list(dict.fromkeys(port.value for port in ports if port.value not in self.scores))


def find_attention(structure: Structure) -> Iterator[FoundAttention]:
    """Fused nodes, and products of two activations whose result goes into a Softmax."""
    order = {sharding: at for at, sharding in enumerate(structure.op_shardings)}
    uses = uses_by_value(structure.op_shardings)
    for sharding, heads, queries in structure.attention_ops():
        if sharding.rule.heads or sharding.rule.queries:
            yield FoundAttention(sharding, heads, queries, sharding.numbered(["key"]))
            continue
        keys = sharding.results[0].labels - heads - queries
        if not keys or not queries:
            continue
        scores = _made_from(sharding.results[0].value, uses, structure.dimensions)
        reading = sorted({r for value in scores for r, _ in uses[value]}, key=order.__getitem__)
        if any(op_name(reader.node) == "Softmax" for reader in reading):
            yield FoundAttention(sharding, heads, queries, keys, frozenset(scores), tuple(reading))


def factors_of(dimensions: Dimensions, value: ir.Value) -> Counter[Dimension]:
    return Counter(factor for factors in dimensions.of(value) for factor in factors)


def _made_from(first: ir.Value, uses: PortsByValue, dimensions: Dimensions) -> set[ir.Value]:
    factors, found, waiting = factors_of(dimensions, first), {first}, [first]
    while waiting:
        for sharding, _ in uses[waiting.pop()]:
            for port in () if sharding.rule.flops else sharding.results:
                if port.value not in found and factors <= factors_of(dimensions, port.value):
                    found.add(port.value)
                    waiting.append(port.value)
    return found


def read_recipe(attention: FoundAttention) -> Recipe:
    """Written-out attention as a recipe. Raises NoRule unless that can take the place of it all."""
    first, *inner, last = (Op(sharding.node) for sharding in attention.op_shardings)
    if any(value.is_graph_output() for value in attention.scores):
        raise NoRule("its scores or probabilities are outputs")
    if any(sharding.node.graph is not first.node.graph for sharding in attention.readers):
        raise NoRule("its scores or probabilities are read in a subgraph")
    if sum(bool(sharding.rule.flops) for sharding in attention.readers) != 1:
        raise NoRule("its probabilities have other uses than one product with the values")
    at = next((at for at, op in enumerate(inner) if op.type == "Softmax"), None)
    if at is None or (op_name(first.node), op_name(last.node)) != ("MatMul", "MatMul"):
        raise NoRule("it is not a MatMul, a Softmax and a MatMul")
    before, softmax, after = inner[:at], inner[at], inner[at + 1 :]
    if softmax.axis(-1) != softmax.rank() - 1:
        raise NoRule("its Softmax is not over the keys")
    for op in before:
        if op_name(op.node) not in _ELEMENTWISE or op.outputs[0] not in attention.scores:
            raise NoRule(f"its scores go through {op.type}, which is not elementwise")
    guarded = _follow_probabilities(softmax, after, last)
    weighs = last.input(1) not in attention.scores and min(first.rank(), last.rank(1)) > 1
    if not weighs or softmax.input() is not [first, *before][-1].outputs[0]:
        raise NoRule("its scores have other uses")
    steps = [
        ScoreOp(op.type, tuple(op.inputs), dict(op.node.attributes), op.outputs[0]) for op in before
    ]
    read = (value for step in steps for value in step.inputs if value is not None)
    others = dict.fromkeys(value for value in read if value not in attention.scores)
    operands = [first.input(0), first.input(1), last.input(1), *others]
    return Recipe(operands, first.outputs[0], steps, guarded)


def _follow_probabilities(softmax: Op, after: list[Op], last: Op) -> bool:
    """Whether they are guarded against NaN. Nothing else may change them on the way to `last`."""
    current, is_nan, guarded = softmax.outputs[0], None, False
    for op in after:
        name, result = op_name(op.node), op.outputs[0]
        keeps = name in ("Cast", "Identity") or (name == "Dropout" and not op.has(2))
        if name == "IsNaN" and op.input() is current:
            is_nan = result
        elif keeps and op.input() is current and is_floating(result) and not op.has_result(1):
            current = result
        elif name == "Where" and op.inputs[::2] == (is_nan, current) and _is_zero(op.input(1)):
            current, guarded = result, True
        else:
            raise NoRule(f"its probabilities go through {op.type}")
    if last.input() is not current:
        raise NoRule("its probabilities have other uses")
    return guarded


def _is_zero(value: ir.Value) -> bool:
    constant = constant_of(value)
    return constant is not None and constant.size == 1 and not constant.any()
