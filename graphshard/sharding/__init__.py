"""Meshes, sharding specs and the cheapest way between two specs. Knows no graph."""

from graphshard.sharding.mesh import Mesh
from graphshard.sharding.reshard import ReshardStep, reshard_cost, reshard_steps
from graphshard.sharding.spec import ShardingSpec, Split

__all__ = ["Mesh", "ReshardStep", "ShardingSpec", "Split", "reshard_cost", "reshard_steps"]
