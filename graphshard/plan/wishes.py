"""The specs that a plan asks for, before anything is decided."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphshard.plan.dimensions import Dimension, Dimensions
from graphshard.rules.site import Site, shardable_shape
from graphshard.sharding import Mesh, ShardingSpec
from graphshard.sharding.size import product
from graphshard.sharding.spec import make_splits


@dataclass
class Wishes:
    mesh: Mesh
    # How each value should be split. Propagation adds to these, and a node may find better.
    specs: dict[ir.Value, ShardingSpec] = field(default_factory=dict)
    # Values that get exactly their wish, whatever it costs.
    pinned: set[ir.Value] = field(default_factory=set)
    # Weights that are stored in finer shards than they are used in, and gathered for each use.
    at_rest: dict[ir.Value, ShardingSpec] = field(default_factory=dict)
    # Splits of a site's labels that its layout must have.
    layouts: dict[Site, ShardingSpec] = field(default_factory=dict)

    def of(self, value: ir.Value) -> ShardingSpec:
        return self.specs.get(value) or ShardingSpec(self.mesh, shardable_shape(value) or ())

    def pin(self, value: ir.Value, spec: ShardingSpec) -> None:
        self.specs[value] = spec
        self.pinned.add(value)
        self.at_rest.pop(value, None)

    def seed(self, dimensions: Dimensions, run: Sequence[Dimension], axes: Sequence[str]) -> None:
        """Wish `axes` on a run of adjacent factors, taken as one, wherever it stands."""
        units = product(factor.size for factor in run)
        for value, dim, outer in dimensions.places(run) if run else ():
            splits = make_splits(self.mesh, dim, axes, outer, units)
            self.specs[value] = self.of(value).merging(splits)
