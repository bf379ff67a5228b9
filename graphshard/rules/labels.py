"""The labels by which a rule names the dimensions of an op's operands and results."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from graphshard.graph.op import Op

Label: TypeAlias = str | int
# One label, a row-major product of labels, or None for a dimension that is needed whole.
Dim: TypeAlias = Label | tuple[Label, ...] | None
# A tensor's dimensions, or None if all are needed whole. A string has one label a letter.
Labels: TypeAlias = Sequence[Dim] | None


def dims(rank: int, changed: Mapping[int, Dim] | None = None) -> list[Dim]:
    """Each dimension labelled by its number, apart from those in `changed`."""
    return [(changed or {}).get(dim, dim) for dim in range(rank)]


def labels_in(dim: Dim) -> tuple[Label, ...]:
    return () if dim is None else dim if isinstance(dim, tuple) else (dim,)


def trailing(labels: Sequence[Dim], rank: int) -> Sequence[Dim]:
    """The labels of an operand of `rank` that broadcasts against `labels`."""
    return labels[len(labels) - rank :]


def broadcasting(op: Op, labels: Sequence[Dim]) -> list[Labels]:
    """The labels of all operands, where each broadcasts against `labels`."""
    return [trailing(labels, op.rank(at)) if op.has(at) else None for at in range(len(op.inputs))]
