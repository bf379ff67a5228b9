"""One rank's view of the SPMD graph."""

import json
from functools import cache

import numpy as np
import onnx

from graphshard.format import ops
from graphshard.sharding import Mesh
from graphshard.sharding.size import Size, parse, substitute
from graphshard.sharding.spec import COORDINATE_PREFIX


def specialize(graph: onnx.GraphProto, mesh: Mesh, rank: int) -> onnx.GraphProto:
    """A copy of `graph` for `rank`: only collectives and weight inputs remain to be dealt with.

    Coordinates become initializers, also within shapes and attributes, and Scatter becomes Slice.
    """
    own = onnx.GraphProto()
    own.CopyFrom(graph)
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
                    attribute.i = int(str(here(by_rank[attribute.name])))
            if (node.domain, node.op_type) == (ops.DOMAIN, ops.SCATTER):
                along = _vector(
                    f"{node.output[0]}/dim", onnx.helper.get_node_attr_value(node, "dim")
                )
                own.initializer.append(along)
                node.domain, node.op_type = "", "Slice"
                node.input.append(along.name)
                del node.attribute[:]
    return own


def _vector(name: str, number: int) -> onnx.TensorProto:
    return onnx.numpy_helper.from_array(np.array([number], np.int64), name)
