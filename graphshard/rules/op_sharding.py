"""A rule bound to a node's values. It carries specs between those values and the rule's labels.

The labels span a space of their own, one dimension each. A spec of that space is a *layout*: it
says how the node's work is split, and implies the spec of every operand and result.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import shape_of
from graphshard.rules.labelling import Kind as Kind
from graphshard.rules.labelling import LabelledTensor, Labelling, Numbered
from graphshard.rules.labels import Label
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule
from graphshard.sharding import Mesh, ShardingSpec, Split
from graphshard.sharding.size import Shape, Size, minimum, product
from graphshard.sharding.spec import Coordinates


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
    dims: Numbered
    slot: Slot | None = None

    @property
    def labels(self) -> set[int]:
        return {label for dim in self.dims for label in dim}


def shardable_shape(value: ir.Value) -> Shape | None:
    """The shape of a value that may be split: a numeric tensor of known rank."""
    return None if value.dtype in (None, ir.DataType.STRING) else shape_of(value)


def slots_of(node: ir.Node) -> list[Slot | None]:
    return [Slot(node, at) if value else None for at, value in enumerate(node.inputs)]


class OpSharding:
    """`reason` says why there is no real rule, if there is none."""

    def __init__(
        self,
        node: ir.Node,
        rule: Rule,
        slots: Sequence[Slot | None],
        results: Sequence[ir.Value],
        reason: str | None = None,
    ) -> None:
        self.node, self.rule, self.reason = node, rule, reason
        self.results = [_port(value, at) for at, value in enumerate(results) if value.name]
        self.operands = [_port(slot.value, at, slot) for at, slot in enumerate(slots) if slot]
        self.ports = self.results + self.operands
        self._adopt(Labelling.of(rule, map(self._describe, self.ports)))
        for port, dims in zip(self.ports, self._labelling.dims, strict=True):
            port.dims = dims
        self.reduced = self.numbered(rule.reduced)

    def numbered(self, labels: Iterable[Label]) -> set[int]:
        return {self.numbers[label] for label in labels if label in self.numbers}

    def unsplit(self, mesh: Mesh) -> ShardingSpec:
        """The layout in which every rank does all the work."""
        return ShardingSpec(mesh, self.sizes)

    def project(self, port: Port, spec: ShardingSpec) -> tuple[Split, ...]:
        """The splits of a tensor as splits of labels, where one label holds the whole factor."""
        return self._labelling.project(port.dims, spec)

    def free_splits(self, port: Port, spec: ShardingSpec) -> list[Split]:
        """The projected splits under which the node runs without communication."""
        return [s for s in self.project(port, spec) if self.kinds[s.dim] is Kind.FREE]

    def allowed_splits(self, port: Port, spec: ShardingSpec) -> list[Split]:
        """The projected splits under which the node can run at all."""
        return [s for s in self.project(port, spec) if self.kinds[s.dim] is not Kind.WHOLE]

    def lift(self, port: Port, layout: ShardingSpec) -> ShardingSpec:
        """The splits of a tensor under `layout`."""
        assert port.shape is not None
        return self._labelling.lift(port.dims, port.shape, layout)

    def spec(self, port: Port, layout: ShardingSpec) -> ShardingSpec:
        """What an operand must be, or a result is, under `layout`."""
        spec = self.lift(port, layout)
        if port.slot:
            carries = layout.partial and port.position in self.rule.linear
            return spec.as_partial(layout.partial) if carries else spec
        reduced = self.reduced and self.reduced - port.labels
        partial = layout.partial | {split.axis for split in layout.splits if split.dim in reduced}
        return spec.as_partial(partial, self.rule.reduction) if partial else spec

    def local(self, b: Builder, layout: ShardingSpec) -> Local:
        """What the rule's local form is given under `layout`."""
        results = {p.position: self.lift(p, layout) for p in self.results if p.shape is not None}
        return Local(b, self.node, layout, self.numbers, results)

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

    def keep_whole(self, labels: Sequence[int], reason: str) -> None:
        self._adopt(self._labelling.keeping_whole(labels, reason))

    def _adopt(self, labelling: Labelling) -> None:
        self._labelling = labelling
        self.numbers, self.sizes = labelling.numbers, labelling.sizes
        self.kinds, self.doubts = labelling.kinds, labelling.doubts

    def _describe(self, port: Port) -> LabelledTensor:
        table = self.rule.operands if port.slot else self.rule.results
        given = table[port.position] if port.position < len(table) else None
        labels, name = None if given is None else tuple(given), port.value.name
        shape = shape_of(port.value) if port.shape is None else port.shape
        if labels is not None and shape is not None and len(labels) != len(shape):
            raise ValueError(
                f"the rule of {self.node.op_type} gives {name!r} {len(labels)} dimensions, "
                f"but it has {len(shape)}"
            )
        obstacle = f"{name!r} cannot be split" if port.shape is None else None
        return LabelledTensor(not port.slot, labels, shape, obstacle)


PortsByValue = defaultdict[ir.Value, list[tuple[OpSharding, Port]]]


def uses_by_value(op_shardings: Iterable[OpSharding]) -> PortsByValue:
    return _by_value((sharding, port) for sharding in op_shardings for port in sharding.operands)


def ports_by_value(op_shardings: Iterable[OpSharding]) -> PortsByValue:
    """Where each value is made, and its uses."""
    return _by_value((sharding, port) for sharding in op_shardings for port in sharding.ports)


def _by_value(ports: Iterable[tuple[OpSharding, Port]]) -> PortsByValue:
    found: PortsByValue = defaultdict(list)
    for sharding, port in ports:
        found[port.value].append((sharding, port))
    return found


def _port(value: ir.Value, position: int, slot: Slot | None = None) -> Port:
    return Port(value, position, shardable_shape(value), (), slot)
