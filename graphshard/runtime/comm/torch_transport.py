"""The `torch` transport: gloo in host memory, NCCL in CUDA memory.

Its process groups are its own, so a script may have a default group too, or none.
"""

from __future__ import annotations

import atexit
import itertools
import os
import socket
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed

from graphshard.format.element_types import ELEMENT_TYPES
from graphshard.runtime.comm.errors import PeerError
from graphshard.runtime.comm.group import Group, Pending, Tensor
from graphshard.runtime.comm.transport import DEFAULT_TIMEOUT, DeviceMemory, Transport
from graphshard.runtime.launch.hosts import LOOPBACK, address_towards
from graphshard.runtime.launch.launcher import STORE_FILE, Launcher
from graphshard.runtime.providers import Cuda, Provider
from graphshard.runtime.values import Value, capi

dist: Any = torch.distributed  # its backends are only partly typed
_SLICE = timedelta(seconds=0.1)  # how long a rank waits between two looks at the alarm
_NEVER = timedelta(days=365)  # graphshard keeps its own timeout
_LOAN_SECONDS = 2  # an unfinished collective never gives its arrays back
_LOANS = weakref.WeakValueDictionary[int, Any]()  # the arrays that torch holds


class TorchTransport(Transport):
    def __init__(self, launcher: Launcher, mpi: Callable[[], Transport]) -> None:
        """`mpi` is called only where a launcher names no place to meet."""
        self._mpi = None if _has_meeting_place() else mpi()
        store, master = _rendezvous(launcher, self._mpi)
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"graphshard/{attempt}", store)
        # Left to itself, gloo listens on whatever the host's name resolves to.
        self.address = LOOPBACK if launcher.on_one_host else address_towards(master)
        super().__init__(launcher.rank, launcher.size)

    def _make_group(self, members: Sequence[int], partition: str) -> Group:
        return TorchGroup(self, members, f"{partition}/{members[0]}")

    def _sound_alarm(self) -> None:
        self.store.set(f"{self.resets}/alarm", "!")

    def _hears_alarm(self) -> bool:
        return bool(self.store.check([f"{self.resets}/alarm"]))

    def _silence_alarm(self, senders: Sequence[int]) -> None:
        """The next alarm has another key."""
        for group in self._groups.values():
            assert isinstance(group, TorchGroup)
            group.abort_nccl()

    def device_memory(self, provider: Provider) -> DeviceMemory | None:
        if isinstance(provider, Cuda) and dist.is_nccl_available():
            torch.cuda.set_device(provider.device_id)  # else NCCL opens a context on GPU 0
            return TorchMemory(torch.device("cuda", provider.device_id))
        return None

    def take_leave(self) -> None:
        if self._mpi:
            self._mpi.timeout = self.timeout
            self._mpi.take_leave()

    def abort(self) -> None:
        os._exit(1)


class TorchGroup(Group):
    """A request is a list of torch's works, and whether they are NCCL's."""

    def __init__(self, transport: TorchTransport, members: Sequence[int], name: str) -> None:
        super().__init__(members, transport.rank)
        self._transport = transport
        self._name = name
        options = dist.ProcessGroupGloo._Options()
        options._timeout = timedelta(seconds=max(transport.timeout, DEFAULT_TIMEOUT))
        if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
            places = [{"interface": interface} for interface in interfaces.split(",")]
        else:
            places = [{"hostname": transport.address}]
        options._devices = [dist.ProcessGroupGloo.create_device(**place) for place in places]
        store = dist.PrefixStore(f"{name}/gloo", transport.store)
        self._backends = {"cpu": dist.ProcessGroupGloo(store, self.index, self.size, options)}
        self._backends["cpu"].set_timeout(_NEVER)

    def abort_nccl(self) -> None:
        if "cuda" in self._backends:
            self._backends.pop("cuda").abort()

    def _start_sum(self, total: Tensor) -> Pending:
        tensor = _tensor(total)
        return self._start(tensor, lambda backend: [backend.allreduce([tensor])])

    def _start_all_gather(self, source: Tensor, target: Tensor, lengths: Sequence[int]) -> Pending:
        whole = _tensor(target)
        starts = [0, *itertools.accumulate(lengths)]
        target[starts[self.index] : starts[self.index + 1]] = source
        # Shards may be uneven, so each member broadcasts its own, straight into place.
        parts = [(root, part) for root, part in enumerate(whole.split(list(lengths))) if len(part)]
        return self._start(whole, lambda backend: [backend.broadcast(p, at) for at, p in parts])

    def _start_all_to_all(
        self, source: Tensor, sent: Sequence[int], target: Tensor, received: Sequence[int]
    ) -> Pending:
        arguments = (_tensor(target), _tensor(source), list(received), list(sent))
        return self._start(arguments[0], lambda backend: [backend.alltoall_base(*arguments)])

    def _start_broadcast(self, buffer: Tensor, sender: int) -> Pending:
        # Unlike gloo's own send and receive, a broadcast can be polled, so an alarm can end it.
        tensor = _tensor(buffer)
        return self._start(tensor, lambda backend: [backend.broadcast(tensor, sender)])

    def _post(self, request: Pending) -> None:
        posted = self._unfinished
        posted.append(request)
        while len(posted) > 1 and all(work.is_completed() for work in posted[0][0]):
            posted.popleft()  # if it failed, so do the later ones

    def _start(self, tensor: torch.Tensor, start: Callable[[Any], list[Any]]) -> Pending:
        if tensor.is_cuda and "cuda" not in self._backends:
            self.share_bytes(b"!")  # no alarm can end NCCL's own rendezvous
            prefix = f"{self._name}/nccl/{self._transport.resets}"
            store = dist.PrefixStore(prefix, self._transport.store)
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _NEVER
            self._backends["cuda"] = dist.ProcessGroupNCCL(store, self.index, self.size, options)
        with _losing_peers():
            return start(self._backends[tensor.device.type]), tensor.is_cuda

    def _wait(self, request: Pending) -> None:
        (works, is_nccl), start = request, time.monotonic()
        with _losing_peers():
            for work in works:
                while not (_poll_nccl if is_nccl else _await_gloo)(work):
                    self._transport.check(time.monotonic() - start, self)


