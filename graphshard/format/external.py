"""Reading a tensor's external data, a piece at a time."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from onnx import ModelProto, TensorProto

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.weights import bits

_PIECE_BYTES = 1 << 24


def byte_count(tensor: TensorProto) -> int:
    return -(-math.prod(tensor.dims) * bits(tensor.data_type) // 8)


def external_tensors(model: ModelProto) -> list[TensorProto]:
    return [tensor for tensor in _tensors(model) if tensor.data_location == tensor.EXTERNAL]


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    nodes = list(ops.walk([*model.graph.node, *(n for f in model.functions for n in f.node)]))
    for graph in (model.graph, *(graph for node in nodes for graph in ops.subgraphs(node))):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors)


def read_external(tensor: TensorProto, folder: Path) -> Iterator[bytes]:
    """The bytes of a tensor of the model in `folder`."""
    place = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(os.path.normpath(place.get("location", "")))
    if location.is_absolute() or os.pardir in location.parts:
        raise InputError(f"the data of {tensor.name!r}, {location}, lies outside {folder}")
    path, left = folder / location, byte_count(tensor)
    try:
        with path.open("rb") as file:
            file.seek(int(place.get("offset", 0)))
            while left and (piece := file.read(min(left, _PIECE_BYTES))):
                left -= len(piece)
                yield piece
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}; keep it beside the model"
        ) from None
    if left:
        raise InputError(f"{path} is cut short: copy it again")
