"""Adapters in TRAINED: merged into float weights, beside quantized ones, or in a file apart."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.graph.program import Program, remove_node
from graphshard.graph.publish import IR_VERSION
from graphshard.runtime.values import Array
from graphshard.training.lora.adapters import Adapter, Adapters, put_beside
from graphshard.training.lora.linear import Linear


@dataclass
class Merge:
    """`weight` is to be `source + left @ right`. They are one tensor, unless `source` is tied."""

    weight: ir.Value
    source: ir.Value
    left: Array
    right: Array

    def applied_to(self, pieces: Iterable[Array]) -> Iterator[Array]:
        wide, start, width = np.result_type(self.left, np.float32), 0, self.right.shape[1]
        for piece in pieces:
            first, skipped = divmod(start, width)
            start += len(piece)
            rows = self.left[first : -(-start // width)].astype(wide) @ self.right.astype(wide)
            yield piece + rows.ravel()[skipped : skipped + len(piece)]


def merge_adapters(
    model: ir.Model, adapters: Adapters, trained: Mapping[str, Array]
) -> list[Merge]:
    """Changes the nodes of `model`. Returns what is left to do to its weights."""
    if not adapters.all:
        return []
    program, merges, beside = Program(model), [], {}
    for adapter, linears in adapters.layers(model.graph).items():
        if any(linear.is_quantized for linear in linears):
            beside[adapter] = linears
            continue
        a, b = adapter.folded(trained)
        left, right = (b.T, a.T) if linears[0].flipped else (a, b)
        weight = _own_weight(program, adapter.name, linears)
        merges.append(Merge(weight, linears[0].weight, left, right))
    if beside:
        put_beside(model, beside, lambda adapter: adapter.folded(trained))
        model.ir_version = max(model.ir_version, IR_VERSION)
    return merges


def open_inputs(
    model: ir.Model, adapters: Adapters, trained: Mapping[str, Array]
) -> dict[str, Array]:
    """Make inputs of all that is trained, with the values from before as their defaults.

    Returns what to feed them.
    """
    graph, fed = model.graph, dict(trained)
    put_beside(model, adapters.layers(graph), Adapter.in_base)
    for adapter in adapters.all:
        fed.update(zip(adapter.factors, adapter.folded(trained), strict=True))
    model.ir_version = max(model.ir_version, IR_VERSION)
    for name in fed:
        home = next(each for each in model.graphs() if name in each.initializers)
        graph.register_initializer(weight := home.initializers.pop(name))
        assert weight.const_value is not None
        dtype, shape = weight.const_value.dtype, weight.const_value.shape.numpy()
        weight.dtype, weight.shape = dtype, ir.Shape(shape)
        fed[name] = fed[name].astype(dtype.numpy()).reshape(shape)
        if not weight.is_graph_input():
            graph.inputs.append(weight)
    return fed


def write_adapter(scratch: Path, path: PathLike, arrays: Mapping[str, Array]) -> None:
    """Write to `scratch` what will be `path`."""
    values = {name: _ort_value(array) for name, array in arrays.items()}
    adapter = onnxruntime.AdapterFormat()
    adapter.set_parameters(values)
    try:
        adapter.export_adapter(str(scratch))
        onnxruntime.AdapterFormat.read_adapter(str(scratch))  # a full disk shows no sooner
    except RuntimeError as error:
        raise InputError(f"cannot write {path}: {error}") from None


def _ort_value(array: Array) -> onnxruntime.OrtValue:
    """By its bits, since onnxruntime takes no array of bfloat16."""
    bits, dtype = array.view(f"u{array.itemsize}").copy(), ir.DataType.from_numpy(array.dtype)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(dtype))


def _own_weight(program: Program, name: str, linears: list[Linear]) -> ir.Value:
    """The weight of these nodes, or a copy that they now read if others read it too."""
    weight = linears[0].weight
    forms = [weight, *(node.outputs[0] for each in linears for node in each.path)]
    operands = {(each.node, 1) for each in linears} | {(n, 0) for e in linears for n in e.path}
    if not any(f.is_graph_output() or not operands.issuperset(f.uses()) for f in forms):
        return weight
    assert weight.const_value is not None
    copy = program.initializer(f"{name}.merged", weight.const_value)
    for linear in linears:
        form, graph = copy, linear.node.graph
        assert graph is not None
        for node in linear.path:
            result = ir.Value(name=program.name(f"{node.outputs[0].name}/merged"))
            step = ir.node(
                node.op_type, [form, *node.inputs[1:]], node.attributes, outputs=[result]
            )
            graph.insert_before(linear.node, step)
            form = result
        linear.node.replace_input_with(1, form)
    for node in (node for linear in linears for node in reversed(linear.path)):
        if node.graph and not (node.outputs[0].uses() or node.outputs[0].is_graph_output()):
            remove_node(node)
    return copy
