"""The execution providers: how to find each, and how a session is given to it."""

from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from typing import Any

import onnxruntime as ort
from onnx import TensorProto

from graphshard.errors import InputError
from graphshard.format.element_types import ELEMENT_TYPES
from graphshard.runtime import cuda_driver
from graphshard.runtime.values import Array, Value, borrow, capi, to_host

HOST_DEVICE = ort.OrtDevice.make("cpu", 0)._get_c_device()
_ARENA = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR


class Provider:
    """The CPU, and the base of the accelerators. Raises InputError if it cannot be used."""

    name = "cpu"
    ort_name = "CPUExecutionProvider"

    def __init__(self, local_rank: int = 0) -> None:
        self.device_id = 0

    @property
    def device(self) -> Any:
        """Where values at `device:local` live."""
        return ort.OrtDevice.make(self.name, self.device_id)._get_c_device()

    def select(self, options: ort.SessionOptions) -> list[Any] | None:
        """Prepare `options`, and return the `providers` argument of a session."""
        _share_host_arena()
        return [self.ort_name]

    def upload(self, array: Array) -> Value:
        """`array` in this provider's memory."""
        if self.name == Provider.name or not array.size:
            return array
        code = ELEMENT_TYPES[array.dtype]
        value = capi.OrtValue.ortvalue_from_shape_and_onnx_type(array.shape, code, self.device)
        value.update_inplace(borrow(array))
        return value


class Cuda(Provider):
    name = "cuda"
    ort_name = "CUDAExecutionProvider"

    def __init__(self, local_rank: int = 0) -> None:
        if self.ort_name not in ort.get_available_providers():
            raise InputError(_missing_cuda())
        if not (count := cuda_driver.count_devices()):
            raise InputError("the cuda provider finds no GPU: check `nvidia-smi`")
        ort.preload_dlls()
        # A scheduler may show each rank only its own GPU.
        self.device_id = local_rank % count

    def select(self, options: ort.SessionOptions) -> list[Any] | None:
        _share_host_arena()
        _share_cuda_arena(self.device_id)
        # TF32 rounds float32 operands to 10 bits, far outside what `verify` accepts.
        settings = {"device_id": self.device_id, "use_tf32": 0}
        # Else each session makes a stream, and a second set of cuBLAS and cuDNN handles for it.
        settings["user_compute_stream"] = cuda_driver.compute_stream(self.device_id)
        return [(self.ort_name, settings)]


class WebGpu(Provider):
    name = "webgpu"
    ort_name = "WebGpuExecutionProvider"

    def __init__(self, local_rank: int = 0) -> None:
        super().__init__(local_rank)
        if not self._adapters():
            try:
                plugin = import_module("onnxruntime_ep_webgpu")
            except ImportError:
                raise InputError(
                    "the webgpu provider is not installed: run `pip install onnxruntime-ep-webgpu`"
                ) from None
            _register_library(self.name, plugin.get_library_path())
        if not self._adapters():
            raise InputError("the webgpu provider finds no GPU: install a Vulkan driver")

    def select(self, options: ort.SessionOptions) -> list[Any] | None:
        _share_host_arena()
        options.add_provider_for_devices(self._adapters()[:1], {})
        return None

    def _adapters(self) -> list[Any]:
        return [device for device in ort.get_ep_devices() if device.ep_name == self.ort_name]


PROVIDERS: dict[str, type[Provider]] = {kind.name: kind for kind in (Provider, Cuda, WebGpu)}


@cache
def _register_library(name: str, path: str) -> None:
    ort.register_execution_provider_library(name, path)


def arena_bytes(length: int) -> Array:
    """Host memory that is resident already, and that the segments reuse once it is free."""
    allocate = capi.OrtValue.ortvalue_from_shape_and_onnx_type_for_memory_info
    return to_host(allocate([length], TensorProto.UINT8, _share_host_arena()))


@cache
def _share_host_arena() -> ort.OrtMemoryInfo:
    """Only sessions that ask for it use this arena, so a user's own are not affected."""
    memory = ort.OrtMemoryInfo("Cpu", _ARENA, 0, ort.OrtMemType.DEFAULT)
    # By default a tensor may take a free block of twice its size, and waste the rest.
    settings = ort.OrtArenaCfg({"max_dead_bytes_per_chunk": 4096})
    with suppress(RuntimeError):  # the user has registered one
        ort.create_and_register_allocator(memory, settings)
    return memory


@cache
def _share_cuda_arena(device_id: int) -> None:
    memory = ort.OrtMemoryInfo("Cuda", _ARENA, device_id, ort.OrtMemType.DEFAULT)
    with suppress(RuntimeError):
        ort.create_and_register_allocator_v2(Cuda.ort_name, memory, {}, ort.OrtArenaCfg({}))


def _missing_cuda() -> str:
    """The two builds share their files. The CPU's must stay on pip's books, beneath the GPU's:
    else the next install of anything that needs it would put it on top."""
    version = ort.__version__
    try:
        metadata.version("onnxruntime-gpu")
    except metadata.PackageNotFoundError:
        command = f"pip install 'onnxruntime-gpu[cuda,cudnn]=={version}'"
        return f"the cuda provider is not installed: run `{command}`"
    command = f"pip install --force-reinstall --no-deps onnxruntime-gpu=={version}"
    return f"onnxruntime's CPU build was installed over its GPU build: run `{command}`"
