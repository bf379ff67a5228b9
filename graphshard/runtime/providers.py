"""The execution providers: how to find each, and how a session is given to it."""

import ctypes
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import onnxruntime as ort
from onnx import TensorProto

from graphshard.errors import InputError
from graphshard.runtime.values import Array, capi, to_host

HOST_DEVICE = ort.OrtDevice.make("cpu", 0)._get_c_device()
_ARENA = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR


class Provider:
    """The CPU, and the base of the accelerators. Raises InputError if it cannot be used."""

    name = "cpu"
    ort_name = "CPUExecutionProvider"
    empty_launch: str  # what an accelerator says of a kernel that was started on no elements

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


class Cuda(Provider):
    name = "cuda"
    ort_name = "CUDAExecutionProvider"
    empty_launch = "invalid configuration argument"

    def __init__(self, local_rank: int = 0) -> None:
        if self.ort_name not in ort.get_available_providers():
            raise InputError(
                "the cuda provider is not installed: run "
                "`pip uninstall onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'`"
            )
        if not (count := _count_cuda_devices()):
            raise InputError("the cuda provider finds no GPU: check `nvidia-smi`")
        ort.preload_dlls()
        # A scheduler may show each rank only its own GPU.
        self.device_id = local_rank % count

    def select(self, options: ort.SessionOptions) -> list[Any] | None:
        _share_host_arena()
        _share_cuda_arena(self.device_id)
        # TF32 rounds float32 operands to 10 bits, far outside what `verify` accepts.
        return [(self.ort_name, {"device_id": self.device_id, "use_tf32": 0})]


class WebGpu(Provider):
    name = "webgpu"
    ort_name = "WebGpuExecutionProvider"
    empty_launch = "Invalid dispatch group size"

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


def _count_cuda_devices() -> int:
    count = ctypes.c_int(0)
    with suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value
