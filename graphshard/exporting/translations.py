"""ONNX for the torch ops whose usual translation overflows, or forgets what training needs."""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops import common

from graphshard.graph.marks import BY_FREQUENCY, PADDING, ROLE, Role

op: Any = opset18
aten = torch.ops.aten
_FLOAT = ir.DataType.FLOAT


@torch.library.custom_op("graphshard::mark", mutates_args=())  # type: ignore[untyped-decorator]
def mark(x: torch.Tensor, role: str, of: torch.Tensor | None = None) -> torch.Tensor:
    """`x`, from a node that has this `Role`. It requires a gradient if `x` or `of` does."""
    return x.clone()


mark.register_fake(lambda x, role, of=None: torch.empty_like(x))
mark.register_autograd(lambda context, gradient: (gradient, None, None))


def _noted(value: Any, key: str, text: object) -> Any:
    value.producer().metadata_props[key] = str(text)
    return value


def _mark(x: Any, role: str, of: Any = None) -> Any:
    return _noted(op.CastLike(x, of) if role == Role.OUTGOING else op.Identity(x), ROLE, role)


def _embedding(
    weight: Any,
    indices: Any,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    rows = op.Gather(weight, indices)
    if padding_idx >= 0:
        _noted(rows, PADDING, padding_idx)
    return _noted(rows, BY_FREQUENCY, 1) if scale_grad_by_freq else rows


def _bernoulli(chance: Any) -> Any:
    """The optimizer takes a Bernoulli node for one that is not random."""
    wide = op.Cast(chance, to=_FLOAT)
    return op.CastLike(op.Less(op.RandomUniformLike(wide), wide), chance)


def _uniform(shape: Any, *, low: float, high: float, dtype: int, **others: Any) -> Any:
    zeros = op.ConstantOfShape(common.merge_dims(shape))
    return op.Cast(op.RandomUniformLike(zeros, low=float(low), high=float(high)), to=dtype)


def _number(number: float, like: Any) -> Any:
    return op.CastLike(op.Constant(value=ir.tensor(number, dtype=ir.DataType.DOUBLE)), like)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """Max and Min would halve the gradient at a bound."""
    low, high = (None if bound is None else op.CastLike(bound, x) for bound in (min, max))
    if x.dtype.is_floating_point() and not any(len(getattr(b, "shape", ())) for b in (min, max)):
        return op.Clip(x, low, high)
    raised = x if low is None else op.Max(x, low)
    return raised if high is None else op.Min(raised, high)


def _log_sigmoid(x: Any) -> Any:
    return op.Sub(op.Min(x, _number(0, x)), _log1p(op.Exp(op.Neg(op.Abs(x)))))


def _log1p(x: Any) -> Any:
    """Adds what rounding `1 + x` took from a small `x`."""
    one, small = _number(1, x), op.Clip(x, _number(-0.5, x), _number(0.5, x))
    rounded = op.Add(small, one)
    lost = op.Div(op.Sub(small, op.Sub(rounded, one)), rounded)
    return op.Add(op.Log(op.Add(x, one)), lost)


def _expm1(x: Any) -> Any:
    one, half, power = _number(1, x), _number(0.5, x), op.Exp(x)
    near_zero = op.Mul(op.Tanh(op.Mul(x, half)), op.Add(power, one))
    return op.Where(op.Less(op.Abs(x), half), near_zero, op.Sub(power, one))


def _log_add_exp(a: Any, b: Any, base: float = math.e) -> Any:
    rate, is_first = _number(math.log(base), a), op.Greater(a, b)
    high, low = op.Where(is_first, a, b), op.Where(is_first, b, a)
    gap = op.Sub(low, high)
    gap = op.Where(op.And(op.Equal(a, b), op.IsNaN(gap)), _number(0, a), gap)  # two infinities
    return op.Add(high, op.Div(_log1p(op.Exp(op.Mul(gap, rate))), rate))


def _log_add_exp2(a: Any, b: Any) -> Any:
    return _log_add_exp(a, b, 2)


def _detach(x: Any) -> Any:
    return _mark(x, Role.DETACH)


FOR_INFERENCE: dict[Any, Callable[..., Any]] = {
    aten.bernoulli.default: _bernoulli,
    aten.clamp.Tensor: _clamp,
    aten.embedding.default: _embedding,
    aten.expm1.default: _expm1,
    aten.log1p.default: _log1p,
    aten.log_sigmoid.default: _log_sigmoid,
    aten.logaddexp.default: _log_add_exp,
    aten.logaddexp2.default: _log_add_exp2,
    aten.special_expm1.default: _expm1,
    torch.ops.prims.uniform.default: _uniform,
}
FOR_TRAINING = FOR_INFERENCE | {
    aten.detach.default: _detach,
    torch.ops.graphshard.mark.default: _mark,
}
