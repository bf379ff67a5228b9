"""Reading what onnxruntime's options hold but do not show, by their effect on a tiny model."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort
from onnx import helper

from graphshard.dropin.ort_options import refusal
from graphshard.errors import InputError
from graphshard.format.element_types import NUMPY_OWN
from graphshard.runtime.engine import InferenceSession
from graphshard.runtime.providers import Provider
from graphshard.runtime.values import Array, parse_type

ECHO = "graphshard.echo/"
_UNSET = (0,) * 7  # the shape of no real tensor
_DATA = "graphshard.data"
_FATAL_ONLY = 4


class AdapterReader:
    """The parameters of the adapters that are active in a RunOptions, which feed inputs."""

    def __init__(self, types: Mapping[str, str]) -> None:
        """`types` has those of all the model's inputs."""
        codes = {name: parse_type(kind).tensor_type.elem_type for name, kind in types.items()}
        self._codes = {name: code for name, code in codes.items() if code in NUMPY_OWN}
        self._session = open_probe(_echo(self._codes))

    def read(self, options: ort.RunOptions) -> dict[str, Array]:
        try:
            arrays = self._session.run(None, {}, options)
        except Exception as error:  # onnxruntime's errors have no base of their own
            raise InputError(f"onnxruntime refuses these run options: {error}") from None
        found = zip(self._codes, arrays, strict=False)
        return {name: array for name, array in found if array.shape != _UNSET}


def check_initializers(options: ort.SessionOptions, names: Iterable[str]) -> None:
    """Refuse options that replace any of the model's initializers, whose `names` these are."""
    advice = "save the weights in the model, or feed inputs that have defaults"
    graph = _echo(dict.fromkeys(names, onnx.TensorProto.FLOAT))
    # Once any file is given in memory, onnxruntime looks for all of them there.
    stored = graph.initializer.add(name=_DATA, data_type=onnx.TensorProto.FLOAT, dims=[1])
    stored.data_location = stored.EXTERNAL
    stored.external_data.add(key="location", value=_DATA)
    graph.input.append(helper.make_tensor_value_info(_DATA, stored.data_type, [1]))
    try:
        session = open_probe(graph, options)
    except Exception as error:
        what = "add_external_initializers or add_external_initializers_from_files_in_memory"
        raise refusal(f"SessionOptions.{what}", advice) from error
    try:
        untouched = all(array.shape == _UNSET for array in session.run(None, {}))
    except Exception:  # the replacement is of another type
        untouched = False
    if not untouched:
        raise refusal("SessionOptions.add_initializer", advice)


def overridden_shapes(
    options: ort.SessionOptions, inputs: Sequence[onnx.ValueInfoProto]
) -> dict[str, list[Any]]:
    """The shapes of `inputs` once free dimensions are overridden, by name or by denotation."""
    tensors = [info for info in inputs if info.type.tensor_type.elem_type in NUMPY_OWN]
    graph = _echo({})
    graph.input.extend(tensors)
    return {each.name: each.shape for each in open_probe(graph, options).get_inputs()}


def _echo(codes: Mapping[str, int]) -> onnx.GraphProto:
    """Gives back its inputs, all of which have a default."""
    graph = onnx.GraphProto(name="probe")
    for name, code in codes.items():
        add_echo(graph, name, helper.make_tensor_type_proto(code, None), default=True)
    return graph


def add_echo(graph: onnx.GraphProto, name: str, kind: onnx.TypeProto, *, default: bool) -> None:
    graph.input.append(helper.make_value_info(name, kind))
    graph.node.append(helper.make_node("Identity", [name], [ECHO + name]))
    graph.output.append(helper.make_value_info(ECHO + name, kind))
    if default:
        graph.initializer.append(unset(name, kind.tensor_type.elem_type))


def unset(name: str, code: int) -> onnx.TensorProto:
    return onnx.TensorProto(name=name, data_type=code, dims=_UNSET)


def open_probe(
    graph: onnx.GraphProto, options: ort.SessionOptions | None = None
) -> InferenceSession:
    if options is None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
    kind = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    add_echo(graph, "graphshard.probe", kind, default=True)  # a model needs an output
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    level, options.log_severity_level = options.log_severity_level, _FATAL_ONLY
    try:
        with tempfile.TemporaryDirectory(prefix="graphshard-") as folder:
            Path(folder, _DATA).write_bytes(bytes(4))
            (path := Path(folder, "probe.onnx")).write_bytes(model.SerializeToString())
            return InferenceSession(path, options, [Provider.ort_name], enable_fallback=0)
    finally:
        options.log_severity_level = level
