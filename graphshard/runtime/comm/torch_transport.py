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
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed

from graphshard.runtime.comm.transport import (
    DEFAULT_TIMEOUT,
    DeviceMemory,
    Group,
    PeerError,
    Tensor,
    Transport,
)
from graphshard.runtime.launch.hosts import LOOPBACK, address_towards
from graphshard.runtime.launch.launcher import STORE_FILE, Launcher
from graphshard.runtime.providers import Cuda, Provider
from graphshard.runtime.values import ELEMENT_TYPES, Value, capi

dist: Any = torch.distributed  # its backends are only partly typed
_SLICE = timedelta(seconds=0.1)  # how long a rank waits between two looks at the alarm
_NEVER = timedelta(days=365)  # graphshard keeps its own timeout
_LOAN_SECONDS = 2  # an unfinished collective never gives its arrays back
_LOANS = weakref.WeakValueDictionary[int, Any]()  # the arrays that torch holds


class TorchTransport(Transport):
    def __init__(self, launcher: Launcher, mpi: Callable[[], Transport]) -> None:
        """`mpi` is called only where a launcher names no place to meet."""
        super().__init__(launcher.rank, launcher.size)
        store, master = _rendezvous(launcher, mpi)
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"graphshard/{attempt}", store)
        # Left to itself, gloo listens on whatever the host's name resolves to.
        self.address = LOOPBACK if launcher.on_one_host else address_towards(master)
        self._control = TorchGroup(self, range(self.size), "control")
        self._everyone = TorchGroup(self, range(self.size), "0/everyone")

    @property
    def control(self) -> Group:
        return self._control

    @property
    def everyone(self) -> Group:
        return self._everyone

    def _make_group(self, members: Sequence[int], number: int) -> Group:
        return TorchGroup(self, members, f"{self.resets}/{number}/{members[0]}")

    def sound_alarm(self) -> None:
        self.store.set(f"{self.resets}/alarm", "!")

    def reset(self) -> None:
        groups = [g for g in (self._everyone, *self._groups.values()) if isinstance(g, TorchGroup)]
        # A group with a collective under way closes only once a peer has closed it.
        for group in sorted(groups, key=lambda group: group.busy):
            group.close()
        super().reset()
        self._everyone = TorchGroup(self, range(self.size), f"{self.resets}/everyone")

    def device_memory(self, provider: Provider) -> DeviceMemory | None:
        if isinstance(provider, Cuda) and dist.is_nccl_available():
            torch.cuda.set_device(provider.device_id)  # else NCCL opens a context on GPU 0
            return TorchMemory(torch.device("cuda", provider.device_id))
        return None

    def abort(self) -> None:
        os._exit(1)


class TorchGroup(Group):
    def __init__(self, transport: TorchTransport, members: Sequence[int], name: str) -> None:
        self.index, self.size = members.index(transport.rank), len(members)
        self.busy = False
        self._transport = transport
        self._name = name
        self._posted = deque[Any]()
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

    def sum(self, total: Tensor) -> None:
        tensor = _tensor(total)
        self._finish(tensor, lambda backend: [backend.allreduce([tensor])])

    def all_gather(self, source: Tensor, target: Tensor, lengths: Sequence[int]) -> None:
        whole = _tensor(target)
        starts = [0, *itertools.accumulate(lengths)]
        target[starts[self.index] : starts[self.index + 1]] = source
        # Shards may be uneven, so each member broadcasts its own, straight into place.
        parts = [(root, part) for root, part in enumerate(whole.split(list(lengths))) if len(part)]
        self._finish(whole, lambda backend: [backend.broadcast(part, at) for at, part in parts])

    def all_to_all(
        self, source: Tensor, sent: Sequence[int], target: Tensor, received: Sequence[int]
    ) -> None:
        arguments = (_tensor(target), _tensor(source), list(received), list(sent))
        self._finish(arguments[0], lambda backend: [backend.alltoall_base(*arguments)])

    def post(self, source: Tensor) -> None:
        # Unlike gloo's own send and receive, a broadcast can be polled, so an alarm can end it.
        self._posted.append(self._backends["cpu"].broadcast(_tensor(source), self.index))
        self.busy = True
        while len(self._posted) > 1 and self._posted[0].is_completed():
            self._posted.popleft()  # if it failed, so do the later ones

    def take(self, target: Tensor, sender: int) -> None:
        place = _tensor(target)
        self._finish(place, lambda backend: [backend.broadcast(place, sender)])

    def flush(self) -> None:
        if self._posted:
            self._finish(torch.empty(0), lambda backend: list(self._posted))
            self._posted.clear()

    def close(self) -> None:
        self._posted.clear()
        if "cuda" in self._backends:
            self._backends["cuda"].abort()
        self._backends.clear()

    def _finish(self, tensor: torch.Tensor, start: Callable[[Any], list[Any]]) -> None:
        if tensor.is_cuda and "cuda" not in self._backends:
            self.share_bytes(b"!")  # no alarm can end NCCL's own rendezvous
            store = dist.PrefixStore(f"{self._name}/nccl", self._transport.store)
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _NEVER
            self._backends["cuda"] = dist.ProcessGroupNCCL(store, self.index, self.size, options)
        deadline = time.monotonic() + self._transport.timeout
        self.busy = True
        try:
            for work in start(self._backends[tensor.device.type]):
                while not (_poll_nccl if tensor.is_cuda else _await_gloo)(work):
                    self._check(deadline)
        except RuntimeError as error:
            # The traceback would keep the connections open, and the peers waiting.
            error.__traceback__ = None
            raise PeerError(f"torch has lost another rank: {error}") from None
        self.busy = False

    def _check(self, deadline: float) -> None:
        transport = self._transport
        if time.monotonic() > deadline:
            raise transport.stalled()
        if self is not transport.control and transport.store.check([f"{transport.resets}/alarm"]):
            raise PeerError("another rank has failed")


class TorchMemory:
    """Passes tensors between onnxruntime and torch by DLPack.

    onnxruntime synchronizes its stream at the end of a run, and `hand_over` does so for torch's.
    """

    # DLPack does not bring the other types back as they were.
    _TYPES = frozenset(
        code
        for dtype, code in ELEMENT_TYPES.items()
        if dtype.name in ("float16", "bfloat16", "float32", "float64", "int32", "int64")
    )

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def holds(self, value: Value) -> bool:
        is_array = isinstance(value, np.ndarray)
        return (ELEMENT_TYPES[value.dtype] if is_array else value.element_type()) in self._TYPES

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


def _rendezvous(launcher: Launcher, mpi: Callable[[], Transport]) -> tuple[Any, str]:
    """The store where the ranks meet, and the host that serves it."""
    timeout = timedelta(seconds=DEFAULT_TIMEOUT)
    if path := os.environ.get(STORE_FILE):
        store = dist.FileStore(path, -1)
        store.set_timeout(timeout)
        return store, LOOPBACK
    if {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        store, _, _ = next(dist.rendezvous("env://", launcher.rank, launcher.size, timeout=timeout))
        return store, os.environ["MASTER_ADDR"]
    host = LOOPBACK if launcher.on_one_host else os.uname().nodename
    with socket.create_server((LOOPBACK if launcher.on_one_host else "", 0)) as listener:
        host, port = mpi().control.share([host, listener.getsockname()[1]])[0]
        serves = launcher.rank == 0
        descriptor = listener.detach() if serves else None
    store = dist.TCPStore(
        host, port, launcher.size, serves, timeout, master_listen_fd=descriptor, use_libuv=False
    )
    return store, host
