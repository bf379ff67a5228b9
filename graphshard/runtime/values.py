"""What passes between the steps of a program, and how it enters and leaves onnxruntime."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

# The public wrappers add more time to each call than a small collective takes.
from onnxruntime.capi import _pybind_state

from graphshard.format.element_types import DTYPES, ELEMENT_TYPES, NUMPY_OWN

capi = _pybind_state

Array: TypeAlias = NDArray[Any]
# Numbers in host memory are a C-contiguous Array, and an empty optional is None. All else
# (accelerator memory, strings, sequences, packed integers) stays a `capi.OrtValue`.
Value: TypeAlias = Any

_TYPES = onnx.TensorProto


def is_numeric(value: Value) -> bool:
    """Whether `value` is a tensor of one of DTYPES, in any memory."""
    if isinstance(value, np.ndarray):
        return value.dtype in ELEMENT_TYPES
    return isinstance(value, capi.OrtValue) and value.is_tensor() and value.element_type() in DTYPES


def is_tensor(value: Value) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, capi.OrtValue) and value.is_tensor())


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """numpy works a name out anew each time."""
    return dtype.name


def shape_of(value: Value) -> tuple[int, ...]:
    return tuple(value.shape if isinstance(value, np.ndarray) else value.shape())


def element_type(value: Value) -> int:
    return ELEMENT_TYPES[value.dtype] if isinstance(value, np.ndarray) else value.element_type()


def borrow(array: Array) -> Value:
    """An OrtValue on the memory of `array`, which must outlive it."""
    return capi.OrtValue.ortvalue_from_numpy_with_onnx_type(array, ELEMENT_TYPES[array.dtype])


def to_host(value: Value) -> Array:
    """A numeric tensor as an array. Copies only from an accelerator."""
    if isinstance(value, np.ndarray):
        return value
    if (code := value.element_type()) in NUMPY_OWN:
        own: Array = value.numpy()
        return own
    if value.device_name().lower() == "cpu" and value.data_ptr():
        return memory_of(value).view(DTYPES[code]).reshape(value.shape())
    array = np.empty(value.shape(), DTYPES[code])
    if array.size:
        borrow(array).update_inplace(value)  # copy_tensors knows only plug-in providers
    return array


def memory_of(value: Value) -> Array:
    """The bytes of an OrtValue in host memory, not a copy of them."""
    return np.asarray(_Bytes(value)) if value.data_ptr() else np.empty(0, np.uint8)


def read_only(value: Value) -> Value:
    """`value`, marked as one that must be copied before a user gets it."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def type_name(kind: onnx.TypeProto) -> str:
    """A type as onnxruntime spells it, such as `seq(tensor(float))`."""
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_name(kind.optional_type.elem_type)})"
        case "map_type":
            key = _TYPES.DataType.Name(kind.map_type.key_type).lower()
            return f"map({key},{type_name(kind.map_type.value_type)})"
    return f"tensor({_TYPES.DataType.Name(kind.tensor_type.elem_type).lower()})"


def parse_type(name: str) -> onnx.TypeProto:
    """The reverse of `type_name`."""
    kind, inner = name.removesuffix(")").split("(", 1)
    match kind:
        case "seq":
            return onnx.helper.make_sequence_type_proto(parse_type(inner))
        case "optional":
            return onnx.helper.make_optional_type_proto(parse_type(inner))
        case "map":
            key, item = inner.split(",", 1)
            code = _TYPES.DataType.Value(key.upper())
            return onnx.helper.make_map_type_proto(code, parse_type(item))
    return onnx.helper.make_tensor_type_proto(_TYPES.DataType.Value(inner.upper()), None)


class _Bytes:
    """Shows numpy the memory of an OrtValue, and keeps it alive."""

    def __init__(self, value: Value) -> None:
        self._owner = value
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (value.tensor_size_in_bytes(),),
            "data": (value.data_ptr(), False),
        }
