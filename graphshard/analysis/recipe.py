"""Reading written-out attention as a recipe, which a ring follows for each block of keys."""

from collections.abc import Container

import onnx_ir as ir

from graphshard.analysis.attention import FoundAttention
from graphshard.graph.facts import constant_of, is_floating, shape_of
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.shapes.size_rules import BROADCASTING
from graphshard.rules.ops.elementwise import UNARY
from graphshard.rules.ops.ring import Recipe, RingInput, ScoreOp, Term

_ELEMENTWISE = frozenset(f"{UNARY} {BROADCASTING} Clip Identity Neg".split())


def read_recipe(attention: FoundAttention, kept: Container[ir.Value]) -> Recipe:
    """Raises NoRule unless the recipe can take the place of all the attention's nodes.

    It also takes in the elementwise ops that make a mask, but for those of `kept` values.
    """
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
        known = op_name(op.node) in _ELEMENTWISE or _is_undone(op)
        if not known or op.outputs[0] not in attention.scores:
            raise NoRule(f"its scores go through {op.type}, which is not elementwise")
    factors, guarded = _follow_probabilities(softmax, after, last, attention.scores)
    weighs = last.input(1) not in attention.scores and min(first.rank(), last.rank(1)) > 1
    if not weighs or softmax.input() is not [first, *before][-1].outputs[0]:
        raise NoRule("its scores have other uses")
    terms = _TermReader(first, last, attention.scores, kept)
    scores = terms.of(RingInput(softmax.node, softmax.input()))
    return Recipe(terms.operands, scores, list(map(terms.of, factors)), guarded)


class _TermReader:
    def __init__(
        self, first: Op, last: Op, scores: Container[ir.Value], kept: Container[ir.Value]
    ) -> None:
        self.operands = [
            RingInput(op.node, op.input(at)) for op, at in ((first, 0), (first, 1), (last, 1))
        ]
        self._known: dict[ir.Value, Term] = {first.outputs[0]: ScoreOp("MatMul", (0, 1), {})}
        self._matrix, self._scores, self._kept = first.result_shape()[-2:], scores, kept

    def of(self, use: RingInput) -> Term:
        value = use.value
        assert value is not None
        if value not in self._known:
            node = value.producer()
            if node is None or not (value in self._scores or self._makes_mask(Op(node))):
                self.operands.append(use)
                return len(self.operands) - 1
            self._known[value] = self._result(Op(node))
        return self._known[value]

    def _result(self, op: Op) -> Term:
        if op.type == "Expand" or _is_undone(op):  # a block broadcasts by itself
            return self.of(RingInput(op.node, op.input()))
        inputs = [self.of(RingInput(op.node, value)) if value else None for value in op.inputs]
        return ScoreOp(op.type, inputs, dict(op.node.attributes))

    def _makes_mask(self, op: Op) -> bool:
        """Whether it gives a row for each query and a column for each key, by broadcasting."""
        name, shape = op_name(op.node), shape_of(op.outputs[0]) or ()
        if op.outputs[0] in self._kept or shape[-2:] != self._matrix or 1 in self._matrix:
            return False
        sources = op.inputs[:1] if name == "Expand" else op.inputs
        return (name == "Expand" or name in _ELEMENTWISE) and all(
            own is not None
            and all(a in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False))
            for own in map(shape_of, filter(None, sources))
        )


def _is_undone(op: Op) -> bool:
    """Whether it is one of an Unsqueeze and a Squeeze that together change nothing."""
    pair = (op.node, *op.outputs[0].consumers())
    if op.type == "Squeeze" and (source := op.input().producer()):
        pair = source, op.node
    names = list(map(op_name, pair))
    return names == ["Unsqueeze", "Squeeze"] and Op(pair[0]).shape() == Op(pair[1]).result_shape()


def _follow_probabilities(
    softmax: Op, after: list[Op], last: Op, scores: Container[ir.Value]
) -> tuple[list[RingInput], bool]:
    """What multiplies them on the way to `last`, and whether they are guarded against NaN first."""
    current, is_nan, guarded, factors = softmax.outputs[0], None, False, list[RingInput]()
    for op in after:
        name, result = op_name(op.node), op.outputs[0]
        keeps = (
            name in ("Cast", "Identity") or (name == "Dropout" and not op.has(2)) or _is_undone(op)
        )
        others = [RingInput(op.node, value) for value in op.inputs if value not in scores]
        if name == "IsNaN" and op.input() is current and not factors:
            is_nan = result
        elif keeps and op.input() is current and is_floating(result) and not op.has_result(1):
            current = result
        elif name == "Where" and op.inputs[::2] == (is_nan, current) and _is_zero(op.input(1)):
            current, guarded = result, True
        elif name == "Mul" and current in op.inputs and others and (guarded or not is_nan):
            current = result
            factors += others
        else:
            raise NoRule(f"its probabilities go through {op.type}")
    if last.input() is not current:
        raise NoRule("its probabilities have other uses")
    return factors, guarded


def _is_zero(value: ir.Value) -> bool:
    constant = constant_of(value)
    return constant is not None and constant.size == 1 and not constant.any()
