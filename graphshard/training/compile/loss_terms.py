"""A model's own loss as sums over rows, each with a weight that follows from counts.

    loss = Div (ReduceSum (errors), ReduceSum (mask))    →    sum:    ReduceSum (errors)
                                                              count:  ReduceSum (mask)
                                                              weight: 1 / count

Sums and counts add up over the parts of a batch, which a mean does not. No count depends on a
trained weight, so the caller knows every weight before the first part runs.
"""

import operator
from collections.abc import Callable, Collection
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphshard.analysis.rows import Rows
from graphshard.graph.builder import Builder
from graphshard.graph.facts import constant_of, contents_of, is_floating, known_shape, reads
from graphshard.graph.marks import ROLE, Role, role_of
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.program import Program
from graphshard.runtime.values import Array
from graphshard.sharding.size import Size, product, symbols

#: A number, from the counts of all parts together.
Formula = Callable[[Array], Any]

MAX_NODES = 1000
_SUMS = {"ReduceSum", "ReduceSumSquare", "ReduceL1", "MatMul"}
_LOSSES = {"SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"}
_REARRANGING = {"Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_LINEAR_IN_FIRST = {"Expand", "Gather", "Neg", "ReduceMean", "ReduceSum", "Slice", "Transpose"}
_LINEAR_IN_ALL = {"Add", "Concat", "Mean", "Sub", "Sum"}
_RANDOM = ("Random", "Bernoulli", "Dropout", "Multinomial")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_REARRANGING, lambda x, *_: x),
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Reciprocal": np.reciprocal,
    "Max": lambda *numbers: max(numbers),
    "Min": lambda *numbers: min(numbers),
    "Clip": lambda x, low=None, high=None: np.clip(x, low, high),
    "Equal": np.equal,
    "Greater": np.greater,
    "Less": np.less,
    "Not": np.logical_not,
    "Where": np.where,
}


class Term(NamedTuple):
    sum: ir.Value
    weight: Formula


