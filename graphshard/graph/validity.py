"""Whether a model is valid is for onnxruntime to say. It is asked only when a node is in doubt."""

from pathlib import Path

import onnx
import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.format.files import read_model
from graphshard.graph.load import SMALL_BYTES, SOURCE

_LOADS = "onnxruntime loads it"
_FATAL_ONLY = 4


def require_valid(graph: ir.Graph) -> None:
    """Raise onnxruntime's own refusal, if it has one, of the file that `graph` came from."""
    path: Path | None = graph.meta.get(SOURCE)
    if path is None or _LOADS in graph.meta:
        return
    import onnxruntime  # slow to import
    from onnxruntime.capi import onnxruntime_pybind11_state as runtime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(path.absolute().parent))
    content = _without_weights(read_model(path)).SerializeToString()
    try:
        onnxruntime.capi.onnxruntime_inference_collection.InferenceSession(
            content, options, ["CPUExecutionProvider"], enable_fallback=0
        )
    except runtime.NotImplemented:
        pass  # the ranks' provider may have the kernel
    except Exception as error:  # onnxruntime's errors have no base of their own
        raise InputError(f"{path} is not valid: onnxruntime refuses it: {error}") from None
    graph.meta[_LOADS] = True


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Large and external initializers become inputs, so that none has to be loaded."""
    graph = model.graph
    inputs = {value.name for value in graph.input}
    for at, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.external_data or tensor.ByteSize() >= SMALL_BYTES:
            if tensor.name not in inputs:
                inputs.add(tensor.name)
                info = onnx.helper.make_tensor_value_info(
                    tensor.name, tensor.data_type, tensor.dims
                )
                graph.input.append(info)
            del graph.initializer[at]
    return model
