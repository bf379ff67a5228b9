"""Running a standard model in stock onnxruntime, on the CPU."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from graphshard.errors import InputError
from graphshard.input_sizes import Arrays

_FATAL_ONLY = 4


class Stock:
    """A session for the model at `path`, or for a `variant` of it that shares its data files."""

    def __init__(self, path: Path, variant: onnx.ModelProto | None = None) -> None:
        self.path = path
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        if variant:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(path.absolute().parent))
        source = variant.SerializeToString() if variant else path
        try:
            self.session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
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
