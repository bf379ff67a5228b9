"""A rank's onnxruntime: sessions on one provider that share an arena and a thread pool."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper
from onnxruntime.capi import onnxruntime_inference_collection

from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.lowering import calls
from graphshard.lowering.kernels import optimizers_to_avoid
from graphshard.runtime import native
from graphshard.runtime.providers import Provider
from graphshard.runtime.values import (
    Value,
    borrow,
    capi,
    is_numeric,
    parse_type,
    to_host,
)

# A program may have put our Session in the place of `onnxruntime.InferenceSession`.
InferenceSession: TypeAlias = onnxruntime_inference_collection.InferenceSession
# Node metadata by which onnxruntime keeps a node on the CPU.
KEEP_ON_HOST = {"key": "layer_ann", "value": "host"}
_NO_KERNEL = re.compile(r"\S+ is not a registered function/op|Could not find an implementation .*")
_OF_THREADS = re.compile("_op\\.|spinning|denormal|dynamic_block")
_FATAL_ONLY = 4  # failures are raised; logging them too would show them twice
SHRINKAGE = "memory.enable_memory_arena_shrinkage"
DISABLED_OPTIMIZERS = "optimization.disable_specified_optimizers"


class SessionSettings(NamedTuple):
    """What a user has changed in onnxruntime's SessionOptions."""

    attributes: Mapping[str, int] = {}
    entries: Mapping[str, str] = {}


