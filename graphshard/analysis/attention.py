"""Finding a graph's attention, whether it is one node or written out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from graphshard.analysis.dimensions import Dimension, Dimensions
from graphshard.analysis.structure import Structure
from graphshard.graph.op import op_name
from graphshard.rules.op_sharding import OpSharding, PortsByValue, uses_by_value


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
