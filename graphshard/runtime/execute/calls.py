"""The Python side of a program's custom ops."""

import ctypes
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx

from graphshard.errors import RunError
from graphshard.format import ops
from graphshard.format.element_types import DTYPES
from graphshard.lowering.calls import Call
from graphshard.runtime.comm.collectives import Shape
from graphshard.runtime.execute.communication import Collective, naming_stalls
from graphshard.runtime.execute.draws import Draw
from graphshard.runtime.native import Callback, Kernel, Outcome, TensorView, library
from graphshard.runtime.rank import Rank
from graphshard.runtime.timeline import Label
from graphshard.runtime.values import Array


class Calls:
    def __init__(self, rank: Rank, calls: Sequence[Call], header: onnx.ModelProto) -> None:
        self._rank, self._calls = rank, calls
        self._works = [
            Draw(rank, call, header) if ops.draws(call.node) else Collective(rank, call.node)
            for call in calls
        ]
        self._callback = Callback(self._serve, ctypes.c_size_t)
        self.kernels = (Kernel * len(calls))(
            *(
                Kernel(
                    self._callback.address, None, at, _count(call.node.output), None, Outcome.DONE
                )
                for at, call in enumerate(calls)
            )
        )
        self._tensor = TensorView()
        self._recording: bool | None = None

    def prepare(self) -> None:
        """Sums go straight to the mailbox, unless the timeline is to hear of them."""
        if self._recording is (recording := self._rank.timeline.recording):
            return
        self._recording = recording
        for kernel, call, work in zip(self.kernels, self._calls, self._works, strict=True):
            is_plain = call.element_types == [onnx.TensorProto.FLOAT] * 2
            if isinstance(work, Collective) and work.sums and is_plain and work.group.mailbox:
                kernel.mailbox = None if recording else ctypes.pointer(work.group.mailbox.state)

    def reraise(self) -> None:
        """After a run has failed: raise what failed inside a call, if anything did."""
        for kernel, work in zip(self.kernels, self._works, strict=True):
            outcome, kernel.outcome = kernel.outcome, Outcome.DONE
            if outcome != Outcome.DONE and kernel.mailbox:
                assert isinstance(work, Collective) and work.group.mailbox
                with naming_stalls(work.label):
                    work.group.mailbox.confirm(outcome)
        self._callback.reraise()

    def _serve(self, number: int) -> None:
        kernel, call, work = self.kernels[number], self._calls[number], self._works[number]
        operands = [self._operand(kernel, at) for at in range(_count(call.node.input))]
        if isinstance(work, Collective) and self._recording:
            self._rank.timeline.lap(Label.of_segment(call.after, call.node.input[0]))
        if isinstance(work, Draw):
            self._give(kernel, work(operands))
        elif self._rank.has_arena:
            work(operands, allocate=partial(self._results, kernel))
        else:  # a collective that is cut off goes on, after the failed run has freed its memory
            self._give(kernel, work([x.copy() for x in operands]))
        kernel.outcome = Outcome.DONE

    def _give(self, kernel: Kernel, results: Sequence[Array]) -> None:
        for at, result in enumerate(results):
            self._result(kernel, at, result, result.shape)[...] = result

    def _operand(self, kernel: Kernel, at: int) -> Array:
        if not library().graphshard_operand(kernel, at, tensor := self._tensor):
            raise RunError("onnxruntime has not given a collective its operand")
        return _array(tensor.data, tuple(tensor.dims[: tensor.rank]), DTYPES[tensor.type])

    def _results(self, kernel: Kernel, like: Array, shapes: Sequence[Shape]) -> list[Array]:
        return [self._result(kernel, at, like, shape) for at, shape in enumerate(shapes)]

    def _result(self, kernel: Kernel, at: int, like: Array, shape: Shape) -> Array:
        tensor = self._tensor
        tensor.rank, tensor.dims[: len(shape)] = len(shape), shape
        if not library().graphshard_result(kernel, at, tensor):
            raise RunError(f"onnxruntime cannot allocate a result of shape {list(shape)}")
        return _array(tensor.data, shape, like.dtype)


def _count(names: Sequence[str]) -> int:
    return len(list(filter(None, names)))


def _array(address: int, shape: Shape, dtype: np.dtype) -> Array:
    """A view of the session's memory, good until the call returns."""
    if not math.prod(shape):
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, memoryview(_Memory.from_address(address)))


# One type for all lengths, since ctypes keeps each array type that it has made.
_Memory = ctypes.c_char * (1 << 46)
