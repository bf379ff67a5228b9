"""Writing TRAINED: the original model with new weights, in inference mode."""

from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphshard.errors import RunError
from graphshard.format.external import choose_data_file
from graphshard.format.files import PathLike, atomic_together, check_output, check_room_beside
from graphshard.graph.modes import draws, stop_training, trains
from graphshard.graph.publish import IR_VERSION, is_large
from graphshard.graph.stored import check_unchanged
from graphshard.runtime.values import Array
from graphshard.training.compile.own_loss import set_loss_aside
from graphshard.training.compile.stored import read_bytes
from graphshard.training.compile.task import Task

_ALIGNMENT = 64


def check_trained_output(task: Task, path: Path, sources: Iterable[PathLike]) -> None:
    check_output(path, *sources)
    if task.data_files:  # then TRAINED has external data too
        check_room_beside(path)


def write_trained(
    task: Task, path: Path, changed: Collection[str], fetch: Callable[[str], Iterable[Array]]
) -> None:
    """Calls `fetch` for each of `changed`, in that order. External data goes a piece at a time."""
    model = task.model.clone()
    _set_inference_mode(model)
    stored = [weight for graph in model.graphs() for weight in graph.initializers.values()]
    by_name = {weight.name: weight for weight in reversed(stored)}
    new = dict.fromkeys(by_name[name] for name in changed)
    targets = [choose_data_file(path, task.data_files), path] if task.data_files else [path]
    with atomic_together(targets) as (*data, scratch):
        for weight in (*new, *(weight for weight in stored if weight not in new)):
            name, old = weight.name or "", weight.const_value
            assert old is not None
            pieces = _checked(name, fetch(name), old.dtype) if weight in new else None
            if data and is_large(weight):
                place = targets[0].name, *_append(data[0], pieces or read_bytes(old))
                shape = ir.Shape(old.shape.numpy())
                weight.const_value = ir.ExternalTensor(*place, old.dtype, shape=shape, name=name)
            elif pieces:
                array = np.frombuffer(b"".join(pieces), old.dtype.numpy())
                weight.const_value = ir.Tensor(
                    array.reshape(old.shape.numpy()), old.dtype, name=name
                )
        set_loss_aside(model, task.own_loss)
        scratch.write_bytes(ir.serde.serialize_model(model).SerializeToString())
        check_unchanged(task.model)


def _checked(name: str, pieces: Iterable[Array], dtype: ir.DataType) -> Iterator[bytes]:
    for piece in pieces:
        stored = piece.astype(dtype.numpy(), copy=False)
        if not np.isfinite(stored).all():
            raise RunError(f"{name!r} is no longer finite: lower --lr")
        yield stored.tobytes()


def _set_inference_mode(model: ir.Model) -> None:
    """A Dropout whose switch is an input stays in its user's hands."""
    bodies = (model.graph, *(function.graph for function in model.functions.values()))
    for node in [node for body in bodies for node in body.all_nodes() if trains(node)]:
        switch = next(iter(node.inputs[2:]), None) if node.op_type == "Dropout" else None
        if switch and switch.is_graph_input() and not switch.is_initializer():
            continue
        if switch and not draws(node):
            continue  # it is off already, and the graph that trains may read its switch too
        stop_training(node)
        model.ir_version = max(model.ir_version, IR_VERSION)
        if switch and switch.is_initializer() and not (switch.uses() or switch.is_graph_input()):
            assert switch.graph is not None
            del switch.graph.initializers[switch.name or ""]  # onnxruntime would warn of it


def _append(file: Path, pieces: Iterable[bytes]) -> tuple[int, int]:
    """The offset and the length of what was written."""
    with file.open("ab") as stream:
        stream.write(bytes(-stream.tell() % _ALIGNMENT))
        return stream.tell(), sum(map(stream.write, pieces))
