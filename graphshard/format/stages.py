"""Which pipeline stages run a node, and the part of a graph that one stage runs."""

from collections.abc import Iterable

import onnx

from graphshard.format import ops
from graphshard.sharding import Mesh

AXIS = "pp"
Stages = tuple[int, ...]


def stage_count(mesh: Mesh) -> int:
    return mesh.get(AXIS, 1)


def stage_of(mesh: Mesh, rank: int) -> int:
    return mesh.coordinates(rank).get(AXIS, 0)


def on_stage(mesh: Mesh, rank: int, stage: int) -> int:
    """The rank of `stage` that has the place of `rank` on every other axis."""
    return mesh.group(rank, AXIS)[stage] if AXIS in mesh else rank


def includes(stages: Iterable[int], stage: int) -> bool:
    """No stages stand for all."""
    return not stages or stage in stages


def write_stages(stages: Iterable[int]) -> str:
    return ",".join(map(str, sorted(stages)))


def read_stages(text: str) -> Stages:
    return tuple(map(int, text.split(","))) if text else ()


def stages_of(node: onnx.NodeProto) -> Stages:
    return read_stages(ops.metadata(node).get(ops.STAGES, ""))


def makers(graph: onnx.GraphProto) -> dict[str, Stages]:
    """The stages that have each result of a node, unless all do."""
    staged = ((node, stages_of(node)) for node in graph.node)
    return {name: stages for node, stages in staged if stages for name in node.output}


def data_readers(graph: onnx.GraphProto) -> dict[str, set[int]]:
    """The stages that read more of each input than its shape. Stage 0 passes one through."""
    outputs = {value.name for value in graph.output}
    found = {value.name: {0} if value.name in outputs else set() for value in graph.input}
    for node in graph.node:
        measures = not node.domain and node.op_type in ("Shape", "Size")
        for name in () if measures else {n for inner in ops.walk([node]) for n in inner.input}:
            found.get(name, set()).update(stages_of(node))
    return found


def stage_graph(graph: onnx.GraphProto, stage: int) -> onnx.GraphProto:
    """A copy of `graph` without the other stages' nodes, constants and outputs."""
    own = onnx.GraphProto()
    elsewhere = {name for name, stages in makers(graph).items() if stage not in stages}
    if not elsewhere:
        own.CopyFrom(graph)
        return own
    own.name = graph.name
    own.node.extend(node for node in graph.node if includes(stages_of(node), stage))
    for node in own.node:
        if ops.is_op(node, ops.RECV) and node.input[0] in elsewhere:
            del node.input[:]
    own.input.extend(graph.input)
    own.output.extend(value for value in graph.output if value.name not in elsewhere)
    read = {name for node in ops.walk(own.node) for name in node.input}
    read.update(value.name for value in graph.input)
    own.initializer.extend(tensor for tensor in graph.initializer if tensor.name in read)
    own.sparse_initializer.extend(s for s in graph.sparse_initializer if s.values.name in read)
    own.value_info.extend(value for value in graph.value_info if value.name not in elsewhere)
    return own
