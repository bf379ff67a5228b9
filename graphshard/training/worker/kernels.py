"""The arithmetic of an update, on the host or on an accelerator."""

from collections.abc import Mapping, Sequence
from functools import cache, partialmethod

import numpy as np
import onnx
from onnx import helper

from graphshard.format import ops
from graphshard.format.element_types import DTYPES
from graphshard.runtime.execute.executor import Executor
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Array, Value, element_type, to_host
from graphshard.training.worker.optimizers import Numbers, Tensor, UpdateRule

_CHUNK = 1 << 16  # elements; so few of each operand stay in the processor's cache
# Rows are summed apart, since one float32 sum of millions of squares loses digits.
_SQUARES = """squares () => () {
    front = Constant <value_ints = [0]> ()  last = Constant <value_ints = [-1]> ()
    table = Unsqueeze (g, front)            rows = ReduceSumSquare (table, last)
    wide = Cast <to = 11> (rows)            squares = ReduceSum <keepdims = 0> (wide)
}"""


class HostKernels:
    @np.errstate(all="ignore")
    def apply(
        self, rule: UpdateRule, tensors: Sequence[Array], g: Array, numbers: Mapping[str, float]
    ) -> list[Array]:
        """The new weight and state. `tensors` are changed in place if they can be, a chunk at a
        time, which is one pass over memory."""
        tensors = [np.require(tensor, requirements=["C", "W"]) for tensor in tensors]
        scalars = Numbers(**{name: np.array(number, g.dtype) for name, number in numbers.items()})
        for chunks in zip(*map(_chunks, (tensors[0], g, *tensors[1:])), strict=True):
            rule(scalars, *chunks)
        return list(tensors)

    @np.errstate(all="ignore")
    def add(self, total: Array, g: Array) -> Array:
        # Not in place: onnxruntime may give two equal gradients one buffer.
        return np.asarray(total + g)

    @np.errstate(all="ignore")
    def squares(self, g: Array) -> float:
        return sum(float(chunk @ chunk) for chunk in _chunks(g))


class DeviceKernels:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._update, self._squares = cache(self._open_update), cache(self._open_squares)

    def apply(
        self, rule: UpdateRule, tensors: Sequence[Value], g: Value, numbers: Mapping[str, float]
    ) -> list[Value]:
        code = element_type(g)
        with np.errstate(over="ignore"):
            scalars = {name: np.array(number, DTYPES[code]) for name, number in numbers.items()}
        operands = {f"operand{at}": x for at, x in enumerate((tensors[0], g, *tensors[1:]))}
        return self._update(rule, code, tuple(scalars), tuple(operands)).compute(scalars | operands)

    def add(self, total: Value, g: Value) -> Value:
        return self.apply(_accumulate, [total], g, {})[0]

    def squares(self, g: Value) -> float:
        return float(to_host(self._squares(element_type(g)).compute({"g": g})[0]))

    def _open_update(
        self, rule: UpdateRule, code: int, scalars: Sequence[str], operands: Sequence[str]
    ) -> Executor:
        graph = onnx.GraphProto(name=rule.__name__)
        graph.input.extend(helper.make_tensor_value_info(name, code, ()) for name in scalars)
        graph.input.extend(helper.make_tensor_value_info(name, code, None) for name in operands)
        numbers = Numbers(**{name: _Traced(graph, name) for name in scalars})
        for result in rule(numbers, *(_Traced(graph, name) for name in operands)):
            graph.output.append(helper.make_tensor_value_info(result.name, code, None))
            graph.output[-1].metadata_props.add(key=ops.LOCATION, value=ops.DEVICE)
        return self._executor(graph)

    def _open_squares(self, code: int) -> Executor:
        graph = onnx.parser.parse_graph(_SQUARES)
        graph.input.append(helper.make_tensor_value_info("g", code, None))
        graph.output.add(name="squares")
        return self._executor(graph)

    def _executor(self, graph: onnx.GraphProto) -> Executor:
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
        return Executor.of(self._rank, model)


Kernels = HostKernels | DeviceKernels


class _Traced:
    """A value of `graph`. Arithmetic on it adds a node."""

    def __init__(self, graph: onnx.GraphProto, name: str) -> None:
        self._graph, self.name = graph, name

    def _node(self, op: str, *others: "_Traced") -> "_Traced":
        name = f"{op}/{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op, [x.name for x in (self, *others)], [name]))
        return _Traced(self._graph, name)

    __add__ = partialmethod(_node, "Add")
    __sub__ = partialmethod(_node, "Sub")
    __mul__ = partialmethod(_node, "Mul")
    __truediv__ = partialmethod(_node, "Div")

    def __pow__(self, exponent: float) -> "_Traced":
        assert exponent == 0.5
        return self._node("Sqrt")


def _accumulate(numbers: Numbers, total: Tensor, g: Tensor) -> Sequence[Tensor]:
    return [total + g]


def _chunks(array: Array) -> list[Array]:
    flat = array.reshape(-1)
    return [flat[start : start + _CHUNK] for start in range(0, len(flat), _CHUNK)]
