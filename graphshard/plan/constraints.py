"""The specs that a plan asks for, before anything is decided."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphshard.analysis.dimensions import Dimension, Dimensions
from graphshard.format.causes import Cause, Why
from graphshard.rules.op_sharding import OpSharding, shardable_shape
from graphshard.sharding import Mesh, ShardingSpec, Split
from graphshard.sharding.size import product
from graphshard.sharding.spec import make_splits


@dataclass
class Constraints:
    mesh: Mesh
    # How each value should be split. Propagation adds to these, and a node may find better.
    specs: dict[ir.Value, ShardingSpec] = field(default_factory=dict)
    # Values that get exactly their constraint, whatever it costs.
    pinned: set[ir.Value] = field(default_factory=set)
    # Weights that are stored in finer shards than they are used in, and gathered for each use.
    at_rest: dict[ir.Value, ShardingSpec] = field(default_factory=dict)
    # Splits of an op's labels that its layout must have.
    layouts: dict[OpSharding, ShardingSpec] = field(default_factory=dict)
    # Values that are gathered along an axis where they are made. It does not spread past them.
    gathered: set[tuple[ir.Value, str]] = field(default_factory=set)
    # The axes on which a strategy has split single layers, and those on which it must not, since
    # the plan's entries go another way.
    topped_up: set[str] = field(default_factory=set)
    overridden: frozenset[str] = frozenset()
    # For `explain`: why each split is asked for, and what asks for a whole spec or for a layout.
    causes: dict[tuple[ir.Value, Split], Cause] = field(default_factory=dict)
    asked: dict[ir.Value, Cause] = field(default_factory=dict)
    annotated: set[OpSharding] = field(default_factory=set)
    # The outermost factor that each seed was meant for.
    seeds: dict[tuple[ir.Value, Split], Dimension] = field(default_factory=dict)

    def of(self, value: ir.Value) -> ShardingSpec:
        return self.specs.get(value) or ShardingSpec(self.mesh, shardable_shape(value) or ())

    def layout(self, sharding: OpSharding) -> ShardingSpec:
        return self.layouts.get(sharding) or sharding.unsplit(self.mesh)

    def pin(self, value: ir.Value, spec: ShardingSpec) -> None:
        self.specs[value] = spec
        self.pinned.add(value)
        self.at_rest.pop(value, None)
        self.gathered -= {(value, axis) for axis in self.mesh}

    def leave_whole(self, value: ir.Value, axis: str) -> None:
        """Neither ask for `axis` on a value, nor let it spread there."""
        self.gathered.add((value, axis))
        if value in self.specs:
            self.specs[value] = self.specs[value].without([axis])

    def spreading(self, value: ir.Value, spec: ShardingSpec) -> ShardingSpec:
        """`spec`, without the splits that stop at `value`."""
        stopped = [split.axis for split in spec.splits if (value, split.axis) in self.gathered]
        return spec.without(stopped) if stopped else spec

    def seed(self, dimensions: Dimensions, run: Sequence[Dimension], axes: Sequence[str]) -> None:
        """Ask for `axes` on a run of adjacent factors, taken as one, wherever it stands."""
        units = product(factor.size for factor in run)
        for value, dim, outer in dimensions.places(run) if run else ():
            self.add(value, make_splits(self.mesh, dim, axes, outer, units), run[0])

    def add(self, value: ir.Value, splits: Sequence[Split], factor: Dimension) -> None:
        """Ask for splits that a strategy means for `factor`."""
        self.specs[value] = self.of(value).merging(splits)
        for split in splits:
            self.seeds.setdefault((value, split), factor)

    def cause(self, value: ir.Value, axis: str) -> Cause:
        """Why a constraint has `axis`. What nothing else has claimed is its strategy's doing."""
        split = next(split for split in self.specs[value].splits if split.axis == axis)
        return self.causes.get((value, split)) or caused(Why.STRATEGY, value)

    def layout_cause(self, value: ir.Value, sharding: OpSharding) -> Cause:
        """For a value that follows a layout in `layouts`."""
        why = Why.ANNOTATION if sharding in self.annotated else Why.STRATEGY
        return caused(why, value, sharding.node)


def caused(
    why: Why,
    value: ir.Value,
    node: ir.Node | None = None,
    detail: str = "",
    after: Cause | None = None,
) -> Cause:
    place = (node.name or "", node.op_type) if node else ("", "")
    return Cause(why, value.name or "", *place, detail, after)
