"""Reading the user's model. External weights stay on disk until their bytes are asked for."""

import os
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.files import LFS_POINTER, PathLike, read_model
from graphshard.garbage import paused_collection
from graphshard.graph.constants import settle_constants
from graphshard.graph.facts import subgraphs
from graphshard.graph.maps import hide_maps
from graphshard.graph.stored import FileTensor

MAX_NESTING = 24  # protobuf itself reads about 30 levels of subgraphs
SMALL_BYTES = 1024  # a smaller constant is held in memory and in the graph
SOURCE = "source"  # in a main graph's `meta`, the file that it was read from


@paused_collection()
def load_model(path: PathLike, *, weights: bool = True) -> tuple[ir.Model, set[Path]]:
    """The model, and the files that its external data lies in.

    Without `weights`, a file that holds only large tensors need not be there.
    """
    proto = read_model(path)
    if ops.MANIFEST in ops.metadata(proto):
        raise InputError(f"{path} is already sharded: give the model that it was made from")
    settle_constants(Path(path), proto)
    hide_maps(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(f"{path} is not a valid ONNX model: {cause}") from None
    _check_structure(path, model.graph, depth=0)
    model.graph.meta[SOURCE] = Path(path)
    return model, _attach_external_data(Path(path), model, weights)


def _check_structure(path: PathLike, graph: ir.Graph, depth: int) -> None:
    if depth > MAX_NESTING:
        raise InputError(f"{path} nests subgraphs deeper than the limit of {MAX_NESTING}")
    for value in (*graph.outputs, *(value for node in graph for value in node.inputs)):
        if value and not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise InputError(f"{path} is not a valid ONNX model: nothing produces {value.name!r}")
    for node in graph:
        for inner in subgraphs(node):
            _check_structure(path, inner, depth + 1)


def _attach_external_data(path: Path, model: ir.Model, weights: bool) -> set[Path]:
    files: dict[str, Path] = {}

    def attach(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        location = os.fspath(tensor.location)
        if not (weights or tensor.nbytes < SMALL_BYTES or (path.parent / location).exists()):
            return FileTensor(path.parent / location, 0, tensor)
        if location not in files:
            files[location] = _data_file(path, location)
        file, offset = files[location], tensor.offset or 0
        if offset < 0 or offset + tensor.nbytes > file.stat().st_size:
            raise InputError(f"the data file {file} is cut short: it ends before {tensor.name!r}")
        stored = FileTensor(file.absolute(), offset, tensor)
        if tensor.nbytes < SMALL_BYTES:
            return ir.tensor(np.array(stored.numpy()), tensor.dtype, tensor.name)
        return stored

    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = attach(value.const_value)
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, attach(attribute.value))
    return set(files.values())


def _data_file(model: Path, location: str) -> Path:
    file = model.parent / location
    # In a Hugging Face cache, the model and its data are both links into one folder of blobs.
    homes = model.parent.resolve(), model.resolve().parent
    escapes = Path(location).is_absolute() or ".." in Path(os.path.normpath(location)).parts
    if escapes or not any(map(file.resolve().is_relative_to, homes)):
        raise InputError(f"{model} keeps data at {location!r}, outside its folder: move it inside")
    try:
        with file.open("rb") as stream:
            start = stream.read(len(LFS_POINTER))
    except OSError as error:
        raise InputError(
            f"cannot read {file}, the external data of {model}: {error.strerror}"
        ) from None
    if start == LFS_POINTER:
        raise InputError(f"{file} is a Git LFS pointer, not the weights: run `git lfs pull`")
    return file
