"""What a rule's local form is given to build a rank's part of a node."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from graphshard.format import ops
from graphshard.graph.builder import Builder, Operand
from graphshard.graph.facts import known_shape
from graphshard.rules.collectives import AxisGroup, RangePerRank
from graphshard.rules.labels import Label
from graphshard.sharding import ShardingSpec
from graphshard.sharding.size import Expr, Shape, Size, maximum, substitute, symbols
from graphshard.sharding.spec import Coordinates, Factor, own_coordinates


class Local:
    """A node under a layout. `inputs` are the shards; sizes may depend on the rank's coordinates.

    Where a method takes `at`, it answers for the rank at those coordinates, not the running one.
    """

    def __init__(
        self,
        b: Builder,
        node: ir.Node,
        layout: ShardingSpec,
        numbers: Mapping[Label, int],
        results: Mapping[int, ShardingSpec],
    ) -> None:
        """`numbers` has each label's dimension of `layout`, and `results` each result's splits."""
        self.b = b
        self.mesh = layout.mesh
        self.me = own_coordinates(self.mesh)
        self.inputs = list(node.inputs)
        self._node, self._layout, self._numbers, self._results = node, layout, numbers, results
        self._used = [at for at, value in enumerate(node.outputs) if value.name]

    def input(self, index: int = 0) -> ir.Value:
        value = self.inputs[index]
        assert value is not None
        return value

    def shape(self, index: int = 0) -> Shape:
        """The local shape of an input."""
        return known_shape(self.input(index))

    def result_shape(self, index: int = 0) -> Shape:
        """The local shape that a result must have."""
        return self._results[index].local_shape(self.me)

    def axes(self, *labels: Label) -> tuple[str, ...]:
        """The mesh axes that split any of `labels`; empty, and so false, if none does."""
        numbers = set(map(self._numbers.get, labels))
        return tuple(split.axis for split in self._layout.ordered_splits if split.dim in numbers)

    def group(self, *labels: Label) -> AxisGroup:
        """The ranks that share `labels` among them, for collectives."""
        carries = self._node.outputs[self._used[0]].name or ""
        return AxisGroup(self.b, self.mesh, self.axes(*labels), carries)

    def factors(self, label: Label) -> list[Factor]:
        """How a label that is not resized is cut. A rank's part need not be contiguous."""
        return self._layout.factors(self._numbers[label])

    def size(self, label: Label, at: Coordinates | None = None) -> Size:
        """A rank's share of a label that is not resized."""
        return self._layout.local_shape(at or self.me)[self._numbers[label]]

    def loadable_size(self, label: Label) -> Size:
        """The share for an attribute. A node with no heads fails to load, even if it never runs."""
        return maximum(self.size(label), 1)

    def extent(
        self, label: Label, length: Size, at: Coordinates | None = None
    ) -> tuple[Size, Size]:
        """A rank's first index and count of a resized label, in a tensor where it has `length`."""
        return Factor(length, self.axes(label)).extent(self.mesh, at or self.me)

    def positions(self, label: Label) -> ir.Value:
        """The global index of each local element of a label that is not resized, as int64."""
        b, found = self.b, None
        for factor in self.factors(label):
            start, count = factor.extent(self.mesh, self.me)
            own = b.Range(start, start + count, 1)
            found = (
                own if found is None else b.Add(b.Unsqueeze(b.Mul(found, factor.size), [-1]), own)
            )
        return b.reshape(found or b.value([0]), [self.size(label)])

    def same(self, *inputs: Operand, **attributes: Any) -> Sequence[ir.Value]:
        """The node itself, with other leading inputs or attributes (None removes one).

        An integer attribute may be a size that depends on the coordinates.
        """
        node = self._node
        by_rank = {name: size for name, size in attributes.items() if isinstance(size, Expr)}
        attributes |= {
            name: substitute(size, dict.fromkeys(symbols(size), 0))
            for name, size in by_rank.items()
        }
        merged = {n: a for n, a in (dict(node.attributes) | attributes).items() if a is not None}
        like = [
            (value.dtype, self.result_shape(at) if value.name else None)
            for at, value in enumerate(node.outputs)
        ]
        results = self.b.node(
            node.op_type,
            [*inputs, *self.inputs[len(inputs) :]],
            merged,
            results=[bool(value.name) for value in node.outputs],
            domain=node.domain,
            like=like,
        )
        if by_rank:
            texts = {name: str(size) for name, size in by_rank.items()}
            self.b.nodes[-1].metadata_props[ops.RANK_ATTRIBUTES] = json.dumps(texts)
        return results

    def once(self, value: ir.Value | None, *labels: Label) -> ir.Value | None:
        """`value` on one of the ranks that share `labels` and zero on the others, as for a bias."""
        if value is None or not self.axes(*labels):
            return value
        return self.b.where(self.b.Equal(self.group(*labels).index(), 0), value, 0)

    def window(
        self,
        x: ir.Value,
        dim: int,
        label: Label,
        length: Size,
        wanted: RangePerRank,
    ) -> ir.Value:
        """Any range of a dimension that the resized `label` splits, from the ranks that hold it.

        `length` is the dimension's global length. `wanted` gives each rank's start and stop, with
        `0 <= start <= stop <= length`.
        """

        def held(at: Coordinates) -> tuple[Size, Size]:
            first, count = self.extent(label, length, at)
            return first, first + count

        if not self.axes(label):
            start, stop = wanted(self.me)
            return self.b.Slice(x, [start], [stop], [dim])
        if all(held(at) == wanted(at) for at in self.group(label).members):
            return x
        return self.group(label).exchange_ranges(x, dim, held, wanted)

    def unless_empty(
        self,
        count: Size,
        build: Callable[[], Sequence[ir.Value]],
        empty: Callable[[Builder], Sequence[ir.Value]] | None = None,
    ) -> Sequence[ir.Value]:
        """What `build` makes, or `empty` on a rank where `count` is 0. Neither may communicate.

        By default, `empty` gives zeros for the node's results.
        """
        if self._never_zero(count):
            return build()
        outer = self.b

        def build_inside(inner: Builder) -> Sequence[ir.Value]:
            self.b = inner
            results = build()
            self.b = outer
            return results

        def zeros(b: Builder) -> list[ir.Value]:
            return [self.filled(b, at) for at in self._used]

        return outer.branch(outer.Greater(count, 0), build_inside, empty or zeros)

    def results_unless_empty(
        self,
        count: Size,
        build: Callable[[], Sequence[ir.Value | None]],
        empty: Callable[[Builder, int], ir.Value] | None = None,
    ) -> list[ir.Value | None]:
        """The same for results by position, where the node may leave some out."""
        used = self._used

        def build_used() -> list[ir.Value]:
            return [value for at, value in enumerate(build()) if at in used and value is not None]

        made = self.unless_empty(
            count, build_used, lambda b: [(empty or self.filled)(b, at) for at in used]
        )
        by_position = dict(zip(used, made, strict=True))
        return [by_position.get(at) for at in range(len(self._node.outputs))]

    def filled(self, b: Builder, index: int = 0, number: float = 0) -> ir.Value:
        """A rank's part of a result, with `number` everywhere."""
        return b.full(self.result_shape(index), number, self._node.outputs[index].dtype)

    def _never_zero(self, count: Size) -> bool:
        last = {str(self.me[axis]): size - 1 for axis, size in self.mesh.items()}
        first = dict.fromkeys(last, 0)
        # Shards only shrink along an axis, but a halo's length may also grow.
        ends = (substitute(count, corner) for corner in (first, last))
        return all(isinstance(end, int) and end > 0 for end in ends)
