"""Between onnxruntime's OrtValues and what `run` takes and gives."""

from functools import cache
from typing import Any

import numpy as np
import onnxruntime as ort

from graphshard.dropin.ort_options import refusal
from graphshard.format.element_types import ELEMENT_TYPES
from graphshard.runtime.engine import Engine
from graphshard.runtime.providers import HOST_DEVICE, Provider
from graphshard.runtime.signature import Argument
from graphshard.runtime.values import capi, is_numeric, memory_of, parse_type


def unwrap(item: Any) -> Any:
    if not isinstance(item, ort.OrtValue):
        return item
    return _engine().to_python(item._ortvalue) if item.has_value() else None


def wrap(item: Any, output: Argument) -> ort.OrtValue:
    if is_numeric(item):
        # A copy, since an OrtValue's `numpy()` would not keep a borrowed array alive.
        code = ELEMENT_TYPES[item.dtype]
        value = capi.OrtValue.ortvalue_from_shape_and_onnx_type(item.shape, code, HOST_DEVICE)
        if item.size:
            memory_of(value)[:] = item.ravel().view(np.uint8)
        return ort.OrtValue(value)
    if item is None or "map(" in output.type:
        raise refusal(f"an OrtValue for {output.name!r}, a {output.type}", "use `run`")
    return ort.OrtValue(_engine().from_python(item, parse_type(output.type)))


@cache
def _engine() -> Engine:
    return Engine(Provider(), threads=1)
