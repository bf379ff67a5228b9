"""onnxruntime's I/O binding, for memory on the caller's host."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from graphshard.dropin.ort_options import refusal
from graphshard.dropin.ort_values import unwrap, wrap
from graphshard.errors import InputError
from graphshard.format.element_types import DTYPES
from graphshard.runtime.signature import ModelSignature
from graphshard.runtime.values import Array, borrow, is_numeric


class IOBinding:
    """Inputs are read when a run starts, and outputs are written when it ends."""

    def __init__(self, signature: ModelSignature) -> None:
        self._signature = signature
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, ort.OrtValue | None] = {}  # None where a run is to allocate
        self._results: dict[str, ort.OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._signature.check_known([name])
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: ort.OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _check_device(name, device_type)
        self.bind_cpu_input(name, _array_at(name, buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(name, device_type)
        if buffer_ptr is None:
            self._bind_output(name, None)
        elif element_type is None or shape is None:
            raise InputError(f"the buffer of {name!r} needs its element_type and its shape")
        else:
            array = _array_at(name, buffer_ptr, element_type, shape)
            self._bind_output(name, ort.OrtValue(borrow(array), array))

    def bind_ortvalue_output(self, name: str, ortvalue: ort.OrtValue) -> None:
        if not is_numeric(ortvalue._ortvalue):
            raise refusal(f"a buffer for {name!r} that holds no numbers", "use bind_output")
        _check_device(name, ortvalue.device_name())
        self._bind_output(name, ortvalue)

    def get_outputs(self) -> list[ort.OrtValue]:
        if missing := [name for name in self.outputs if name not in self._results]:
            raise InputError(f"{missing[0]!r} has no value yet: call run_with_iobinding first")
        return [self._results[name] for name in self.outputs]

    def copy_outputs_to_cpu(self) -> list[Any]:
        items = map(unwrap, self.get_outputs())
        return [item.copy() if isinstance(item, np.ndarray) else item for item in items]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Host memory is always up to date."""

    synchronize_outputs = synchronize_inputs

    def deliver(self, results: Mapping[str, Any]) -> None:
        """Take a run's outputs. Unless all fit their buffers, none is written."""
        buffers = {name: unwrap(value) for name, value in self.outputs.items() if value is not None}
        for name, buffer in buffers.items():
            if _layout(buffer) != _layout(results[name]):
                raise InputError(
                    f"output {name!r} is {_layout(results[name])}, but the buffer that is bound to "
                    f"it is {_layout(buffer)}"
                )
        for name, value in self.outputs.items():
            if value is None:
                self._results[name] = wrap(results[name], self._signature.outputs[name])
            else:
                buffers[name][...] = results[name]

    def _bind_output(self, name: str, value: ort.OrtValue | None) -> None:
        self._signature.select([name])
        self.outputs[name] = value
        self._results.pop(name, None)
        if value is not None:
            self._results[name] = value


def _layout(item: Any) -> str:
    return f"{item.dtype}{list(item.shape)}" if isinstance(item, np.ndarray) else "no tensor"


def _check_device(name: str, device_type: str) -> None:
    if device_type.lower() != "cpu":
        advice = "bind it to the CPU, or leave it on the ranks with keep="
        raise refusal(f"binding {name!r} to {device_type} memory", advice)


def _array_at(name: str, address: int, element_type: Any, shape: Sequence[int]) -> Array:
    """`element_type` is numpy's, or ONNX's number for it."""
    if isinstance(element_type, int) and element_type not in DTYPES:
        raise refusal(f"a buffer for {name!r} of ONNX's type {element_type}", "use `run`")
    dtype = DTYPES[element_type] if isinstance(element_type, int) else np.dtype(element_type)
    if not (length := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not address:
        raise InputError(f"the buffer of {name!r} is a null pointer")
    memory = memoryview((ctypes.c_char * length).from_address(address))
    return np.frombuffer(memory, dtype).reshape(shape)
