"""What strategies read in a graph: its weights, its products and its attention."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from graphshard.analysis.dimensions import Dimension, Dimensions
from graphshard.graph.facts import is_arithmetic
from graphshard.rules.op_sharding import OpSharding


def weight_bytes(value: ir.Value) -> int:
    tensor = value.const_value
    return 0 if tensor is None or tensor.dtype == ir.DataType.STRING else tensor.nbytes


@dataclass
class Usage:
    """What the graph does with one dimension. Ops go by their place in the graph."""

    produced_at: list[int] = field(default_factory=list)  # by a product with a weight
    contracted_at: list[int] = field(default_factory=list)
    contracted_with: set[ir.Value | None] = field(default_factory=set)  # None: an activation
    tables: set[ir.Value] = field(default_factory=set)  # weights looked up along it
    reduced: bool = False  # other than by a product or a look-up


class Structure:
    def __init__(
        self, graph: ir.Graph, op_shardings: Sequence[OpSharding], dimensions: Dimensions
    ) -> None:
        self.graph, self.op_shardings, self.dimensions = graph, op_shardings, dimensions
        # For each value that depends on weights alone, the largest of them.
        self.weight_behind = {value: value for value in graph.initializers.values()}
        self.usage: defaultdict[Dimension, Usage] = defaultdict(Usage)
        self._bytes_along: dict[Dimension, int] = {}
        for place, sharding in enumerate(op_shardings):
            self._note(place, sharding)

    def bytes_along(self, factor: Dimension) -> int:
        """The size of the weights that have this factor."""
        if factor not in self._bytes_along:
            self._bytes_along[factor] = sum(map(weight_bytes, factor.holders))
        return self._bytes_along[factor]

    @cached_property
    def heads(self) -> set[Dimension]:
        """The factors along which an attention is many independent ones."""
        return {
            factor
            for sharding, labels, _ in self.attention_ops()
            for label in labels
            for factor in self.dimensions.of_label(sharding, label)
            if sharding.rule.heads or self.usage[factor].produced_at
        }

    def attention_ops(self) -> Iterator[tuple[OpSharding, set[int], set[int]]]:
        """Fused attention and products of two activations, with their head and query labels."""
        for sharding in self.op_shardings:
            if sharding.rule.heads or sharding.rule.queries:
                yield (
                    sharding,
                    sharding.numbered(sharding.rule.heads),
                    sharding.numbered(sharding.rule.queries),
                )
                continue
            activations = [
                port for port in sharding.operands if port.value not in self.weight_behind
            ]
            if sharding.rule.flops and len(activations) == 2:
                first, second = (port.labels & sharding.results[0].labels for port in activations)
                yield sharding, first & second, first - second

    def _note(self, place: int, sharding: OpSharding) -> None:
        weights = {p: self.weight_behind.get(p.value) for p in sharding.operands}
        constant = {port: weight for port, weight in weights.items() if weight is not None}
        varying = [p for p in weights if p not in constant and not _is_size(p.value)]
        if constant and not varying:
            largest = max(constant.values(), key=weight_bytes)
            self.weight_behind |= {port.value: largest for port in sharding.results}
            return
        from_activations = {label for port in varying for label in port.labels}
        for label in sharding.numbers.values():
            having = [weight for port, weight in constant.items() if label in port.labels]
            weight = max(having, key=weight_bytes) if len(having) > 1 else next(iter(having), None)
            for factor in self.dimensions.of_label(sharding, label):
                usage = self.usage[factor]
                if label not in sharding.reduced:
                    if sharding.rule.flops and weight and label not in from_activations:
                        usage.produced_at.append(place)
                elif sharding.rule.flops:
                    usage.contracted_at.append(place)
                    usage.contracted_with.add(weight)
                elif weight and label not in from_activations:
                    usage.tables.add(weight)
                else:
                    usage.reduced = True


def _is_size(value: ir.Value) -> bool:
    producer = value.producer()
    return producer is not None and is_arithmetic(producer)
