"""Values on their way from one pipeline stage to another, through host memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from graphshard.format import ops
from graphshard.format.stages import AXIS, stages_of
from graphshard.runtime.comm.transport import Group, StalledError
from graphshard.runtime.execute.scope import Scope
from graphshard.runtime.providers import HOST_DEVICE
from graphshard.runtime.rank import Rank
from graphshard.runtime.rpc import messages
from graphshard.runtime.rpc.link import Source, frame
from graphshard.runtime.timeline import Label
from graphshard.runtime.values import Value, capi, is_numeric, memory_of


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


def routes(graph: onnx.GraphProto) -> list[tuple[int, int]]:
    """Each pair of a stage that sends and another that receives."""
    sends = (node for node in graph.node if ops.is_op(node, ops.SEND))
    pairs = {(stages_of(node)[0], target) for node in sends for target in _targets(node)}
    return sorted(pair for pair in pairs if pair[0] != pair[1])


def _targets(node: onnx.NodeProto) -> list[int]:
    return list(onnx.helper.get_node_attr_value(node, "targets"))


class Send:
    """It always runs, and so does its Recv: no stage knows what another was asked for."""

    required = True

    def __init__(self, scope: Scope, node: onnx.NodeProto) -> None:
        self.reads, self.writes = list(node.input), list(node.output)
        self._rank = scope.rank
        self._targets = [target for target in _targets(node) if target != scope.rank.stage]
        name = f"Send of {ops.metadata(node).get(ops.CARRIES, node.input[0])!r}"
        self.label = Label("collective", name, {"op": node.op_type, "axes": [AXIS]})

    def run(self, values: dict[str, Value]) -> None:
        rank = self._rank
        value = values[self.writes[0]] = values[self.reads[0]]
        message = pack(rank, value)
        for target in self._targets:
            Channel(rank.among([rank.stage, target]), 0).send(message)


class Recv:
    required = True

    def __init__(self, scope: Scope, node: onnx.NodeProto) -> None:
        self.reads, self.writes = list(node.input), list(node.output)
        self._rank, self._kind = scope.rank, scope.infos[node.output[0]].type
        self._source: int = onnx.helper.get_node_attr_value(node, "source")
        carried = ops.metadata(node).get(ops.CARRIES, node.output[0])
        name = f"Recv of {carried!r} from stage {self._source}"
        self.label = Label("collective", name, {"op": node.op_type, "axes": [AXIS]})

    def run(self, values: dict[str, Value]) -> None:
        rank = self._rank
        if self._source == rank.stage:
            values[self.writes[0]] = values[self.reads[0]]
            return
        try:
            message = Channel(rank.among([self._source, rank.stage]), 0).take()
        except StalledError as error:
            raise StalledError(f"the {self.label.name} {error}") from None
        values[self.writes[0]] = unpack(rank, message, self._kind)