class LossTerms:
    """Appends the nodes of the sums and counts for the graph's output, whose loss is its mean."""

    def __init__(self, program: Program, changing: Collection[str]) -> None:
        (output,) = program.graph.outputs
        self._rows, self._b = Rows(program), Builder(program, program.graph, "loss")
        self._dtype = output.dtype if output.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
        self._learnt = _downstream(program.graph, changing)
        #: What `weight` formulas read. Each is a scalar.
        self.counts: list[ir.Value] = []
        #: Why the loss of a batch does not follow from its parts, if it does not.
        self.obstacle: str | None = None
        self._visits = 0
        try:
            terms = self._terms_of_mean(output)
            if self._rows.fixed and not all(self._is_mean(term) for term in terms):
                raise NoRule("with a fixed batch size, a sum cannot be told from a mean")
        except (NoRule, RecursionError) as reason:
            self.obstacle, self.counts = str(reason), []
            terms = [self._same_for_all(self._b.ReduceMean(self._wide(output), keepdims=0))]
        self.weights = [term.weight for term in terms]
        #: A scalar, or a vector if there are several terms.
        self.sums = terms[0].sum if len(terms) == 1 else self.stack([t.sum for t in terms])

    def stack(self, scalars: list[ir.Value]) -> ir.Value:
        return self._b.Concat(*(self._b.reshape(scalar, [1]) for scalar in scalars), axis=0)

    def _terms_of_mean(self, output: ir.Value) -> list[Term]:
        b = self._b
        if output in self._rows.rowwise and product(known_shape(output)) != 1:
            size = self._size(product(known_shape(output)))
            return [Term(b.ReduceSum(self._wide(output), keepdims=0), lambda c: 1 / size(c))]
        terms = self._terms(output)
        if known_shape(output):
            return [Term(b.ReduceMean(term.sum, keepdims=0), term.weight) for term in terms]
        return terms

    def _is_mean(self, term: Term) -> bool:
        counts = np.ones(len(self.counts))
        with np.errstate(all="ignore"):
            return bool(term.weight(counts) != term.weight(2 * counts))

    def _terms(self, value: ir.Value) -> list[Term]:
        """`value` as a weighted sum of tensors of its own shape."""
        if not self._rows.varies(value):
            return [self._same_for_all(self._wide(value))]
        op = self._maker(value)
        name, first = op_name(op.node), op.input()
        if role_of(op.node) == Role.DETACH:
            return [Term(self._detached(term.sum), term.weight) for term in self._terms(first)]
        if role_of(op.node):
            raise _obstacle(op.node)
        operands = [each for each in op.inputs if each and self._rows.varies(each)]
        if all(each in self._rows.rowwise for each in operands) and name != "CastLike":
            if name in (*_SUMS, *_LOSSES, "ReduceMean") and self._has_no_rows(value):
                return [self._over_rows(op)]
        elif name in ("Mul", "Div", "Where"):
            return self._of_product(op)
        if name in _REARRANGING and (is_floating(value) or not is_floating(first)):
            shape = known_shape(value)
            return [Term(self._b.reshape(t.sum, shape), t.weight) for t in self._terms(first)]
        if name in _LINEAR_IN_FIRST and operands == [first]:
            return self._through(op, 0)
        if name in _LINEAR_IN_ALL:
            return [t for at in range(len(op.inputs)) for t in self._through(op, at, alone=True)]
        raise _obstacle(op.node)

    def _detached(self, value: ir.Value) -> ir.Value:
        result = self._b.Identity(value)
        self._b.nodes[-1].metadata_props[ROLE] = Role.DETACH.value
        return result

    def _over_rows(self, op: Op) -> Term:
        b, (result, *_) = self._b, op.outputs
        if op.type == "ReduceMean":
            total = b.node(
                "ReduceSum", [self._wide(op.input()), *op.inputs[1:]], op.node.attributes
            )
            size = self._size(product(op.shape()) // product(op.result_shape()))
            return Term(total[0], lambda counts: 1 / size(counts))
        if op.type in _LOSSES and op.attribute("reduction", "mean") == "mean":
            attributes = {**op.node.attributes, "reduction": "sum"}
            operands = [self._if_floating(each) for each in op.inputs]
            count = self._count(b.ReduceSum(self._label_weights(op), keepdims=0), *op.inputs[1:])
            return Term(b.node(op.type, operands, attributes)[0], lambda counts: 1 / count(counts))
        return Term(self._wide(result), lambda counts: np.float64(1))

    def _label_weights(self, op: Op) -> ir.Value:
        b, labels, ignored = self._b, op.input(1), op.attribute("ignore_index", -1)
        counted = b.Not(b.Equal(labels, b.number(ignored, labels)))
        if not op.has(2):
            return self._wide(counted)
        weights = b.Gather(self._wide(op.input(2)), b.where(counted, labels, 0))
        return b.Mul(weights, self._wide(counted))

    def _of_product(self, op: Op) -> list[Term]:
        if op.type == "Where":
            holds = self._formula(op.input())
            if any(op.shape(at) != op.result_shape() for at in (1, 2)):
                raise _obstacle(op.node)
            return [
                *_times(self._terms(op.input(1)), lambda w, c: w if holds(c) else 0),
                *_times(self._terms(op.input(2)), lambda w, c: 0 if holds(c) else w),
            ]
        left, right = op.input(0), op.input(1)
        swaps = op.type == "Mul" and (not self._rows.varies(left) or left not in self._learnt)
        at = int(swaps and self._rows.varies(right))
        if not is_floating(left):
            raise _obstacle(op.node)
        if not self._rows.varies(other := op.input(1 - at)):
            return self._through(op, at)
        factor, apply = self._formula(other), _ARITHMETIC[op.type]
        terms = [
            Term(self._b.reshape(term.sum, op.result_shape()), term.weight)
            for term in self._terms(op.input(at))
        ]
        return _times(terms, lambda weight, counts: apply(weight, factor(counts)))

    def _through(self, op: Op, at: int, alone: bool = False) -> list[Term]:
        """The node again for each term of one operand. The others are zeros if it is `alone`."""
        others = [
            self._b.full(known_shape(each), 0, self._dtype)
            if alone and each
            else self._if_floating(each)
            for each in op.inputs
        ]
        return [
            Term(self._b.node(op.type, operands, op.node.attributes)[0], term.weight)
            for term in self._terms(op.input(at))
            for operands in [[*others[:at], term.sum, *others[at + 1 :]]]
        ]

    def _formula(self, value: ir.Value) -> Formula:
        """A single number that the data alone decide."""
        if product(known_shape(value)) != 1 or value in self._learnt:
            raise NoRule(f"it is scaled by {value.name!r}, which is no count of the data")
        if (constant := constant_of(value)) is not None:
            return lambda counts: np.float64(constant.item())
        if value in self._rows.sizes and (contents := contents_of(value)) is not None:
            return self._size(contents.item())
        if self._rows.varies(value) and (name := op_name(self._maker(value).node)) in _ARITHMETIC:
            op = self._maker(value)
            rounds = name == "Div" or (name == "Cast" and is_floating(op.input()))
            if rounds and not is_floating(value):
                raise _obstacle(op.node)
            operands = op.inputs[: 1 if name in _REARRANGING else None]
            parts = [each and self._formula(each) for each in operands]
            return lambda counts: _ARITHMETIC[name](*(part and part(counts) for part in parts))
        terms = [(self._count(term.sum), term.weight) for term in self._terms(value)]
        return lambda counts: reduce(operator.add, (n(counts) * w(counts) for n, w in terms))

    def _same_for_all(self, value: ir.Value) -> Term:
        """Such as a penalty on the weights, which counts once however many parts there are."""
        rows = self._size(self._rows.count)
        total = self._b.Mul(value, self._b.number(self._rows.count, value))
        return Term(total, lambda counts: 1 / rows(counts))

    def _size(self, size: Size) -> Formula:
        if not self._rows.fixed and self._rows.degree(size) != 1:
            raise NoRule(f"it divides by {size}, which is not in proportion to the rows")
        origins = self._b.program.symbols.origins
        return self._count(self._b.value(size), *(origins[name].value for name in symbols(size)))

    def _count(self, value: ir.Value, *sources: ir.Value | None) -> Formula:
        if learnt := [each.name for each in sources if each and each in self._learnt]:
            raise NoRule(f"what it counts depends on {learnt[0]!r}, and so on the weights")
        self.counts.append(self._wide(value))
        return operator.itemgetter(len(self.counts) - 1)

    def _maker(self, value: ir.Value) -> Op:
        self._visits += 1
        if self._visits > MAX_NODES:
            raise NoRule(f"more than {MAX_NODES} nodes combine its sums")
        if (node := value.producer()) is None:
            raise NoRule(f"it reads {value.name!r} without a sum over its rows")
        return Op(node)

    def _has_no_rows(self, value: ir.Value) -> bool:
        size = product(known_shape(value))
        return size == 1 if self._rows.fixed else self._rows.degree(size) == 0

    def _wide(self, value: ir.Value) -> ir.Value:
        return self._b.cast(value, self._dtype)

    def _if_floating(self, value: ir.Value | None) -> ir.Value | None:
        return self._wide(value) if value and is_floating(value) else value


def _times(terms: list[Term], change: Callable[[Any, Array], Any]) -> list[Term]:
    def changed(weight: Formula) -> Formula:
        return lambda counts: change(weight(counts), counts)

    return [Term(term.sum, changed(term.weight)) for term in terms]


def _obstacle(node: ir.Node) -> NoRule:
    return NoRule(f"node {node.name!r} ({node.op_type}) is no sum or mean of independent rows")


def _downstream(graph: ir.Graph, changing: Collection[str]) -> set[ir.Value]:
    """The values whose numbers depend on a weight that changes, or on chance."""
    found = {value for name, value in graph.initializers.items() if name in changing}
    for node in graph:
        read = node.inputs[:1] if node.op_type == "CastLike" else reads(node)
        depends = node.op_type not in ("Shape", "Size") and not found.isdisjoint(read)
        if depends or node.op_type.startswith(_RANDOM):
            found.update(node.outputs)
    return found
