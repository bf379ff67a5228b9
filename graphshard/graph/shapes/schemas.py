"""Result types and shapes from the op schemas of ONNX and onnxruntime."""

from collections.abc import Hashable, Mapping
from functools import cache
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from graphshard.graph.facts import constant_of, shape_of
from graphshard.graph.shapes.size_rules import Dims
from graphshard.sharding.size import parse


class Inferred(NamedTuple):
    type: ir.TypeProtocol | None
    dims: Dims | None


class Schemas:
    """ONNX's inference of one node. Layers repeat, so answers are kept."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self._answers: dict[Hashable, list[Inferred]] = {}

    def infer(self, node: ir.Node) -> list[Inferred] | None:
        """None for an op that ONNX does not know. Raises what ONNX raises for an invalid node."""
        schema = _onnx_schema(node.op_type, self._opsets.get(node.domain, 1), node.domain)
        if schema is None or any(value and _is_untyped(value) for value in node.inputs):
            return None
        key = (
            node.op_identifier(),
            tuple((name, _hashable(attribute)) for name, attribute in node.attributes.items()),
            tuple(value and _signature(value) for value in node.inputs),
            tuple(bool(value.name) for value in node.outputs),
        )
        if key not in self._answers:
            self._answers[key] = self._ask(schema, node)
        return self._answers[key]

    def _ask(self, schema: onnx.defs.OpSchema, node: ir.Node) -> list[Inferred]:
        types, constants = {}, {}
        for value in filter(None, node.inputs):
            assert value.name and value.type
            types[value.name] = proto = onnx.TypeProto()
            ir.serde.serialize_type_into(proto, value.type)
            if (shape := shape_of(value)) is not None:
                dims = [size if isinstance(size, int) else str(size) for size in shape]
                proto.CopyFrom(onnx.helper.make_tensor_type_proto(value.dtype or 0, dims))
            if (array := constant_of(value)) is not None:
                constants[value.name] = onnx.numpy_helper.from_array(array)
        opsets = [onnx.helper.make_opsetid(*entry) for entry in self._opsets.items()]
        found = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, constants, opset_imports=opsets
        )
        return [_read(found.get(value.name or "", onnx.TypeProto())) for value in node.outputs]


def is_known(node: ir.Node) -> bool:
    """Whether ONNX has such an op, or onnxruntime still has one of its own."""
    if onnx.defs.has(node.op_type, node.domain):
        return True
    own = _runtime_schemas().get((node.domain, node.op_type))
    return own is not None and not own.deprecated


def runtime_result_types(node: ir.Node) -> list[ir.DataType | None]:
    """Element types of an op that only onnxruntime knows, where its schema fixes them."""
    schema = _runtime_schemas().get((node.domain, node.op_type))
    if schema is None or not schema.outputs:
        return [None] * len(node.outputs)
    bound = {
        constraint.type_param_str: constraint.allowed_type_strs[0]
        for constraint in schema.type_constraints
        if len(constraint.allowed_type_strs) == 1
    }
    for formal, value in zip(schema.inputs, node.inputs, strict=False):
        if value is not None and value.dtype is not None:
            bound[formal.typeStr] = f"tensor({value.dtype.name.lower()})"
    by_name = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}
    formals = (schema.outputs[min(at, len(schema.outputs) - 1)] for at in range(len(node.outputs)))
    return [by_name.get(bound.get(formal.typeStr, formal.typeStr)) for formal in formals]


@cache
def _runtime_schemas() -> dict[tuple[str, str], Any]:
    from onnxruntime.capi import onnxruntime_pybind11_state as runtime

    schemas = sorted(runtime.get_all_operator_schema(), key=lambda schema: schema.since_version)
    return {(schema.domain, schema.name): schema for schema in schemas}


@cache
def _onnx_schema(op_type: str, version: int, domain: str) -> onnx.defs.OpSchema | None:
    known = onnx.defs.has(op_type, version, domain)
    return onnx.defs.get_schema(op_type, version, domain) if known else None


def _is_untyped(value: ir.Value) -> bool:
    return value.type is None or isinstance(value.type, ir.OpaqueType)


def _signature(value: ir.Value) -> Hashable:
    array = constant_of(value)
    return repr(value.type), shape_of(value), None if array is None else array.tobytes()


def _hashable(attribute: ir.Attr) -> Hashable:
    if attribute.type == ir.AttributeType.TENSOR:
        return attribute.value.dtype, attribute.value.shape.numpy()
    return repr(attribute.value)


def _read(proto: onnx.TypeProto) -> Inferred:
    if proto.HasField("map_type") or proto.sequence_type.elem_type.HasField("map_type"):
        return Inferred(None, None)  # onnx_ir has no map type
    dims = None
    if proto.tensor_type.HasField("shape"):
        dims = [
            dim.dim_value
            if dim.HasField("dim_value")
            else parse(dim.dim_param)
            if dim.dim_param
            else None
            for dim in proto.tensor_type.shape.dim
        ]
    if proto.HasField("tensor_type") and not proto.tensor_type.elem_type:
        return Inferred(None, dims)
    return Inferred(ir.serde.deserialize_type_proto_for_type(proto), dims)
