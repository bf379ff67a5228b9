"""Inputs that have a default, which a run may feed (docs/runtime.md).

One of a fixed shape becomes a weight whose elements no pass may read, so it rests in shards. One
whose shape may change stays an input. One that decides other shapes becomes a constant.
"""

from collections.abc import Container
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from graphshard.format.element_types import NUMPY_OWN
from graphshard.format.manifest import FrozenInput
from graphshard.graph.facts import set_contents
from graphshard.graph.publish import is_large

OVERRIDABLE = "overridable"  # in the `meta` of such a weight
_DEFAULTS = "defaults"
_ARITHMETIC = {"Add", "Cast", "Div", "Equal", "Greater", "Less", "Max", "Min", "Mul", "Sub"}
_SIZED_BY_FLOATS = {"OneHot", "Range", "Resize", "Upsample"}


@dataclass
class Defaults:
    of_inputs: list[onnx.TensorProto] = field(default_factory=list)
    frozen: list[FrozenInput] = field(default_factory=list)


def defaults_of(graph: ir.Graph) -> Defaults:
    found: Defaults = graph.meta.setdefault(_DEFAULTS, Defaults())
    return found


def open_defaults(graph: ir.Graph, fed: Container[str]) -> None:
    """Those that are `fed` in the typical inputs are never made constants."""
    defaults = defaults_of(graph)
    for value in [value for value in graph.inputs if value.is_initializer()]:
        name, tensor = value.name or "", value.const_value
        assert tensor is not None
        is_fixed = value.shape == tensor.shape or (is_large(value) and name not in fed)
        is_read = value.uses() and not value.is_graph_output()
        if is_fixed and is_read and tensor.dtype in NUMPY_OWN and not _decides_shapes(value):
            value.meta[OVERRIDABLE] = True
            set_contents(value, None)
        elif name in fed or not (is_large(value) or _decides_shapes(value)):
            defaults.of_inputs.append(ir.serde.serialize_tensor(_in_memory(tensor, name)))
            del graph.initializers[name]
            value.const_value = None
        else:
            defaults.frozen.append(
                FrozenInput(name, int(tensor.dtype), tuple(tensor.shape.numpy()))
            )


def _decides_shapes(value: ir.Value) -> bool:
    """Some exporters list every constant as an input, such as the target of a Reshape."""
    readers = {node.op_type for node in value.consumers()}
    indexes = value.dtype == ir.DataType.INT64 and not readers <= _ARITHMETIC
    return not is_large(value) and (indexes or not readers.isdisjoint(_SIZED_BY_FLOATS))


def _in_memory(tensor: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
    return tensor if tensor.dtype.is_string() else ir.tensor(tensor.numpy(), tensor.dtype, name)
