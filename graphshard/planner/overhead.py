"""What onnxruntime holds on a rank beyond its tensors. docs/planner.md has the measurements."""

from collections import defaultdict

import onnx

from graphshard.format import ops
from graphshard.planner.costs import Costs
from graphshard.planner.work import at

_SESSIONS = 5_000_000
_ARENA_SLACK = 0.3  # of the activations: freed blocks get cut up, and views are copied at borders


def overhead_bytes(activations: int) -> int:
    return _SESSIONS + round(_ARENA_SLACK * activations)


def tied_bytes(costs: Costs, graph: onnx.GraphProto, rank: int) -> int:
    """The tables that inference maps to look rows up, and packs again for one product."""
    readers = defaultdict(list)
    for node in ops.walk(graph.node):
        by_column = node.op_type == "Gather" and any(axis.i for axis in node.attribute)
        for name in costs.weights.intersection(node.input):
            readers[name].append("columns" if by_column else node.op_type)
    tied = (
        name
        for name, kinds in readers.items()
        if "Gather" in kinds and [k for k in kinds if k != "Gather"] in (["Gemm"], ["MatMul"])
    )
    return at(costs.total(tied), rank)
