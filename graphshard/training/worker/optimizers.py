"""The optimizers. Each is written once, as assignments, for a shard of any shape.

On the host numpy runs them in place, a chunk at a time, which is one pass over memory. On an
accelerator they are an ONNX graph.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from graphshard.format import ops
from graphshard.runtime.execute.executor import Executor
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import DTYPES, ELEMENT_TYPES, Array, Value, to_host
from graphshard.training.settings import Settings

_CHUNK = 1 << 16  # elements; so few of each operand stay in the processor's cache
_UFUNCS = {"Add": np.add, "Div": np.divide, "Mul": np.multiply, "Sqrt": np.sqrt, "Sub": np.subtract}


class Formula(NamedTuple):
    """`text` changes the tensors `updated`. It reads `g` and numbers; `s` and `t` are spare."""

    updated: tuple[str, ...]
    text: str

    @property
    def assignments(self) -> list[tuple[str, str, list[str]]]:
        """Each one's result, op and operands."""
        found = re.findall(r"(\w+) = (\w+) \((.+?)\)", self.text)
        return [(result, op, operands.split(", ")) for result, op, operands in found]


_DECAYED = "s = Mul (g, factor)  t = Mul (w, weight_decay)  s = Add (s, t)"
_SGD = Formula(("w",), f"{_DECAYED}  s = Mul (s, lr)  w = Sub (w, s)")
_MOMENTUM = Formula(
    ("w", "momentum_buffer"),
    f"""{_DECAYED}
    momentum_buffer = Mul (momentum_buffer, momentum)  momentum_buffer = Add (momentum_buffer, s)
    s = Mul (momentum_buffer, lr)  w = Sub (w, s)
    """,
)
_ADAGRAD = Formula(
    ("w", "sum"),
    f"""{_DECAYED}
    t = Mul (s, s)  sum = Add (sum, t)
    t = Sqrt (sum)  t = Add (t, eps)  s = Div (s, t)  s = Mul (s, lr)  w = Sub (w, s)
    """,
)
_ADAMW = Formula(
    ("w", "exp_avg", "exp_avg_sq"),
    """
    s = Mul (g, gain1)  exp_avg = Mul (exp_avg, beta1)  exp_avg = Add (exp_avg, s)
    s = Mul (g, gain2)  s = Mul (s, s)
    exp_avg_sq = Mul (exp_avg_sq, beta2)  exp_avg_sq = Add (exp_avg_sq, s)
    s = Sqrt (exp_avg_sq)  s = Add (s, eps)  s = Div (exp_avg, s)  s = Mul (s, lr)
    w = Mul (w, shrink)  w = Sub (w, s)
    """,
)
_ACCUMULATE = Formula(("total",), "total = Add (total, g)")
# Rows are summed apart, since one float32 sum of millions of squares loses digits.
_SQUARES = """squares () => () {
    front = Constant <value_ints = [0]> ()  last = Constant <value_ints = [-1]> ()
    table = Unsqueeze (g, front)            rows = ReduceSumSquare (table, last)
    wide = Cast <to = 11> (rows)            squares = ReduceSum <keepdims = 0> (wide)
}"""


def formula_of(settings: Settings) -> Formula:
    sgd = _MOMENTUM if settings.momentum else _SGD
    return {"sgd": sgd, "adamw": _ADAMW, "adagrad": _ADAGRAD}[settings.optimizer]


def numbers_of(settings: Settings, lr: float, update: int, factor: float) -> dict[str, float]:
    """What the formula reads in update number `update`, from 1, for `factor` times the gradient."""
    if settings.optimizer != "adamw":
        fixed = {key: getattr(settings, key) for key in ("weight_decay", "momentum", "eps")}
        return {"lr": lr, "factor": factor} | fixed
    beta1, beta2 = settings.betas
    root_correction = (1 - beta2**update) ** 0.5
    return {
        "beta1": beta1,
        "beta2": beta2,
        "gain1": factor * (1 - beta1),
        "gain2": factor * (1 - beta2) ** 0.5,
        "lr": lr * root_correction / (1 - beta1**update),
        "eps": settings.eps * root_correction,
        "shrink": 1 - lr * settings.weight_decay,
    }


class HostKernels:
    @np.errstate(all="ignore")
    def apply(
        self, formula: Formula, tensors: Sequence[Array], g: Array, numbers: Mapping[str, float]
    ) -> list[Array]:
        """The new values of `tensors`, which are changed in place if they can be."""
        tensors = [np.require(tensor, requirements=["C", "W"]) for tensor in tensors]
        steps = [(_UFUNCS[op], [*operands, result]) for result, op, operands in formula.assignments]
        named = {name: np.array(number, g.dtype) for name, number in numbers.items()}
        scratch = np.empty((2, min(g.size, _CHUNK)), g.dtype)
        for chunks in zip(*map(_chunks, (*tensors, g)), strict=True):
            arrays = *chunks, *scratch[:, : len(chunks[0])]
            named.update(zip((*formula.updated, "g", "s", "t"), arrays, strict=True))
            for ufunc, names in steps:
                ufunc(*map(named.get, names))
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
        self._executor = cache(self._open)

    def apply(
        self, formula: Formula, tensors: Sequence[Value], g: Value, numbers: Mapping[str, float]
    ) -> list[Value]:
        code = _element_type(g)
        with np.errstate(over="ignore"):
            feeds = {name: np.array(number, DTYPES[code]) for name, number in numbers.items()}
        feeds.update(zip((*formula.updated, "g"), (*tensors, g), strict=True))
        return self._executor(formula, code).run(feeds)

    def add(self, total: Value, g: Value) -> Value:
        return self.apply(_ACCUMULATE, [total], g, {})[0]

    def squares(self, g: Value) -> float:
        return float(to_host(self._executor(None, _element_type(g)).run({"g": g})[0]))

    def _open(self, formula: Formula | None, code: int) -> Executor:
        if formula:
            graph = _graph_of(formula, code)
        else:
            graph = onnx.parser.parse_graph(_SQUARES)
            graph.input.append(helper.make_tensor_value_info("g", code, None))
            graph.output.add(name="squares")
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
        return Executor(self._rank, model, model.graph)


Kernels = HostKernels | DeviceKernels


def _graph_of(formula: Formula, code: int) -> onnx.GraphProto:
    """An ONNX value is assigned once, so each assignment gets a name of its own."""
    graph, latest = onnx.GraphProto(name="kernel"), {}
    for number, (result, op, operands) in enumerate(formula.assignments):
        for name in dict.fromkeys(name for name in operands if name not in latest):
            shape = None if name in (*formula.updated, "g") else ()
            graph.input.append(helper.make_tensor_value_info(name, code, shape))
            latest[name] = name
        inputs, latest[result] = [latest[name] for name in operands], f"{result}/{number}"
        graph.node.append(helper.make_node(op, inputs, [latest[result]]))
    for name in formula.updated:
        graph.output.append(helper.make_tensor_value_info(latest[name], code, None))
        graph.output[-1].metadata_props.add(key=ops.LOCATION, value=ops.DEVICE)
    return graph


def _chunks(array: Array) -> list[Array]:
    flat = array.reshape(-1)
    return [flat[start : start + _CHUNK] for start in range(0, len(flat), _CHUNK)]


def _element_type(value: Value) -> int:
    return ELEMENT_TYPES[value.dtype] if isinstance(value, np.ndarray) else value.element_type()
