"""Rules whose labels also give their results' shapes, for ops that ONNX knows nothing about."""

from collections.abc import Callable

from graphshard.graph.facts import shape_of
from graphshard.graph.op import NoRule, Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.labels import Dim, Label, labels_in
from graphshard.rules.rule import Rule, RuleFunction, rule
from graphshard.sharding.size import Size, product


def sized_rule(names: str) -> Callable[[RuleFunction], RuleFunction]:
    """Like `rule`, for a function that does not ask for the results' shapes."""

    def register(function: RuleFunction) -> RuleFunction:
        size_rule(names)(lambda op, symbols: result_sizes(op, function(op), symbols))
        return rule(names)(function)

    return register


def result_sizes(op: Op, described: Rule, symbols: Symbols) -> list[Dims | None]:
    """Also equates the sizes of a label, and gives an untyped result the first input's type."""
    sizes = _label_sizes(op, described, symbols)
    for value in op.outputs:
        value.type = value.type or op.input().type

    def size(dim: Dim) -> Size | None:
        known = dim is not None and all(label in sizes for label in labels_in(dim))
        return product(sizes[label] for label in labels_in(dim)) if known else None

    return [None if labels is None else list(map(size, labels)) for labels in described.results]


def _label_sizes(op: Op, described: Rule, symbols: Symbols) -> dict[Label, Size]:
    found: list[tuple[tuple[Label, ...], Size]] = []
    for value, labels in zip(op.inputs, described.operands, strict=False):
        if value is None or labels is None:
            continue
        if (shape := shape_of(value)) is None or len(shape) != len(labels):
            raise NoRule(f"its rule gives {value.name!r} {len(labels)} dimensions")
        found += [(labels_in(d), s) for d, s in zip(labels, shape, strict=True) if d is not None]
    sizes = dict(described.sizes)
    # A size of 1 may broadcast, so it counts last. Products come after their factors.
    for factors, size in sorted(found, key=lambda each: (each[1] == 1, len(each[0]))):
        missing = [label for label in factors if label not in sizes]
        given = product(sizes[label] for label in factors if label in sizes)
        if len(missing) == 1:
            sizes[missing[0]] = symbols.divide(size, given)
        elif not missing and size != 1 and set(factors).isdisjoint(described.resized):
            symbols.equate(given, size)
    return {label: size for label, size in sizes.items() if label not in list(described.resized)}
