"""onnx_ir has no map type, so a type that holds a map passes through it as an opaque one."""

import onnx

from graphshard.format import ops


def hide_maps(model: onnx.ModelProto) -> None:
    for kind in (value.type for value in ops.values(model.graph)):
        if _holds_map(kind):
            name = kind.SerializeToString().hex()
            kind.opaque_type.domain, kind.opaque_type.name = ops.DOMAIN, name


def restore_maps(model: onnx.ModelProto) -> None:
    for kind in (value.type for value in ops.values(model.graph)):
        if kind.opaque_type.domain == ops.DOMAIN:
            kind.ParseFromString(bytes.fromhex(kind.opaque_type.name))


def _holds_map(kind: onnx.TypeProto) -> bool:
    field = kind.WhichOneof("value")
    nests = field in ("sequence_type", "optional_type")
    return _holds_map(getattr(kind, field).elem_type) if nests else field == "map_type"
