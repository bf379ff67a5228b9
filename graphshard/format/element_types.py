"""The element types that numpy can hold."""

from typing import Any

import numpy as np
import onnx

_TYPES = onnx.TensorProto
NUMPY_OWN = {
    *(_TYPES.BOOL, _TYPES.FLOAT16, _TYPES.FLOAT, _TYPES.DOUBLE),
    *(getattr(_TYPES, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)),
}
_ML_DTYPES = {_TYPES.BFLOAT16, *(code for name, code in _TYPES.DataType.items() if "T8E" in name)}
# Those that have the same bytes in numpy and in onnxruntime.
DTYPES: dict[int, np.dtype[Any]] = {
    code: onnx.helper.tensor_dtype_to_np_dtype(code) for code in NUMPY_OWN | _ML_DTYPES
}
ELEMENT_TYPES = {dtype: code for code, dtype in DTYPES.items()}
