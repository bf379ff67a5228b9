"""Make random ops agree among replicas and differ among shards.

    x: [batch:dp, 64]     on dp=2,tp=2
    y = RandomNormalLike (x)             →     y = RandomNormalLike (x)     stream: coordinate_dp

A rank derives the node's seed from its stream as it loads the graph. A seeded node that nothing
splits keeps its seed, and so draws the unsharded model's numbers.
"""

from graphshard.format import ops
from graphshard.graph.facts import all_nodes
from graphshard.graph.modes import draws
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import Layouts
from graphshard.sharding.size import Size
from graphshard.sharding.spec import own_coordinates


class SeedRandom(Pass):
    name = "seed_random"
    requires = GraphState.LOWERED

    layouts: Layouts

    def run(self) -> None:
        mesh = self.mesh
        me = own_coordinates(mesh)
        for node in filter(draws, all_nodes(self.graph)):
            splits = self.layouts.spec(node.outputs[0]).ordered_splits
            stream: Size = 0
            for split in splits:
                stream = stream * mesh[split.axis] + me[split.axis]
            if splits or "seed" not in node.attributes:
                node.metadata_props[ops.STREAM] = str(stream)
