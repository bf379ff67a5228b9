"""Writing TRAINED: the original model with new weights, in inference mode."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphshard.errors import InputError, RunError
from graphshard.format.external import choose_data_file
from graphshard.format.files import (
    MAX_MODEL_BYTES,
    PathLike,
    atomic,
    atomic_together,
    check_output,
    check_room_beside,
)
from graphshard.graph.modes import draws, stop_training, trains
from graphshard.graph.publish import IR_VERSION, is_large
from graphshard.graph.stored import check_unchanged
from graphshard.runtime.values import Array
from graphshard.training.compile.own_loss import set_loss_aside
from graphshard.training.compile.stored import read_bytes, read_pieces
from graphshard.training.compile.task import Task
from graphshard.training.lora.saving import merge_adapters, open_inputs, write_adapter

_ALIGNMENT = 64


def check_trained_output(
    task: Task, path: Path, sources: Collection[PathLike], adapter: PathLike | None = None
) -> None:
    check_output(path, *sources)
    if task.data_files:  # then TRAINED has external data too
        check_room_beside(path)
    if adapter is not None:
        data = [choose_data_file(path, task.data_files)] if task.data_files else []
        check_adapter_output(task, adapter, [*sources, path, *data])


def check_adapter_output(task: Task, adapter: PathLike, others: Iterable[PathLike]) -> None:
    if not task.adapters.all:
        raise InputError("--adapter needs --lora RANK")
    trained = (weight for weight in task.weights if not weight.frozen)
    if 4 * sum(math.prod(weight.shape) for weight in trained) > MAX_MODEL_BYTES:
        raise InputError("an adapter file holds up to 2 GB: train less, or leave out --adapter")
    check_output(adapter, *others)


def in_order(task: Task, changed: Iterable[str]) -> list[str]:
    """As `write_trained` fetches them: first those that merging needs."""
    merged = task.adapters.names() | task.adapters.weights()
    return sorted(changed, key=lambda name: name not in merged)


def write_trained(
    task: Task,
    path: Path,
    changed: Collection[str],
    fetch: Callable[[str], Iterable[Array]],
    adapter: PathLike | None = None,
) -> None:
    """Calls `fetch` once for each of `changed`. External data goes a piece at a time."""
    model, adapters = task.model.clone(), task.adapters
    _set_inference_mode(model)
    merged, names = adapters.names() | adapters.weights(), in_order(task, changed)
    whole = [name for name in names if adapter is not None or name in merged]
    held = {name: _finite(name, np.concatenate([*fetch(name)])) for name in whole}
    if adapter is not None:
        fed = open_inputs(model, adapters, held)
        with atomic(adapter) as scratch:  # it gets its name only once TRAINED has
            write_adapter(scratch, adapter, {name: _finite(name, fed[name]) for name in fed})
            _write_model(task, model, path, {})
        return
    stored = [weight for graph in model.graphs() for weight in graph.initializers.values()]
    by_name = {weight.name: weight for weight in reversed(stored)}
    new: dict[ir.Value, Iterable[Array]] = {
        by_name[name]: [held[name]] if name in held else fetch(name)
        for name in names
        if name in by_name
    }
    trained = dict(new)
    for merge in merge_adapters(model, adapters, held):
        assert merge.source.const_value is not None
        pieces = trained.get(merge.source) or read_pieces(merge.source.const_value)
        new[merge.weight] = merge.applied_to(pieces)
    _write_model(task, model, path, new)


def _write_model(
    task: Task, model: ir.Model, path: Path, new: Mapping[ir.Value, Iterable[Array]]
) -> None:
    stored = [weight for graph in model.graphs() for weight in graph.initializers.values()]
    targets = [choose_data_file(path, task.data_files), path] if task.data_files else [path]
    with atomic_together(targets) as (*data, scratch):
        for weight in (*new, *(weight for weight in stored if weight not in new)):
            name, old = weight.name or "", weight.const_value
            assert old is not None
            pieces = _checked(name, new[weight], old.dtype) if weight in new else None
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
    return (_finite(name, piece.astype(dtype.numpy(), copy=False)).tobytes() for piece in pieces)


def _finite(name: str, array: Array) -> Array:
    if not np.isfinite(array).all():
        raise RunError(f"{name!r} is no longer finite: lower --lr")
    return array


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
