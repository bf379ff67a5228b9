"""The optimizers, as small ONNX graphs that work on a shard of any shape."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx

from graphshard.format import ops
from graphshard.runtime.executor import Executor
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import ELEMENT_TYPES, Value, to_host
from graphshard.training.settings import Settings

_CHUNK = 1 << 16  # elements; the temporaries of so few stay in the processor's cache


class Formula(NamedTuple):
    """`text` gives `new_NAME` for each of `updated`, from those, `g` and some numbers."""

    updated: tuple[str, ...]
    text: str


_DECAYED = "scaled = Mul (g, factor)  decay = Mul (w, weight_decay)  d = Add (scaled, decay)"
_SGD = Formula(("w",), f"{_DECAYED}  step = Mul (d, lr)  new_w = Sub (w, step)")
_MOMENTUM = Formula(
    ("w", "momentum_buffer"),
    f"""{_DECAYED}
    kept = Mul (momentum_buffer, momentum)  new_momentum_buffer = Add (kept, d)
    step = Mul (new_momentum_buffer, lr)    new_w = Sub (w, step)
    """,
)
_ADAGRAD = Formula(
    ("w", "sum"),
    f"""{_DECAYED}
    square = Mul (d, d)    new_sum = Add (sum, square)
    root = Sqrt (new_sum)  bound = Add (root, eps)
    ratio = Div (d, bound) step = Mul (ratio, lr)  new_w = Sub (w, step)
    """,
)
_ADAMW = Formula(
    ("w", "exp_avg", "exp_avg_sq"),
    """
    d = Mul (g, factor)               square = Mul (d, d)
    kept1 = Mul (exp_avg, beta1)      added1 = Mul (d, rest1)
    kept2 = Mul (exp_avg_sq, beta2)   added2 = Mul (square, rest2)
    new_exp_avg = Add (kept1, added1) new_exp_avg_sq = Add (kept2, added2)
    root = Sqrt (new_exp_avg_sq)      bound = Add (root, eps)
    ratio = Div (new_exp_avg, bound)  step = Mul (ratio, lr)
    decayed = Mul (w, shrink)         new_w = Sub (decayed, step)
    """,
)
_ACCUMULATE = Formula(("total",), "new_total = Add (total, g)")
# Rows are summed apart, since one float32 sum of millions of squares loses digits.
_SQUARES = Formula(
    (),
    """
    front = Constant <value_ints = [0]> ()  last = Constant <value_ints = [-1]> ()
    table = Unsqueeze (g, front)            rows = ReduceSumSquare (table, last)
    wide = Cast <to = 11> (rows)            squares = ReduceSum <keepdims = 0> (wide)
    """,
)


def formula_of(settings: Settings) -> Formula:
    sgd = _MOMENTUM if settings.momentum else _SGD
    return {"sgd": sgd, "adamw": _ADAMW, "adagrad": _ADAGRAD}[settings.optimizer]


def numbers_of(settings: Settings, lr: float, update: int) -> dict[str, float]:
    """The numbers that the formula reads in update number `update`, counted from 1."""
    if settings.optimizer != "adamw":
        return {"lr": lr} | {k: getattr(settings, k) for k in ("weight_decay", "momentum", "eps")}
    beta1, beta2 = settings.betas
    root_correction = (1 - beta2**update) ** 0.5
    return {
        "beta1": beta1,
        "beta2": beta2,
        "rest1": 1 - beta1,
        "rest2": 1 - beta2,
        "lr": lr * root_correction / (1 - beta1**update),
        "eps": settings.eps * root_correction,
        "shrink": 1 - lr * settings.weight_decay,
    }


class Kernels:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._executor = cache(self._open)

    def apply(
        self, formula: Formula, tensors: Sequence[Value], g: Value, numbers: Mapping[str, float]
    ) -> list[Value]:
        """The new values of `tensors`. Large ones in host memory are changed in place."""
        code = _element_type(g)
        executor = self._executor(formula, code)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
        with np.errstate(over="ignore"):
            feeds = {name: np.array(number, dtype) for name, number in numbers.items()}
        names, operands = (*formula.updated, "g"), (*tensors, g)
        if self._rank.engine.accelerated or g.size <= _CHUNK:
            return executor.run(feeds | dict(zip(names, operands, strict=True)))
        tensors = [np.require(tensor, requirements=["C", "W"]) for tensor in tensors]
        flat = [array.reshape(-1) for array in (*tensors, g)]
        for start in range(0, g.size, _CHUNK):
            chunks = [array[start : start + _CHUNK] for array in flat]
            results = executor.run(feeds | dict(zip(names, chunks, strict=True)))
            for chunk, result in zip(chunks, results, strict=False):
                chunk[:] = result
        return tensors

    def add(self, total: Value, g: Value) -> Value:
        # Not in place: onnxruntime may give two equal gradients one buffer.
        return self._executor(_ACCUMULATE, _element_type(g)).run({"total": total, "g": g})[0]

    def squares(self, g: Value) -> float:
        return float(to_host(self._executor(_SQUARES, _element_type(g)).run({"g": g})[0]))

    def _open(self, formula: Formula, code: int) -> Executor:
        header = '<ir_version: 10, opset_import: ["" : 18]>'
        model = onnx.parser.parse_model(f"{header} kernel () => () {{ {formula.text} }}")
        graph, tensors = model.graph, {*formula.updated, "g"}
        made = {name for node in graph.node for name in node.output}
        for name in dict.fromkeys(n for node in graph.node for n in node.input if n not in made):
            shape = None if name in tensors else ()
            graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))
        for name in formula.updated:
            graph.output.append(onnx.helper.make_tensor_value_info(f"new_{name}", code, None))
            graph.output[-1].metadata_props.add(key=ops.LOCATION, value=ops.DEVICE)
        if not formula.updated:
            graph.output.add(name=graph.node[-1].output[0])
        return Executor(self._rank, model, graph)


def _element_type(value: Value) -> int:
    return ELEMENT_TYPES[value.dtype] if isinstance(value, np.ndarray) else value.element_type()
