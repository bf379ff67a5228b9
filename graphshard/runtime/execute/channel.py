"""Values on their way from one pipeline stage to another, through host memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from graphshard.format.stages import AXIS
from graphshard.runtime.comm.group import Group
from graphshard.runtime.providers import HOST_DEVICE
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Value, capi, is_numeric, memory_of
from graphshard.runtime.wire import messages
from graphshard.runtime.wire.link import Source, frame


class Channel(Source):
    """Messages from one member of a group to the others, which get them in order."""

    def __init__(self, group: Group, sender: int) -> None:
        self._group, self._sender = group, sender

    def send(self, message: object) -> None:
        """Returns at once. Arrays must stay as they are until the group is flushed."""
        document, buffers = messages.encode(message)
        length, text = frame(document)
        for buffer in (memoryview(length), memoryview(text), *buffers):
            if len(buffer):
                self._group.post(np.frombuffer(buffer, np.uint8))

    def take(self) -> Any:
        return messages.receive(self)

    def read_into(self, buffer: memoryview) -> None:
        if len(buffer):
            self._group.take(np.frombuffer(buffer, np.uint8), self._sender)


def broadcast(rank: Rank, stage: int, message: object) -> Any:
    """What `stage` gives as its `message`, on all stages."""
    group = rank.group([AXIS])
    if rank.stage != stage:
        return Channel(group, stage).take()
    Channel(group, stage).send(message)
    group.flush()
    return message


def pack(rank: Rank, value: Value) -> list[Any]:
    """Any value as a message. Elements of less than a byte go as they are stored."""
    if isinstance(value, capi.OrtValue) and value.is_tensor() and not is_numeric(value):
        code = value.element_type()
        if code != onnx.TensorProto.STRING:
            return [memory_of(value), value.shape(), code]
    return [rank.engine.to_python(value)]


def unpack(rank: Rank, message: Sequence[Any], kind: onnx.TypeProto) -> Value:
    content, *packed = message
    if not packed:
        return rank.engine.from_python(content, kind)
    value = capi.OrtValue.ortvalue_from_shape_and_onnx_type(*packed, HOST_DEVICE)
    memory_of(value)[:] = content
    return value
