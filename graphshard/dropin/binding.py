"""Running on one of onnxruntime's own IOBindings, which some clients make themselves.

A binding belongs to a session and does not show its inputs. So it gets a stand-in with the model's
names and types, which gives those inputs back.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from graphshard.dropin.ort_options import refusal
from graphshard.dropin.ort_values import unwrap, wrap
from graphshard.dropin.probes import ECHO, add_echo, open_probe, unset
from graphshard.errors import InputError
from graphshard.runtime.providers import HOST_DEVICE
from graphshard.runtime.signature import ModelSignature
from graphshard.runtime.values import Value, is_numeric, parse_type, to_host


class Binder:
    def __init__(self, signature: ModelSignature) -> None:
        self._signature, graph = signature, onnx.GraphProto(name="bound")
        for each in signature.inputs:
            add_echo(graph, each.name, parse_type(each.type), default=False)
        for each in signature.overridable:
            add_echo(graph, each.name, parse_type(each.type), default=True)
        inputs = {info.name for info in graph.input}
        for name, each in signature.outputs.items():
            if code := parse_type(each.type).tensor_type.elem_type:
                graph.output.append(helper.make_tensor_value_info(name, code, None))
                graph.initializer.extend([] if name in inputs else [unset(name, code)])
        self.stand_in = open_probe(graph)._sess

    def run(
        self, binding: ort.IOBinding, run: Callable[[list[str], dict[str, Any]], list[Any]]
    ) -> None:
        """Unless all outputs fit their buffers, none is written."""
        if not isinstance(binding, ort.IOBinding) or not binding._bound_outputs:
            raise InputError("give a binding from this Session's io_binding(), with an output")
        self._signature.check_known(binding._bound_inputs)
        self._signature.check_complete(binding._bound_inputs)
        names, inner = list(binding._bound_outputs), binding._iobinding
        bound = dict(zip(names, _outputs(inner), strict=True))
        buffers = {name: _buffer(name, value) for name, value in bound.items() if value.has_value()}
        try:
            feed = self._inputs(inner, list(binding._bound_inputs))
            results = dict(zip(names, run(names, feed), strict=True))
            for name, buffer in buffers.items():
                if buffer is not None and _layout(buffer) != _layout(results[name]):
                    raise InputError(
                        f"output {name!r} is {_layout(results[name])}, but the buffer that is "
                        f"bound to it is {_layout(buffer)}: bind it again"
                    )
            for name, result in results.items():
                if (buffer := buffers.get(name)) is None:
                    bound[name] = wrap(result, self._signature.outputs[name])._ortvalue
                else:
                    buffer[...] = result
        finally:
            _bind_outputs(inner, bound)

    def _inputs(self, inner: Any, names: list[str]) -> dict[str, Any]:
        _bind_outputs(inner, dict.fromkeys(ECHO + name for name in names))
        try:
            if names:
                self.stand_in.run_with_iobinding(inner, None)
        except RuntimeError as error:
            raise InputError(f"onnxruntime refuses the bound inputs: {error}") from None
        return {n: unwrap(ort.OrtValue(v)) for n, v in zip(names, _outputs(inner), strict=True)}


def _outputs(inner: Any) -> list[Value]:
    values = inner.get_outputs()
    return [values[at] for at in range(len(values))]


def _bind_outputs(inner: Any, values: dict[str, Value]) -> None:
    inner.clear_binding_outputs()
    for name, value in values.items():
        if value is not None and value.has_value():
            inner.bind_ortvalue_output(name, value)
        else:
            inner.bind_output(name, HOST_DEVICE)


def _buffer(name: str, value: Value) -> Any:
    """The memory of a bound output, or None if it holds no numbers and is to be replaced."""
    if not is_numeric(value):
        return None
    if (device := value.device_name().lower()) != "cpu":
        advice = "bind it to the CPU, or leave it on the ranks with keep="
        raise refusal(f"binding {name!r} to {device} memory", advice)
    return to_host(value)


def _layout(item: Any) -> str:
    return f"{item.dtype}{list(item.shape)}" if isinstance(item, np.ndarray) else "no tensor"