@contextmanager
def _losing_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerError(f"torch has lost another rank: {error}") from None


class TorchMemory:
    """Passes tensors between onnxruntime and torch by DLPack.

    onnxruntime synchronizes its stream at the end of a run, and `hand_over` does so for torch's.
    """

    # DLPack does not bring the other types back as they were.
    _TYPES = frozenset(
        code
        for dtype, code in ELEMENT_TYPES.items()
        if dtype.name in ("float16", "bfloat16", "float32", "float64")
        or dtype.name in ("int8", "uint8", "int32", "int64")
    )

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def holds(self, code: int) -> bool:
        return code in self._TYPES

    def borrow(self, value: Value) -> Tensor:
        if not isinstance(value, np.ndarray):
            return torch.from_dlpack(value.to_dlpack())
        dtype = getattr(torch, value.dtype.name)
        if not value.size:
            return torch.empty(value.shape, dtype=dtype, device=self._device)
        return _tensor(value.ravel().view(np.uint8)).view(dtype).view(value.shape).to(self._device)

    def hand_over(self, tensors: Sequence[Tensor]) -> list[Value]:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return [capi.OrtValue.from_dlpack(torch.to_dlpack(tensor)) for tensor in tensors]


def _tensor(buffer: Tensor) -> torch.Tensor:
    if isinstance(buffer, np.ndarray):
        loan = buffer.view() if buffer.flags.writeable else buffer.copy()
        _LOANS[id(loan)] = loan
        return torch.from_numpy(loan)
    assert isinstance(buffer, torch.Tensor)
    return buffer


@atexit.register
def _await_loans() -> None:
    """gloo's threads free an array after its collective. During Python's shutdown, that aborts."""
    deadline = time.monotonic() + _LOAN_SECONDS
    while _LOANS and time.monotonic() < deadline:
        time.sleep(0.001)


def _await_gloo(work: Any) -> bool:
    try:
        work.wait(_SLICE)
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()
    return True


def _poll_nccl(work: Any) -> bool:
    """NCCL's `wait` only orders streams, and with a timeout it aborts the communicator."""
    end = time.monotonic() + _SLICE.total_seconds()
    while not work.is_completed():
        if time.monotonic() > end:
            return False
        os.sched_yield()
    work.wait()
    return True


def _has_meeting_place() -> bool:
    return STORE_FILE in os.environ or {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


def _rendezvous(launcher: Launcher, mpi: Transport | None) -> tuple[Any, str]:
    """The store where the ranks meet, and the host that serves it."""
    timeout = timedelta(seconds=DEFAULT_TIMEOUT)
    if path := os.environ.get(STORE_FILE):
        store = dist.FileStore(path, -1)
        store.set_timeout(timeout)
        return store, LOOPBACK
    if mpi is None:
        store, _, _ = next(dist.rendezvous("env://", launcher.rank, launcher.size, timeout=timeout))
        return store, os.environ["MASTER_ADDR"]
    host = LOOPBACK if launcher.on_one_host else os.uname().nodename
    with socket.create_server((LOOPBACK if launcher.on_one_host else "", 0)) as listener:
        host, port = mpi.control.share([host, listener.getsockname()[1]])[0]
        serves = launcher.rank == 0
        descriptor = listener.detach() if serves else None
    store = dist.TCPStore(
        host, port, launcher.size, serves, timeout, master_listen_fd=descriptor, use_libuv=False
    )
    return store, host
