"""How far one array is from another, and how far a model's precision allows."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto

from graphshard.errors import InputError
from graphshard.format import ops

Array = NDArray[Any]

# From the widest tolerance down.
RELATIVE_TOLERANCES = {"bfloat16": 0.05, "float16": 0.01, "": 1e-4}
_QUANTIZED_TOLERANCE = 0.06
QUANTIZED_OP = re.compile(r"[Qq]uantize|Integer|NBits|Bnb4|^Q[A-Z]")
MASK_SIZE = 1000  # a value above this may be a mask's
_HALVES: dict[int, str] = {TensorProto.FLOAT16: "float16", TensorProto.BFLOAT16: "bfloat16"}
_PIECE = 1 << 20  # elements widened to float64 at a time


@dataclass(frozen=True)
class Tolerance:
    """A float may be off by `atol`, plus `rtol` of its own size or of its tensor's `scale`."""

    rtol: float
    atol: float = 0.0
    reason: str = ""  # why `rtol` is wider than usual
    strict: bool = False  # for results that get a second hearing, against measured noise

    @classmethod
    def choose(
        cls, model: onnx.ModelProto, rtol: float | None, atol: float | None, runnable: bool
    ) -> Tolerance:
        for flag, number in ("--rtol", rtol), ("--atol", atol):
            if number is not None and not 0 <= number < np.inf:
                raise InputError(f"{flag} is {number}: give a number from 0 up")
        if rtol is not None:
            return cls(rtol, atol or 0.0)
        found = _precisions(model)
        precision = next(each for each in RELATIVE_TOLERANCES if each in found or not each)
        reason = precision and f"for a {precision} model"
        strict = cls(RELATIVE_TOLERANCES[precision], atol or 0.0, reason, strict=True)
        return strict if runnable else strict.unmeasured(is_quantized(model))

    def unmeasured(self, quantized: bool) -> Tolerance:
        """What to allow where the original cannot be run to measure its noise."""
        if quantized:
            reason = "for a quantized model whose noise cannot be measured"
            return Tolerance(_QUANTIZED_TOLERANCE, self.atol, reason)
        return Tolerance(self.rtol, self.atol, self.reason)

    def scale(self, array: Array) -> float:
        """The largest value, but not one that dwarfs the small ones, as a mask's -1e9 does."""
        sizes = np.abs(array[np.isfinite(array) & (array != 0)])
        if not sizes.size:
            return 0.0
        sample = np.unique(sizes[:: sizes.size // _PIECE | 1].astype(np.float64))
        # A mask may fill most of a tensor. It then stands far above a few ordinary values.
        gaps = (sample[4:] > MASK_SIZE) & (sample[4:] / 64 > sample[3:-1])
        sample = sample[: 4 + gaps.argmax()] if gaps.any() else sample
        small = float(sample[sample.size // 10])
        # A tenth of normal values lie under 0.13 deviations, so 64 times that is above them all.
        return min(float(sizes.max()), 64 * small if self.strict else max(1024 * small, 1))

    def __str__(self) -> str:
        text = f"{self.rtol:.2g} of each output's scale"
        text += f" plus {self.atol:g}" if self.atol else ""
        return text + (self.reason and f", {self.reason}")


@dataclass(frozen=True)
class Comparison:
    """`problem` is empty if the arrays agree.

    `error` and `allowed` are those of the finite float that is nearest its limit, or furthest past.
    """

    name: str
    problem: str = ""
    error: float = 0.0
    allowed: float = 0.0
    excused: int = 0  # elements that differ where rounding alone changes the original too

    def __str__(self) -> str:
        if self.problem:
            return f"{self.name}: {self.problem}"
        text = f"off by {self.error:.3g}, of {self.allowed:.3g} allowed" if self.error else "equal"
        rest = f", but for {self.excused:,} that rounding decides" if self.excused else ""
        return f"{self.name}: {text}{rest}"

    def severity(self) -> tuple[bool, int, float]:
        return bool(self.problem), self.excused, self.allowed and self.error / self.allowed


def compare(
    name: str,
    got: Array,
    expected: Array,
    tolerance: Tolerance,
    *,
    scale: float | None = None,
    noise: Array | None = None,
) -> Comparison:
    """Floats must be close, with NaN and infinities in the same places; anything else equal.

    Each element may also be off by its `noise`, which for all but floats is true or false.
    """
    if got.dtype.kind in "OUS":
        got, expected = got.astype(object), expected.astype(object)
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        shapes = (f"{each.dtype}{list(each.shape)}" for each in (got, expected))
        return Comparison(name, "it is {}, expected {}".format(*shapes))
    noise = np.broadcast_to(0 if noise is None else noise, expected.shape)
    wrong = np.asarray(got != expected).reshape(-1)
    worst, excused = (0.0, 0.0, 0.0), 0
    if is_float(expected):
        scale = tolerance.scale(expected) if scale is None else scale
        for part, errors, sizes in _errors(got, expected, scale):
            limits = tolerance.atol + tolerance.rtol * sizes + noise.flat[part]
            wrong[part] = errors > limits
            errors[np.isinf(errors)] = 0
            with np.errstate(over="ignore"):
                shares = errors / np.maximum(limits, np.finfo(np.float64).tiny)
            at = shares.argmax()
            worst = max(worst, (float(shares[at]), float(errors[at]), float(limits[at])))
    else:
        excused = int(wrong.sum())
        wrong &= noise.reshape(-1) == 0
    _, error, allowed = worst
    if not wrong.any():
        return Comparison(name, "", error, allowed, excused)
    where = np.unravel_index(wrong.argmax(), expected.shape)
    problem = f"{got[where]!s} at {list(map(int, where))}, expected {expected[where]!s}"
    problem += f"; {wrong.sum():,} of {wrong.size:,} elements are wrong"
    if error > allowed:
        problem += f", one by {error:.3g} where {allowed:.3g} is allowed"
    return Comparison(name, problem, error, allowed)


def needed_rtol(got: Array, expected: Array, scale: float) -> float:
    """The least `rtol` at which the finite floats agree."""
    shares = (errors / sizes for _, errors, sizes in _errors(got, expected, scale or 1))
    return max((float(each[np.isfinite(each)].max(initial=0)) for each in shares), default=0)


def _errors(got: Array, expected: Array, scale: float) -> Iterator[tuple[slice, Array, Array]]:
    """Piece by piece, each element's error and the size that it is held to."""
    flat = got.reshape(-1), expected.reshape(-1)
    for start in range(0, expected.size, _PIECE):
        part = slice(start, start + _PIECE)
        a, b = (each[part].astype(np.float64) for each in flat)
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.abs(a - b)
        errors[np.isnan(errors)] = np.inf
        errors[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
        yield part, errors, np.maximum(np.where(np.isfinite(b), np.abs(b), 0), scale)


def is_float(array: Array) -> bool:
    return "float" in array.dtype.name


def is_quantized(model: onnx.ModelProto) -> bool:
    return any(QUANTIZED_OP.search(node.op_type) for node in _nodes(model))


def _nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for nodes in model.graph.node, *(function.node for function in model.functions):
        yield from ops.walk(nodes)


def _precisions(model: onnx.ModelProto) -> set[str]:
    attributes = [attribute for node in _nodes(model) for attribute in node.attribute]
    types = {attribute.i for attribute in attributes if attribute.name in ("to", "dtype")}
    types |= {attribute.t.data_type for attribute in attributes}
    for graph in ops.graphs(model.graph):
        types |= {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        types |= {tensor.data_type for tensor in graph.initializer}
    return {name for dtype, name in _HALVES.items() if dtype in types}