class Engine:
    def __init__(
        self,
        provider: Provider,
        threads: int,
        custom_ops: Sequence[str] = (),
        settings: SessionSettings | None = None,
        *,
        owns_process: bool = False,
    ) -> None:
        """Once the process-wide pool exists, every session must use it: hence `owns_process`."""
        self.provider = provider
        self.threads = threads
        self._custom_ops, self._settings = custom_ops, settings or SessionSettings()
        self.accelerated = provider.name != Provider.name
        self.run_options = ort.RunOptions()
        self.run_options.log_severity_level = _FATAL_ONLY
        can_share = hasattr(ort, "set_global_thread_pool_sizes")  # onnxruntime-training cannot
        self._global_pool = owns_process and threads > 1 and can_share
        # A session has its say on its threads only if they are its own.
        self._global_pool &= not any(map(_OF_THREADS.search, self._settings.entries))
        if self._global_pool:
            ort.set_global_thread_pool_sizes(threads, 1)

    def open(
        self, model: onnx.ModelProto, folder: Path | None = None, *, on_host: bool = False
    ) -> InferenceSession:
        """A session for `model`, whose external data lies in `folder`."""
        provider = Provider() if on_host else self.provider
        options = self._options(folder)
        avoided = [*optimizers_to_avoid(model.graph, self.accelerated)]
        avoided += filter(None, [self._settings.entries.get(DISABLED_OPTIMIZERS)])
        options.add_session_config_entry(DISABLED_OPTIMIZERS, ";".join(avoided))
        register_custom_ops(options, self._custom_ops)
        if any(entry.domain == calls.DOMAIN for entry in model.opset_import):
            options.register_custom_ops_library(str(native.PATH))
        if self.accelerated and not on_host:
            rule = f"cpu(={KEEP_ON_HOST['value']})"
            options.add_session_config_entry("session.layer_assignment_settings", rule)
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        try:
            session = InferenceSession(
                model.SerializeToString(), options, provider.select(options), enable_fallback=False
            )
        except RuntimeError as error:
            if self._global_pool or "global thread pool" not in str(error):
                raise
            self._global_pool = True  # the user has made one
            return self.open(model, folder, on_host=on_host)
        except (capi.Fail, capi.NotImplemented) as error:
            if not (lacking := _NO_KERNEL.search(str(error))):
                raise
            raise InputError(
                f"onnxruntime cannot run this model: {lacking[0]}; if it is a custom op, name its "
                "library with --custom-ops, or custom_ops= in Python"
            ) from None
        if provider.ort_name not in session.get_providers():
            raise InputError(f"onnxruntime could not start the {provider.name} provider")
        return session

    def _options(self, folder: Path | None) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # A pattern is kept for each shape ever seen, and saves nothing on an arena.
        options.enable_mem_pattern = False
        # Its plan would keep a dead value's memory for a later one, and the arena reuses it anyway.
        options.enable_mem_reuse = False
        # The given order, on which the planner's count of memory rests.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        if self._global_pool:
            options.use_per_session_threads = False
        else:
            options.intra_op_num_threads = self.threads
            # One session's threads must not spin while the next one's work.
            options.add_session_config_entry("session.force_spinning_stop", "1")
        if folder:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(folder))
        for name, number in self._settings.attributes.items():
            setattr(options, name, type(getattr(options, name))(number))
        for key, text in self._settings.entries.items():
            if key != DISABLED_OPTIMIZERS:
                options.add_session_config_entry(key, text)
        if options.enable_cpu_mem_arena:
            options.add_session_config_entry("session.use_env_allocators", "1")
        return options

    def shrink_arenas(self, kinds: Sequence[str]) -> None:
        """Give their free memory back to the system, as onnxruntime does at the end of a run."""
        devices = (f"{kind}:{0 if kind == 'cpu' else self.provider.device_id}" for kind in kinds)
        options = ort.RunOptions()
        options.log_severity_level = _FATAL_ONLY
        options.add_run_config_entry(SHRINKAGE, ";".join(devices))
        try:
            self._idle.run(None, {"value": np.zeros(1, np.float32)}, options)
        except capi.InvalidArgument as error:
            raise InputError(f"onnxruntime refuses {SHRINKAGE}: {error}") from None

    @cached_property
    def _idle(self) -> InferenceSession:
        info = helper.make_tensor_value_info("value", onnx.TensorProto.FLOAT, [1])
        return self._converter([], [info], info, on_host=False)

    def from_python(self, item: Any, kind: onnx.TypeProto) -> Value:
        """The value for what a user gives. Only a graph can make strings and sequences."""
        if item is None or is_numeric(item):
            return item
        feeds = {}
        if isinstance(item, np.ndarray):
            strings = onnx.numpy_helper.from_array(item.astype(object))
            node = helper.make_node("Constant", [], ["value"], value=strings)
        elif item:
            feeds = {str(index): array for index, array in enumerate(item)}
            node = helper.make_node("SequenceConstruct", list(feeds), ["value"])
        else:
            sequence = kind.optional_type.elem_type if kind.HasField("optional_type") else kind
            code = sequence.sequence_type.elem_type.tensor_type.elem_type
            node = helper.make_node("SequenceEmpty", [], ["value"], dtype=code)
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
            for name, array in feeds.items()
        ]
        values = {
            name: borrow(array) if is_numeric(array) else self.from_python(array, kind)
            for name, array in feeds.items()
        }
        session = self._converter([node], inputs, onnx.ValueInfoProto(name="value"))
        return session._sess.run_with_ort_values(values, ["value"], self.run_options)[0]

    def to_python(self, value: Value) -> Any:
        """What `InferenceSession.run` would give for `value`."""
        if is_numeric(value):
            return to_host(value)
        if not isinstance(value, capi.OrtValue):
            return value
        if value.is_tensor():
            return value.numpy()
        info = helper.make_value_info("value", parse_type(value.data_type()))
        return self._converter([], [info], info).run(None, {"value": ort.OrtValue(value)})[0]

    def _converter(
        self,
        nodes: list[onnx.NodeProto],
        inputs: list[onnx.ValueInfoProto],
        output: onnx.ValueInfoProto,
        on_host: bool = True,
    ) -> InferenceSession:
        graph = helper.make_graph(nodes, "convert", inputs, [output])
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
        return self.open(model, on_host=on_host)


def register_custom_ops(options: ort.SessionOptions, libraries: Iterable[PathLike]) -> None:
    for library in libraries:
        try:
            options.register_custom_ops_library(str(library))
        except capi.Fail as error:
            raise InputError(f"cannot load the custom ops in {library}: {error}") from None
