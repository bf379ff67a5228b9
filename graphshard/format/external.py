"""A model's external data: reading it a piece at a time, and where to write it."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from onnx import ModelProto, TensorProto

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.files import (
    PathLike,
    check_room_beside,
    is_needed_by_a_copy,
    is_same_file,
    read_model,
)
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


def data_files(model: Path) -> set[Path]:
    """The files in its own folder that the model at `model` names, if there is one."""
    try:
        tensors = external_tensors(read_model(model)) if model.is_file() else []
    except InputError:
        return set()
    names = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    return {model.parent / name for name in names if Path(name).name == name}


def choose_data_file(model: Path, sources: Iterable[PathLike] = ()) -> Path:
    """Where a new `model` keeps its data: in MODEL.data, or else in MODEL.1.data and so on.

    A file is written over only if the model that is being replaced is its sole reader.
    """
    check_room_beside(model)
    kept = list(map(Path, sources))
    ours = re.compile(rf"{re.escape(model.name)}(\.\d+)?\.data")
    for file in sorted(data_files(model)):
        if ours.fullmatch(file.name) and not (
            file.is_symlink()
            or any(is_same_file(file, source) for source in kept)
            or is_needed_by_a_copy(model, [file])
        ):
            return file
    names = (f"{model.name}{f'.{n}' if n else ''}.data" for n in itertools.count())
    return next(file for file in map(model.with_name, names) if not os.path.lexists(file))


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
