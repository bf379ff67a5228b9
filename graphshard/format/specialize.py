"""One rank's view of the SPMD graph."""

import hashlib
import json
from functools import cache

import numpy as np
import onnx

from graphshard.format import ops
from graphshard.format.stages import stage_graph, stage_of
from graphshard.sharding import Mesh
from graphshard.sharding.size import Size, parse, static, substitute
from graphshard.sharding.spec import COORDINATE_PREFIX


def specialize(graph: onnx.GraphProto, mesh: Mesh, rank: int, entropy: int = 0) -> onnx.GraphProto:
    """A copy of `graph` for `rank`: only collectives and weight inputs remain to be dealt with.

    Other stages' nodes and outputs are dropped. Coordinates become initializers, also within shapes
    and attributes, and Scatter becomes Slice.
    `entropy` seeds the random ops that have no seed, and must be the same on all ranks.
    """
    own = stage_graph(graph, stage_of(mesh, rank))
    coordinates = {COORDINATE_PREFIX + axis: at for axis, at in mesh.coordinates(rank).items()}

    @cache
    def here(text: str) -> Size:
        return substitute(parse(text), coordinates)

    for index, value in reversed(list(enumerate(own.input))):
        if value.name in coordinates:
            own.initializer.append(_vector(value.name, coordinates[value.name]))
            del own.input[index]
    for part in list(ops.graphs(own)):
        for value in (*part.value_info, *part.input, *part.output):
            for dim in value.type.tensor_type.shape.dim:
                if any(name in dim.dim_param for name in coordinates):
                    size = here(dim.dim_param)
                    if isinstance(size, int):
                        dim.dim_value = size
                    else:
                        dim.dim_param = str(size)
        for node in part.node:
            by_rank = json.loads(ops.metadata(node).get(ops.RANK_ATTRIBUTES, "{}"))
            for attribute in node.attribute:
                if attribute.name in by_rank:
                    (attribute.i,) = static([here(by_rank[attribute.name])])
            if stream := ops.metadata(node).get(ops.STREAM):
                _seed(node, here(stream), entropy)
            if ops.is_op(node, ops.SCATTER):
                along = _vector(
                    f"{node.output[0]}/dim", onnx.helper.get_node_attr_value(node, "dim")
                )
                own.initializer.append(along)
                node.domain, node.op_type = "", "Slice"
                node.input.append(along.name)
                del node.attribute[:]
    return own


def _seed(node: onnx.NodeProto, stream: Size, entropy: int) -> None:
    """Hashed, because onnxruntime's streams from nearby seeds are multiples of one another."""
    given = next((attribute for attribute in node.attribute if attribute.name == "seed"), None)
    source = (given.i, given.f) if given else (entropy, node.output[0])
    # Three bytes, which a float attribute holds exactly.
    seed = int.from_bytes(hashlib.sha256(repr((source, stream)).encode()).digest()[:3])
    if given:
        node.attribute.remove(given)
    typed = seed if node.op_type == "Dropout" else float(seed)
    node.attribute.append(onnx.helper.make_attribute("seed", typed))


def _vector(name: str, number: int) -> onnx.TensorProto:
    return onnx.numpy_helper.from_array(np.array([number], np.int64), name)
