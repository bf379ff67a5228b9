"""The two things that a rank asks of NVIDIA's driver itself."""

import ctypes
from contextlib import suppress
from functools import cache
from typing import Any

from graphshard.errors import RunError

_LIBRARY = "libcuda.so.1"
_NON_BLOCKING = 1  # as onnxruntime's own streams, it does not wait for the default stream


def count_devices() -> int:
    count = ctypes.c_int(0)
    with suppress(OSError, RunError):
        _call("cuInit", 0)
        _call("cuDeviceGetCount", ctypes.byref(count))
    return count.value


@cache
def compute_stream(device_id: int) -> int:
    """This process's stream, in the primary context: that which onnxruntime and torch use."""
    device, context, stream = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), device_id)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    _call("cuCtxSetCurrent", context)
    _call("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
    return stream.value or 0


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(ctypes.CDLL(_LIBRARY), function)(*arguments):
        raise RunError(f"the CUDA driver's {function} gave error {status}: check `nvidia-smi`")
