"""The `tp` strategy: split heads, then widths, then the vocabulary, one factor a tensor."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from graphshard.analysis.dimensions import Dimension
from graphshard.analysis.structure import Structure, weight_bytes
from graphshard.plan.constraints import Constraints

# A smaller table or last projection saves less than its collective costs.
VOCABULARY_SHARE = 0.02


def seed(structure: Structure, constraints: Constraints, axes: Sequence[str]) -> None:
    taken: set[ir.Value] = set()
    ranks = constraints.mesh.group_size(axes)
    for factor in (*heads(structure, ranks), *_widths(structure), *_vocabularies(structure)):
        if taken.isdisjoint(factor.holders):
            taken.update(factor.holders)
            constraints.seed(structure.dimensions, [factor], axes)
            # Nothing else asks for a table in shards, since a look-up also works on the whole.
            constraints.pinned |= structure.usage[factor].tables


def purpose(structure: Structure, factor: Dimension) -> str:
    if factor in structure.heads:
        return "heads"
    usage = structure.usage[factor]
    return "width" if usage.contracted_at and not usage.tables else "vocabulary"


def heads(structure: Structure, ranks: int) -> Iterator[Dimension]:
    """For each attention, the factor of its heads that takes most weights off the fullest rank."""

    def saving(factor: Dimension) -> float:
        assert isinstance(factor.size, int)
        return structure.bytes_along(factor) * (1 - -(-factor.size // ranks) / factor.size)

    for sharding, labels, _ in structure.attention_ops():
        factors = [
            factor
            for label in sorted(labels)
            for factor in structure.dimensions.of_label(sharding, label)
            if _may_split(factor) and (sharding.rule.heads or structure.usage[factor].produced_at)
        ]
        if factors:
            yield max(factors, key=saving)


def _widths(structure: Structure) -> list[Dimension]:
    """Made by weights, then contracted by exactly one, and never normalized in between."""
    border = {*structure.graph.inputs, *structure.graph.outputs}
    widths = [
        factor
        for factor, usage in structure.usage.items()
        if _may_split(factor)
        and usage.produced_at
        and len(usage.contracted_with) == 1
        and None not in usage.contracted_with
        and usage.produced_at[0] < usage.contracted_at[0]
        and not (usage.reduced or factor.crossed)
        and border.isdisjoint(factor.holders)
    ]
    return sorted(widths, key=structure.bytes_along, reverse=True)


def _vocabularies(structure: Structure) -> list[Dimension]:
    total = sum(map(weight_bytes, structure.graph.initializers.values()))
    return [
        factor
        for factor, usage in structure.usage.items()
        if _may_split(factor)
        and (usage.tables or (usage.produced_at and not usage.contracted_at))
        and structure.bytes_along(factor) > VOCABULARY_SHARE * total
    ]


def _may_split(factor: Dimension) -> bool:
    return isinstance(factor.size, int) and not (factor.whole or factor.resized or factor.repeated)
