"""A rule bound to a node's values. It carries specs between those values and the rule's labels.

The labels span a space of their own, one dimension each. A spec of that space is a *layout*: it
says how the node's work is split, and implies the spec of every operand and result.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import reduce
from typing import NamedTuple

import onnx_ir as ir

from graphshard.graph.facts import shape_of
from graphshard.rules.rule import Dim, Label, Labels, Rule
from graphshard.sharding import ShardingSpec, Split
from graphshard.sharding.size import Shape, Size, at_least, divide, minimum, product, symbol
from graphshard.sharding.spec import Coordinates, make_splits

# Nothing divides it, so the axes on a resized label stay a plain list.
_ANY_LENGTH = symbol("_length")


class Kind(Enum):
    FREE = auto()
    CROSSED = auto()
    RESIZED = auto()
    WHOLE = auto()


class Slot(NamedTuple):
    """One use of a value."""

    node: ir.Node
    position: int

    @property
    def value(self) -> ir.Value:
        value = self.node.inputs[self.position]
        assert value is not None
        return value


@dataclass(eq=False)
class Port:
    """An operand or result: for each dimension, the numbers of its labels."""

    value: ir.Value
    position: int
    shape: Shape | None
    dims: list[tuple[int, ...]]
    slot: Slot | None = None

    @property
    def labels(self) -> set[int]:
        return {label for dim in self.dims for label in dim}


def shardable_shape(value: ir.Value) -> Shape | None:
    """The shape of a value that may be split: a numeric tensor of known rank."""
    return None if value.dtype in (None, ir.DataType.STRING) else shape_of(value)


@dataclass(eq=False)
class Site:
    node: ir.Node
    rule: Rule
    # Why there is no real rule, if there is none.
    reason: str | None = None
    operands: list[Port] = field(default_factory=list)
    results: list[Port] = field(default_factory=list)
    numbers: dict[Label, int] = field(default_factory=dict)
    sizes: list[Size] = field(default_factory=list)
    kinds: list[Kind] = field(default_factory=list)
    # Why a label that the rule would split is whole after all.
    doubts: dict[int, str] = field(default_factory=dict)

    @classmethod
    def bind(
        cls,
        node: ir.Node,
        rule: Rule,
        slots: Sequence[Slot | None],
        results: Sequence[ir.Value],
        reason: str | None = None,
    ) -> Site:
        site = cls(node, rule, reason)
        tensors = [
            *((value, at, None, rule.results) for at, value in enumerate(results) if value.name),
            *((slot.value, at, slot, rule.operands) for at, slot in enumerate(slots) if slot),
        ]
        described = [(value, _entry(table, at)) for value, at, _, table in tensors]
        site._number_labels(described)
        for (value, at, slot, _), (_, labels) in zip(tensors, described, strict=True):
            port = Port(value, at, shardable_shape(value), site._bind_dims(value, labels), slot)
            (site.operands if slot else site.results).append(port)
        site._keep_unsafe_labels_whole()
        return site

    @property
    def ports(self) -> list[Port]:
        return self.results + self.operands

    @property
    def reduced(self) -> set[int]:
        return self.numbered(self.rule.reduced)

    def numbered(self, labels: Iterable[Label]) -> set[int]:
        return {self.numbers[label] for label in labels if label in self.numbers}

    def project(self, port: Port, spec: ShardingSpec) -> Iterator[Split]:
        """The splits of a tensor as splits of labels, where one label holds the whole factor."""
        for dim in dict.fromkeys(split.dim for split in spec.ordered_splits):
            splits = [split for split in spec.ordered_splits if split.dim == dim]
            labels = port.dims[dim]
            if labels and self.kinds[labels[0]] is Kind.RESIZED:
                axes = [split.axis for split in splits]
                if splits == make_splits(spec.mesh, dim, axes, 1, spec.shape[dim]):
                    yield from make_splits(spec.mesh, labels[0], axes, 1, _ANY_LENGTH)
                continue
            for split in splits:
                before: Size = 1
                for label in labels:
                    outer = divide(split.outer, before)
                    if outer is not None and divide(self.sizes[label], outer * split.units):
                        yield split._replace(dim=label, outer=outer)
                        break
                    before *= self.sizes[label]

    def lift(self, port: Port, layout: ShardingSpec) -> ShardingSpec:
        """The splits of a tensor under `layout`."""
        assert port.shape is not None
        splits: list[Split] = []
        for dim, labels in enumerate(port.dims) if layout.splits else ():
            before: Size = 1
            for label in labels:
                own = [split for split in layout.ordered_splits if split.dim == label]
                if self.kinds[label] is Kind.RESIZED:
                    axes = [split.axis for split in own]
                    splits += make_splits(layout.mesh, dim, axes, 1, port.shape[dim])
                else:
                    splits += [s._replace(dim=dim, outer=before * s.outer) for s in own]
                before *= self.sizes[label]
        return ShardingSpec(layout.mesh, port.shape, frozenset(splits))

    def spec(self, port: Port, layout: ShardingSpec) -> ShardingSpec:
        """What an operand must be, or a result is, under `layout`."""
        spec = self.lift(port, layout)
        if port.slot:
            carries = layout.partial and port.position in self.rule.linear
            return spec.as_partial(layout.partial) if carries else spec
        reduced = self.reduced - port.labels
        partial = layout.partial | {split.axis for split in layout.splits if split.dim in reduced}
        return spec.as_partial(partial, self.rule.reduction) if partial else spec

    def flops(self, layout: ShardingSpec, at: Coordinates) -> Size:
        """A rank's work in a product of tensors. A resized label counts its result's length."""
        shares = dict(enumerate(layout.local_shape(at)))
        for port in reversed(self.ports):
            for dim, labels in enumerate(port.dims):
                if labels and self.kinds[labels[0]] is Kind.RESIZED:
                    shares[labels[0]] = self.lift(port, layout).local_shape(at)[dim]
        counted = set(self.numbers.values()) - self.numbered(self.rule.uncounted)
        return (self.rule.flops or 0) * product(shares[label] for label in counted)

    def smallest_share(self, layout: ShardingSpec, at: Coordinates) -> Size:
        """A size that is 0 on just the ranks where a split leaves some tensor empty."""
        specs = [self.lift(port, layout) for port in self.ports if port.shape is not None]
        return reduce(
            minimum, {spec.local_shape(at)[s.dim]: 0 for spec in specs for s in spec.ordered_splits}
        )

    def _number_labels(self, tensors: Sequence[tuple[ir.Value, Labels]]) -> None:
        rule = self.rule
        sizes: dict[Label, Size] = dict(rule.sizes) | dict.fromkeys(rule.resized, _ANY_LENGTH)
        found: list[tuple[tuple[Label, ...], Size]] = []
        for value, labels in tensors:
            shape = shape_of(value)
            if labels is not None and shape is not None:
                if len(labels) != len(shape):
                    raise ValueError(
                        f"the rule of {self.node.op_type} gives {value.name!r} {len(labels)} "
                        f"dimensions, but it has {len(shape)}"
                    )
                found += zip(map(_factors, labels), shape, strict=True)
        # Sizes that may have been broadcast come last, and products after their factors.
        for factors, size in sorted(found, key=lambda f: (at_least(1, f[1]), len(f[0]))):
            missing = [label for label in factors if label not in sizes]
            if len(missing) == 1:
                sizes[missing[0]] = size // product(sizes[f] for f in factors if f in sizes)
        for label, size in sizes.items():
            kinds = (
                (Kind.WHOLE, rule.whole),
                (Kind.RESIZED, rule.resized),
                (Kind.CROSSED, rule.crossed),
            )
            kind = next((kind for kind, labels in kinds if label in list(labels)), Kind.FREE)
            self.numbers[label] = self._add_label(size, kind)

    def _add_label(self, size: Size, kind: Kind) -> int:
        self.sizes.append(size)
        self.kinds.append(kind)
        return len(self.sizes) - 1

    def _bind_dims(self, value: ir.Value, labels: Labels) -> list[tuple[int, ...]]:
        shape = shardable_shape(value)
        if shape is None:
            for dim in labels or ():
                self.keep_whole(self.numbered(_factors(dim)), f"{value.name!r} cannot be split")
            return []
        bound = []
        for dim, size in zip(labels or [None] * len(shape), shape, strict=True):
            numbers = tuple(self.numbers[label] for label in _factors(dim) if label in self.numbers)
            claimed = product(self.sizes[number] for number in numbers)
            if claimed == _ANY_LENGTH or (numbers and claimed == size and size != 1):
                bound.append(numbers)
            elif size == 1 or (numbers and at_least(1, size)):
                bound.append(())
            else:
                self.keep_whole(set(numbers), f"sizes {size} and {claimed} may differ")
                bound.append((self._add_label(size, Kind.WHOLE),))
                if numbers:
                    self.doubts[bound[-1][0]] = self.doubts[numbers[0]]
        return bound

    def keep_whole(self, labels: set[int], reason: str) -> None:
        for label in labels:
            self.kinds[label] = Kind.WHOLE
            self.doubts.setdefault(label, reason)

    def _keep_unsafe_labels_whole(self) -> None:
        """Whatever a rule says, split no label that nothing would put together again."""
        for port in self.ports:
            flat = [label for dim in port.dims for label in dim]
            self.keep_whole(
                {label for label in flat if flat.count(label) > 1}, "it takes a diagonal"
            )
        read = {label for port in self.operands for label in port.labels}
        reduced = self.reduced
        for label, kind in enumerate(self.kinds):
            kept = [label in port.labels for port in self.results]
            if self.rule.local:
                safe = any(kept) or kind is not Kind.FREE
            else:
                safe = all(kept) and kind is Kind.FREE
            if not (safe or label in reduced) or (label not in read and not self.rule.local):
                self.kinds[label] = Kind.WHOLE


def _entry(table: Sequence[Labels], index: int) -> Labels:
    return table[index] if index < len(table) else None


def _factors(dim: Dim) -> tuple[Label, ...]:
    return () if dim is None else dim if isinstance(dim, tuple) else (dim,)
