"""The nodes that communicate. Each can be a step of its own, between two sessions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.stages import AXIS
from graphshard.runtime.comm.collectives import OPS
from graphshard.runtime.comm.errors import StalledError
from graphshard.runtime.comm.group import Group, Tensor
from graphshard.runtime.execute.channel import Channel, pack, unpack
from graphshard.runtime.rank import Rank
from graphshard.runtime.timeline import Label
from graphshard.runtime.values import Value, element_type, is_numeric, to_host


@contextmanager
def naming_stalls(label: Label) -> Iterator[None]:
    try:
        yield
    except StalledError as error:
        raise StalledError(f"the {label.name} {error}") from None


class Collective:
    def __init__(self, rank: Rank, node: onnx.NodeProto, on_device: bool = False) -> None:
        self.reads, self.writes = list(node.input), list(node.output)
        self._rank, self._op, axes = rank, OPS[node.op_type], ops.axes_of(node)
        self.group: Group = rank.group(axes)
        self.label = Label.of_collective(node.op_type, _carried(node, node.input[0]), axes)
        self._attributes = {
            a.name: a.s.decode() if a.type == a.STRING else onnx.helper.get_attribute_value(a)
            for a in node.attribute
            if a.name != "axes"
        }
        self.sums = (
            node.op_type == "AllReduce" and self._attributes.get("reduction", "sum") == "sum"
        )
        self._memory = rank.transport.device_memory(rank.engine.provider) if on_device else None

    def __call__(self, operands: Sequence[Tensor], **options: Any) -> list[Tensor]:
        """The operands that follow the data say how much of it there is, and are on the host."""
        data, sizes = operands[: len(self.writes)], operands[len(self.writes) :]
        with naming_stalls(self.label):
            counts = (array.tolist() for array in sizes)
            results = self._op(self.group, *data, *counts, **self._attributes, **options)
        self._rank.timeline.lap(self.label, results)
        return results

    def works_on_device(self, code: int) -> bool:
        """Whether the transport takes data of this type in the accelerator's memory."""
        return self._memory is not None and self._memory.holds(code)

    def run(self, values: dict[str, Value]) -> None:
        operands, count = [values[name] for name in self.reads], len(self.writes)
        if not is_numeric(operands[0]):
            raise InputError(
                f"the {self.label.name} cannot run: only whole-byte numbers cross ranks"
            )
        memory = self._memory if self.works_on_device(element_type(operands[0])) else None
        data = map(memory.borrow if memory else to_host, operands[:count])
        results = self([*data, *map(to_host, operands[count:])])
        values.update(zip(self.writes, memory.hand_over(results) if memory else results))  # noqa: B905


class Send:
    def __init__(self, rank: Rank, node: onnx.NodeProto) -> None:
        self.reads, self.writes, self._rank = list(node.input), list(node.output), rank
        targets = onnx.helper.get_node_attr_value(node, "targets")
        self._groups = [rank.among([rank.stage, at]) for at in targets if at != rank.stage]
        name = f"Send of {_carried(node, node.input[0])!r}"
        self._label = Label("collective", name, {"op": node.op_type, "axes": [AXIS]})

    def run(self, values: dict[str, Value]) -> None:
        value = values[self.writes[0]] = values[self.reads[0]]
        message = pack(self._rank, value)
        for group in self._groups:
            Channel(group, 0).send(message)
        self._rank.timeline.lap(self._label, [value])


class Recv:
    def __init__(self, rank: Rank, node: onnx.NodeProto, kind: onnx.TypeProto) -> None:
        self.reads, self.writes = list(node.input), list(node.output)
        self._rank, self._kind = rank, kind
        self._source: int = onnx.helper.get_node_attr_value(node, "source")
        name = f"Recv of {_carried(node, node.output[0])!r} from stage {self._source}"
        self._label = Label("collective", name, {"op": node.op_type, "axes": [AXIS]})

    def run(self, values: dict[str, Value]) -> None:
        rank = self._rank
        if self._source == rank.stage:
            value = values[self.reads[0]]
        else:
            with naming_stalls(self._label):
                message = Channel(rank.among([self._source, rank.stage]), 0).take()
            value = unpack(rank, message, self._kind)
        values[self.writes[0]] = value
        rank.timeline.lap(self._label, [value])


def _carried(node: onnx.NodeProto, otherwise: str) -> str:
    return ops.metadata(node).get(ops.CARRIES, otherwise)
