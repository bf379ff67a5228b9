"""Running a standard model in stock onnxruntime, on the CPU."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from graphshard.errors import InputError
from graphshard.format.external import byte_count, external_tensors, read_external
from graphshard.format.files import read_model
from graphshard.input_sizes import Arrays
from graphshard.runtime.engine import InferenceSession, register_custom_ops

_FATAL_ONLY = 4
_TINY_BYTES = 1024
_libraries = ContextVar[Sequence[str]]("libraries", default=())


@contextmanager
def with_custom_ops(libraries: Sequence[str]) -> Iterator[None]:
    """Each Stock within loads these."""
    token = _libraries.set(libraries)
    try:
        yield
    finally:
        _libraries.reset(token)


class Stock:
    """A session for the model at `path`, or for a `variant` of it that shares its data files."""

    def __init__(
        self, path: Path, variant: onnx.ModelProto | None = None, fuse: bool = True
    ) -> None:
        self.path = path
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        register_custom_ops(options, _libraries.get())
        if not fuse:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        own = variant or read_model(path)
        if _inline_tiny(own, path.parent) or variant:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(path.absolute().parent))
            source: bytes | Path = own.SerializeToString()
        else:
            source = path
        del own  # which may hold every weight
        try:
            self.session = InferenceSession(source, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors have no base of their own
            if not variant:
                from graphshard.graph.load import load_model  # slow to import

                load_model(path)  # names the cause more clearly, if it lies in the files
            raise InputError(f"onnxruntime cannot load {path}: {error}") from None

    @classmethod
    def exposing(cls, path: Path, model: onnx.ModelProto, names: Iterable[str]) -> "Stock":
        """A session whose outputs are the values called `names`. Changes `model` to match."""
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        return cls(path, model)

    def run(self, inputs: Arrays) -> dict[str, Any]:
        names = [output.name for output in self.session.get_outputs()]
        try:
            return dict(zip(names, self.session.run(names, inputs), strict=True))
        except Exception as error:
            raise InputError(f"onnxruntime cannot run {self.path} on the inputs: {error}") from None


def _inline_tiny(model: onnx.ModelProto, folder: Path) -> bool:
    """onnxruntime's shape inference cannot read a shape or a list of axes from external data."""
    tiny = [tensor for tensor in external_tensors(model) if byte_count(tensor) < _TINY_BYTES]
    for tensor in tiny:
        tensor.raw_data = b"".join(read_external(tensor, folder))
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return bool(tiny)
