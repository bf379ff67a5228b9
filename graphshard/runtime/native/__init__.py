"""The library that the C files beside this one are built into, and its structures."""

import ctypes
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from ctypes import POINTER, Structure, c_double, c_int, c_int64, c_size_t, c_void_p
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

from graphshard.errors import RunError

PATH = Path(__file__).with_name("library.abi3.so")
_LENDING = threading.Lock()


class Outcome(IntEnum):
    INTERRUPTED = 0
    DONE = 1
    UNEQUAL = 2


class MailboxState(Structure):
    _fields_ = (
        ("boxes", c_void_p),
        ("index", c_size_t),
        ("size", c_size_t),
        ("waiting", c_void_p),
        ("may_wait", c_int),
    )


class TensorView(Structure):
    _fields_ = (("data", c_void_p), ("type", c_int), ("rank", c_size_t), ("dims", c_int64 * 64))


class Kernel(Structure):
    _fields_ = (
        ("call", c_void_p),
        ("mailbox", POINTER(MailboxState)),
        ("number", c_size_t),
        ("results", c_size_t),
        ("context", c_void_p),
        ("outcome", c_int),
    )


@cache
def library() -> ctypes.CDLL:
    if not PATH.exists():
        raise RunError(f"{PATH} is not built: install graphshard with `pip install .`")
    loaded, mailbox = ctypes.CDLL(str(PATH)), POINTER(MailboxState)
    loaded.graphshard_sum.argtypes = mailbox, c_void_p, c_void_p, c_size_t
    loaded.graphshard_gather.argtypes = mailbox, c_void_p, c_void_p, POINTER(c_size_t)
    loaded.graphshard_empty.argtypes = (mailbox,)
    for function in loaded.graphshard_operand, loaded.graphshard_result:
        function.argtypes = POINTER(Kernel), c_size_t, POINTER(TensorView)
    return loaded


@contextmanager
def lending(kernels: ctypes.Array[Kernel]) -> Iterator[None]:
    """The custom ops of the sessions that are made meanwhile get their kernels from these."""
    start = c_void_p.in_dll(library(), "graphshard_kernels")
    count = c_size_t.in_dll(library(), "graphshard_kernel_count")
    with _LENDING:
        start.value, count.value = ctypes.addressof(kernels), len(kernels)
        try:
            yield
        finally:
            count.value = 0


class Callback:
    """A function of one number that C can call. What it raises is kept for `reraise`.

    It runs inside a generator. A plain function would meet a pending Ctrl-C before its `try`.
    """

    def __init__(self, function: Callable[[Any], None], argument: type[c_double | c_size_t]):
        self._errors: list[BaseException] = []
        serving = _serve(function, self._errors)
        next(serving)
        self._pointer = ctypes.CFUNCTYPE(None, argument)(serving.send)
        self.address = ctypes.cast(self._pointer, c_void_p)

    def reraise(self) -> None:
        if self._errors:
            raise self._errors.pop() from None


def _serve(
    function: Callable[[Any], None], errors: list[BaseException]
) -> Generator[None, Any, None]:
    while True:
        try:
            while True:
                function((yield))
        except GeneratorExit:
            return
        except BaseException as error:
            errors.append(error)
