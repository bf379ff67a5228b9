"""How far one array is from another, and how far a model's precision allows."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto

from graphshard.errors import InputError
from graphshard.format import ops

# From the widest tolerance down.
RELATIVE_TOLERANCES = {"quantized": 0.06, "bfloat16": 0.05, "float16": 0.01, "": 1e-4}
_HALVES: dict[int, str] = {TensorProto.FLOAT16: "float16", TensorProto.BFLOAT16: "bfloat16"}
_QUANTIZED_OP = re.compile(r"[Qq]uantize|Integer|NBits|Bnb4|^Q[A-Z]")
_PIECE = 1 << 20  # elements widened to float64 at a time


@dataclass(frozen=True)
class Tolerance:
    """A float may be off by `atol`, plus `rtol` of its tensor's largest finite expected value."""

    rtol: float
    atol: float = 0.0
    precision: str = ""  # what in the model made `rtol` wider than usual

    @classmethod
    def choose(cls, model: onnx.ModelProto, rtol: float | None, atol: float | None) -> Tolerance:
        for flag, number in ("--rtol", rtol), ("--atol", atol):
            if number is not None and not 0 <= number < np.inf:
                raise InputError(f"{flag} is {number}: give a number from 0 up")
        if rtol is not None:
            return cls(rtol, atol or 0.0)
        found = _precisions(model)
        precision = next(each for each in RELATIVE_TOLERANCES if each in found or not each)
        return cls(RELATIVE_TOLERANCES[precision], atol or 0.0, precision)

    def __str__(self) -> str:
        text = f"{self.rtol:g} of the largest value" + (f" plus {self.atol:g}" if self.atol else "")
        return text + (self.precision and f", for a {self.precision} model")


@dataclass(frozen=True)
class Comparison:
    """`problem` is empty if the arrays agree. `error` is the largest between finite floats."""

    name: str
    problem: str = ""
    error: float = 0.0
    allowed: float = 0.0

    def __str__(self) -> str:
        if self.problem:
            return f"{self.name}: differs: {self.problem}"
        if not self.error:
            return f"{self.name}: equal"
        return f"{self.name}: off by at most {self.error:.3g}, of {self.allowed:.3g} allowed"


def compare(
    name: str, got: NDArray[Any], expected: NDArray[Any], tolerance: Tolerance
) -> Comparison:
    """Floats must be close, with NaN and infinities in the same places; anything else equal."""
    if got.dtype.kind in "OUS":
        got, expected = got.astype(object), expected.astype(object)
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        shapes = (f"{each.dtype}{list(each.shape)}" for each in (got, expected))
        return Comparison(name, "it is {}, expected {}".format(*shapes))
    error = allowed = 0.0
    wrong = np.asarray(got != expected).reshape(-1)
    if "float" in expected.dtype.name:
        allowed = tolerance.atol + tolerance.rtol * largest(expected)
        flat = got.reshape(-1), expected.reshape(-1)
        for start in range(0, expected.size, _PIECE):
            a, b = (each[start : start + _PIECE].astype(np.float64) for each in flat)
            wrong[start : start + _PIECE] = ~np.isclose(a, b, 0, allowed, equal_nan=True)
            with np.errstate(invalid="ignore", over="ignore"):
                error = max(error, largest(a - b))
    if not wrong.any():
        return Comparison(name, "", error, allowed)
    at = np.unravel_index(wrong.argmax(), expected.shape)
    problem = f"{got[at]!s} at {list(map(int, at))}, expected {expected[at]!s}"
    problem += f"; {wrong.sum():,} of {wrong.size:,} elements are wrong"
    if error > allowed:
        problem += f", by up to {error:.3g} where {allowed:.3g} is allowed"
    return Comparison(name, problem, error, allowed)


def largest(array: NDArray[Any]) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _precisions(model: onnx.ModelProto) -> set[str]:
    bodies = model.graph.node, *(function.node for function in model.functions)
    nodes = [node for body in bodies for node in ops.walk(body)]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    types = {attribute.i for attribute in attributes if attribute.name in ("to", "dtype")}
    types |= {attribute.t.data_type for attribute in attributes}
    for graph in ops.graphs(model.graph):
        types |= {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        types |= {tensor.data_type for tensor in graph.initializer}
    found = {name for dtype, name in _HALVES.items() if dtype in types}
    return found | {"quantized" for node in nodes if _QUANTIZED_OP.search(node.op_type)}
