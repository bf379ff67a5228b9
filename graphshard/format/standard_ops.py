"""Each collective as standard ONNX ops, over the operands of all of a group's members."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from graphshard.errors import InputError

_ARITHMETIC = {"sum": "Add", "max": "Max", "min": "Min", "prod": "Mul"}
_LOGIC = {"sum": "Or", "max": "Or", "min": "And", "prod": "And"}
# onnxruntime lacks a kernel of some reduction for each of these.
_WIDER: dict[int, int] = {
    TensorProto.FLOAT16: TensorProto.FLOAT,
    TensorProto.BFLOAT16: TensorProto.FLOAT,
    TensorProto.INT16: TensorProto.INT32,
    TensorProto.UINT16: TensorProto.UINT32,
}


class StandardOps:
    """Appends to `graph` the nodes that stand for `members`, one group's copies of a collective.

    A piece whose length is not its stated count fails here, as it would between real ranks.
    """

    def __init__(
        self, graph: GraphProto, names: Iterator[str], members: Sequence[NodeProto], dtype: int
    ) -> None:
        self.graph, self.names, self.members, self.dtype = graph, names, members, dtype

    def write(self) -> None:
        writers = {
            "AllReduce": self._all_reduce,
            "AllGather": self._all_gather,
            "ReduceScatter": self._reduce_scatter,
            "AllToAll": self._all_to_all,
            "Permute": self._permute,
        }
        if (op := self.members[0].op_type) not in writers:
            raise InputError(f"{op} is not a collective that this graphshard knows: upgrade it")
        writers[op]()

    def _all_reduce(self) -> None:
        for index in range(len(self.members[0].input)):
            self._give_all(self._reduced(index), index)

    def _all_gather(self) -> None:
        dim = self._attribute("dim")
        pieces = [
            self._op("Split", member.input[0], self._entry(member.input[1], place), axis=dim)
            for place, member in enumerate(self.members)
        ]
        if self.dtype == TensorProto.INT64:
            # onnxruntime follows the elements of a sliced shape wrongly, but not through Max.
            pieces = [self._op("Max", self._op("Concat", *pieces, axis=dim))]
        # Not an Identity: onnxruntime would drop it, and with it the result's known shape.
        for member in self.members:
            self._node("Concat", pieces, member.output, axis=dim)

    def _reduce_scatter(self) -> None:
        operands = [self._reduced(0), self.members[0].input[1]]
        results = [member.output[0] for member in self.members]
        self._node("Split", operands, results, axis=self._attribute("dim"))

    def _all_to_all(self) -> None:
        along, dim = self._vector(self._attribute("split_dim")), self._attribute("concat_dim")
        for place, receiver in enumerate(self.members):
            pieces = []
            for source, sender in enumerate(self.members):
                start, count = (self._entry(vector, place) for vector in sender.input[1:3])
                stop = self._op("Add", start, count)
                piece = self._op("Slice", sender.input[0], start, stop, along)
                length = self._entry(receiver.input[3], source)
                pieces.append(self._op("Split", piece, length, axis=dim))
            self._node("Concat", pieces, receiver.output, axis=dim)

    def _permute(self) -> None:
        for member, source in zip(self.members, self._attribute("sources"), strict=True):
            operands = [self.members[source].input[0], member.input[1]]
            self._node("Reshape", operands, member.output, allowzero=1)

    def _reduced(self, index: int) -> str:
        ops = _LOGIC if self.dtype == TensorProto.BOOL else _ARITHMETIC
        op = ops[self._attribute("reduction").decode()]
        parts = [member.input[index] for member in self.members]
        if wider := _WIDER.get(self.dtype):
            parts = [self._op("Cast", part, to=wider) for part in parts]
        total = reduce(lambda left, right: self._op(op, left, right), parts)
        return self._op("Cast", total, to=self.dtype) if wider else total

    def _give_all(self, value: str, index: int = 0) -> None:
        for member in self.members:
            self._node("Identity", [value], [member.output[index]])

    def _attribute(self, name: str) -> Any:
        return helper.get_node_attr_value(self.members[0], name)

    def _entry(self, vector: str, index: int) -> str:
        return self._op("Gather", vector, self._vector(index))

    def _vector(self, number: int) -> str:
        name = next(self.names)
        self.graph.initializer.append(numpy_helper.from_array(np.array([number], np.int64), name))
        return name

    def _op(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = next(self.names)
        self._node(op, inputs, [name], **attributes)
        return name

    def _node(
        self, op: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any
    ) -> None:
        self.graph.node.append(helper.make_node(op, inputs, outputs, **attributes))
