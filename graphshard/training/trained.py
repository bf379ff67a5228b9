"""Writing TRAINED: the original model with new weights, in inference mode."""

from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphshard.errors import RunError
from graphshard.format.files import atomic_together
from graphshard.graph.modes import stop_training, trains
from graphshard.graph.publish import IR_VERSION, is_large
from graphshard.runtime.values import Array
from graphshard.training.task import Task


def data_file(task: Task, path: Path) -> list[Path]:
    """TRAINED has external data if the original has."""
    return [path.with_name(f"{path.name}.data")] if task.data_files else []


def write_trained(
    task: Task, path: Path, changed: Collection[str], fetch: Callable[[str], Array]
) -> None:
    """Calls `fetch` for each of `changed`, in that order."""
    model = task.model.clone()
    _set_inference_mode(model)
    stored = [weight for graph in model.graphs() for weight in graph.initializers.values()]
    by_name = {weight.name: weight for weight in reversed(stored)}
    new = dict.fromkeys(by_name[name] for name in changed)
    targets = [*data_file(task, path), path]
    with atomic_together(targets) as (*data, scratch):
        for weight in (*new, *(weight for weight in stored if weight not in new)):
            if weight in new:
                assert weight.const_value is not None
                dtype = weight.const_value.dtype
                array = fetch(weight.name or "").astype(dtype.numpy(), copy=False)
                if not np.isfinite(array).all():
                    raise RunError(f"{weight.name!r} is no longer finite: lower --lr")
                weight.const_value = ir.Tensor(array, dtype, name=weight.name)
            if data and is_large(weight):
                _move_out(weight, data[0], targets[0].name)
        for file in data:
            file.touch()
        scratch.write_bytes(ir.serde.serialize_model(model).SerializeToString())


def _set_inference_mode(model: ir.Model) -> None:
    """A Dropout whose switch is an input stays in its user's hands."""
    bodies = (model.graph, *(function.graph for function in model.functions.values()))
    for node in [node for body in bodies for node in body.all_nodes() if trains(node)]:
        switch = next(iter(node.inputs[2:]), None) if node.op_type == "Dropout" else None
        if switch and switch.is_graph_input() and not switch.is_initializer():
            continue
        stop_training(node)
        model.ir_version = max(model.ir_version, IR_VERSION)
        if switch and switch.is_initializer() and not (switch.uses() or switch.is_graph_input()):
            assert switch.graph is not None
            del switch.graph.initializers[switch.name or ""]  # onnxruntime would warn of it


def _move_out(weight: ir.Value, file: Path, location: str) -> None:
    tensor = weight.const_value
    assert tensor is not None
    with file.open("ab") as stream:
        stream.write(bytes(-stream.tell() % 64))
        offset = stream.tell()
        length = stream.write(tensor.tobytes())
    weight.const_value = ir.ExternalTensor(
        location,
        offset,
        length,
        tensor.dtype,
        shape=ir.Shape(tensor.shape.numpy()),
        name=weight.name or "",
    )
