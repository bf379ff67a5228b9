"""Einsum, whose equation is its rule."""

from collections import Counter

from graphshard.graph.op import NoRule, Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.labels import Label
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import Size


def equation_labels(op: Op) -> tuple[list[list[Label]], list[Label]]:
    """The labels of the operands and the result. An ellipsis counts up to -1, to broadcast."""
    left, arrow, right = "".join(op.attribute("equation").split()).partition("->")
    terms, ranks = left.split(","), [len(shape) for shape in op.shapes()]
    if not arrow:
        counts = Counter(filter(str.isalpha, left))
        right = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    spans = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=False)]
    operands = [_labels(term, span) for term, span in zip(terms, spans, strict=False)]
    result = _labels(right, max(spans))
    if list(map(len, operands)) != ranks or not set(result) <= set().union(*operands):
        raise NoRule("its equation does not fit its operands")
    return operands, result


def _labels(term: str, span: int) -> list[Label]:
    before, ellipsis, after = term.partition("...")
    return [*before, *range(-span if ellipsis else 0, 0), *after]


@size_rule("Einsum")
def _einsum_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    operands, result = equation_labels(op)
    sizes: dict[Label, Size] = {}
    for labels, shape in zip(operands, op.shapes(), strict=True):
        for label, size in zip(labels, shape, strict=True):
            sizes[label] = symbols.broadcast(sizes.get(label, 1), size)
    return [[sizes[label] for label in result]]


@rule("Einsum")
def _einsum(op: Op) -> Rule:
    operands, result = equation_labels(op)
    reduced = [label for labels in operands for label in labels if label not in result]
    if len(operands) == 1:
        return Rule(operands, [result], reduced=reduced, linear=[0], fragile=True)
    return Rule(operands, [result], reduced=reduced, flops=len(operands), fragile=True)
