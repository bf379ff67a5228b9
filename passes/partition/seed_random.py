"""Make random ops agree among replicas and differ among shards.

    x: [batch:dp, 64]     on dp=2,tp=2
    y = RandomNormalLike (x)             →     y = RandomNormalLike (x)     stream: coordinate_dp

A rank derives the node's seed from its stream as it loads the graph. A seeded node that nothing
splits keeps its seed, and so draws the unsharded model's numbers.
"""

import onnx_ir as ir

from graphshard.format import ops
from graphshard.graph.builder import Builder
from graphshard.graph.facts import all_nodes, constant_of
from graphshard.graph.op import Op
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import Layouts
from graphshard.sharding.size import Size
from graphshard.sharding.spec import own_coordinates

_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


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


def keep_dropout(b: Builder, op: Op) -> ir.Value | None:
    """onnxruntime removes an inner Dropout whose mask nothing reads, even in training mode."""
    read = any(mask.uses() or mask.is_graph_output() for mask in op.outputs[1:])
    if read or not draws(op.node):
        return None
    dropped, mask = b.node("Dropout", op.inputs, op.node.attributes, results=2)
    return b.where(mask, dropped, 0)


def draws(node: ir.Node) -> bool:
    """In any version of the op, since replicas that drew apart would be wrong."""
    if node.domain:
        return False
    if node.op_type == "Dropout" and (op := Op(node)).has(2):
        training = constant_of(op.input(2))
        return training is None or bool(training.any())
    return node.op_type in _RANDOM
