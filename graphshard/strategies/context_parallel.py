"""The `cp` strategy: split the tokens, which are whatever attention takes as its queries."""

from collections.abc import Iterator, Sequence

from graphshard.analysis.attention import find_attention
from graphshard.analysis.dimensions import Dimension
from graphshard.analysis.structure import Structure
from graphshard.graph.op import Op, op_name
from graphshard.plan.constraints import Constraints
from graphshard.sharding.size import product

AXIS = "cp"
ADVICE = "dp or tp, or a plan entry that names the dimension to split"
Run = tuple[Dimension, ...]


def seed(structure: Structure, constraints: Constraints, axes: Sequence[str]) -> None:
    runs = dict.fromkeys(filter(None, _attended(structure))) or dict.fromkeys(_sequence(structure))
    for run in [*runs, *_joined_into(structure, set(runs))]:
        constraints.seed(structure.dimensions, run, axes)


def _attended(structure: Structure) -> Iterator[Run]:
    """Each attention's queries, and its keys where they are as many."""
    for attention in find_attention(structure):
        queries, keys = (
            [
                tuple(structure.dimensions.of_label(attention.sharding, label))
                for label in sorted(labels)
            ]
            for labels in (attention.queries, attention.keys)
        )
        for run in queries[-1:]:  # an earlier label counts the heads of a group
            yield run
            length = product(factor.size for factor in run)
            yield from (other for other in keys if product(f.size for f in other) == length)


def _sequence(structure: Structure) -> list[Run]:
    """In a model without attention, the middle of an output such as [batch, tokens, width]."""
    tables = map(structure.dimensions.of, structure.graph.outputs)
    return [tuple(table[-2]) for table in tables if len(table) > 2 and table[-2]][:1]


def _joined_into(structure: Structure, runs: set[Run]) -> Iterator[Run]:
    """The streams, such as text and image, that are concatenated to be attended together."""
    of = structure.dimensions.of
    for sharding in structure.op_shardings:
        if op_name(sharding.node) == "Concat" and (table := of(sharding.results[0].value)):
            axis = Op(sharding.node).attribute("axis")
            if tuple(table[axis]) in runs:
                yield from (tuple(of(p.value)[axis]) for p in sharding.operands if of(p.value))
