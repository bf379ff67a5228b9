"""Turn collectives and random ops into custom ops, which call out of the session.

    a = AllReduce (x)                          a, t1 = rank.AllReduce <call = 0> (x, token)
    c = Relu (z)                         →     c = Relu (z)
    b = AllGather (w, counts)                  b, t2 = rank.AllGather <call = 1> (w, counts, t1, c)

onnxruntime reorders independent nodes. So each collective takes the token of the one before, which
keeps all ranks in one order, and the unread results of the nodes in between: else every weight
might be gathered at the start. A random op is a call so that a refused run can be taken back.
"""

from collections import Counter
from typing import NamedTuple

import onnx

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.element_types import DTYPES
from graphshard.lowering.dataflow import (
    constants,
    declarations,
    initializers,
    is_control_flow,
    reads,
)

DOMAIN = "ai.graphshard.rank"
TOKEN = "graphshard/token"  # an empty input, from which the first collective starts
DRAW = "Draw"
# Custom ops take no newer types.
_TYPES = DTYPES.keys() - {onnx.TensorProto.FLOAT8E8M0}


class Call(NamedTuple):
    """The node that a custom op stands for, and the ops between the collective before and it."""

    node: onnx.NodeProto
    element_types: list[int]  # of the node's inputs and then its outputs, where they have names
    after: Counter[str]


def make_calls(graph: onnx.GraphProto, accelerated: bool) -> list[Call]:
    """Send and Recv stay as they are. So do an accelerator's collectives, but in If and Loop."""
    chain = _Chain(graph, accelerated)
    chain.thread(graph, TOKEN)
    if chain.calls:
        graph.input.append(_token(TOKEN))
    return chain.calls


class _Chain:
    def __init__(self, main: onnx.GraphProto, accelerated: bool) -> None:
        self.calls: list[Call] = []
        self._main, self._accelerated = main, accelerated
        self._constants, self._tokens = constants(main), 0
        self._types = {n: i.type.tensor_type.elem_type for n, i in declarations(main).items()}
        self._types |= {name: tensor.data_type for name, tensor in initializers(main).items()}

    def thread(self, graph: onnx.GraphProto, token: str) -> str:
        """Returns the token of the graph's last collective."""
        unread: dict[str, onnx.NodeProto] = {}
        between, segment = Counter[str](), None
        for node in graph.node:
            if graph is self._main and segment != (segment := ops.segment_of(node)):
                token, unread = TOKEN, {}  # the rank may do other work here
            for name in reads([node]):
                for sibling in unread[name].output if name in unread else ():
                    unread.pop(sibling, None)
            if node.domain == ops.DOMAIN and self._can_call(node, graph):
                waited = {id(maker): name for name, maker in unread.items()}.values()
                token = self._call(graph, node, node.op_type, [token, *waited], between)
                unread, between = {}, Counter()
            elif node.domain == ops.DOMAIN:
                token, unread, between = TOKEN, {}, Counter()
            else:
                between[node.op_type] += 1
                if not self._accelerated:  # they would be copied to the host
                    unread |= dict.fromkeys(filter(self._can_be_awaited, node.output), node)
                if ops.draws(node) and self._types_of(node):
                    self._call(graph, node, DRAW, [TOKEN], Counter())
                elif any(ops.subgraphs(node)):
                    token = self._enter(graph, node, token)
        return token

    def _can_call(self, node: onnx.NodeProto, graph: onnx.GraphProto) -> bool:
        if not (node.op_type in ops.COLLECTIVES or ops.is_message(node)):
            raise InputError(f"this graphshard has no op {node.op_type}: upgrade it")
        possible = node.op_type in ops.COLLECTIVES and bool(self._types_of(node))
        if graph is self._main:
            return possible and not self._accelerated
        if not possible:
            raise InputError(f"the {node.op_type} of {node.input[0]!r} cannot run in a subgraph")
        return True

    def _can_be_awaited(self, name: str) -> bool:
        # onnxruntime folds a constant, and would keep it beside its packed copy.
        return name not in self._constants and self._types.get(name) in _TYPES

    def _types_of(self, node: onnx.NodeProto) -> list[int] | None:
        found = [self._types.get(name, 0) for name in (*node.input, *node.output) if name]
        return found if _TYPES.issuperset(found) else None

    def _call(
        self,
        graph: onnx.GraphProto,
        node: onnx.NodeProto,
        op_type: str,
        waited: list[str],
        after: Counter[str],
    ) -> str:
        self.calls.append(Call(ops.copy(node), self._types_of(node) or [], after))
        node.domain, node.op_type = DOMAIN, op_type
        node.input[:] = [*filter(None, node.input), *waited]
        node.output[:] = [*filter(None, node.output), self._new_token(graph)]
        del node.attribute[:]
        node.attribute.append(onnx.helper.make_attribute("call", len(self.calls) - 1))
        return node.output[-1]

    def _enter(self, graph: onnx.GraphProto, node: onnx.NodeProto, token: str) -> str:
        """An If's branches give their last tokens, and a Loop carries one."""
        if not ops.communicates(node):
            for body in ops.subgraphs(node) if is_control_flow(node) else ():
                self.thread(body, TOKEN)
            return token
        if not is_control_flow(node):
            raise InputError(f"collectives may stand in If and Loop, but not in {node.op_type}")
        place, first = len(node.output), token
        for body in ops.subgraphs(node):
            if is_loop := node.op_type == "Loop":
                place = len(body.input) - 2
                node.input.extend([*[""] * (len(body.input) - len(node.input)), token])
                body.input.append(_token(first := self._token_name()))
            last, given = self.thread(body, first), self._token_name()
            body.node.append(onnx.helper.make_node("Identity", [last], [given]))
            body.output.insert(place + is_loop, _token(given))
        node.output.insert(place, self._new_token(graph))
        return node.output[place]

    def _new_token(self, graph: onnx.GraphProto) -> str:
        graph.value_info.append(_token(name := self._token_name()))
        return name

    def _token_name(self) -> str:
        self._tokens += 1
        return f"{TOKEN}_{self._tokens}"


def _token(name: str) -> onnx.ValueInfoProto:
    info = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, [0])
    info.metadata_props.add(key=ops.LOCATION, value=ops.HOST)
    return info
