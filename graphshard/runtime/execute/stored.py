"""A program's weights in their files."""

import os
from pathlib import Path

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo

from graphshard.format.element_types import DTYPES
from graphshard.runtime.engine import Engine
from graphshard.runtime.values import Value, read_only

_INLINE_BYTES = 1024  # shape inference cannot read external data


def locate_weights(graph: onnx.GraphProto, folder: Path) -> Path | None:
    """Point the graph's external data past any links, into the folder that is returned.

    onnxruntime follows no link that leads out of a model's folder.
    """
    places = [(t, ExternalDataInfo(t)) for t in graph.initializer if t.external_data]
    files = {name: (folder / name).resolve() for name in {place.location for _, place in places}}
    if not files:
        return None
    common = Path(os.path.commonpath([path.parent for path in files.values()]))
    for tensor, place in places:
        if (place.length or 0) <= _INLINE_BYTES:
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            with files[place.location].open("rb") as file:
                file.seek(place.offset or 0)
                tensor.raw_data = file.read(place.length)
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = str(files[place.location].relative_to(common))
    return common


def load_constant(
    engine: Engine, header: onnx.ModelProto, tensor: onnx.TensorProto, folder: Path | None
) -> Value:
    """An initializer as a value, for a reader outside any session."""
    if tensor.data_type not in DTYPES:
        model = onnx.ModelProto()
        model.CopyFrom(header)
        model.graph.initializer.append(tensor)
        model.graph.output.add(name=tensor.name)
        session = engine.open(model, folder, on_host=True)
        return session._sess.run_with_ort_values({}, [tensor.name], engine.run_options)[0]
    if not (folder and tensor.external_data):
        return read_only(onnx.numpy_helper.to_array(tensor))
    place = ExternalDataInfo(tensor)
    content = np.memmap(folder / place.location, np.uint8, "r", place.offset or 0, place.length)
    return np.asarray(content).view(DTYPES[tensor.data_type]).reshape(tensor.dims)
