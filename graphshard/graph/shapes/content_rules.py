"""The elements of small tensors, followed symbolically through shape arithmetic."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from graphshard.graph.facts import Contents, as_contents, constant_of, contents_of
from graphshard.graph.op import NoRule, Op
from graphshard.graph.shapes import real_sizes
from graphshard.graph.shapes.geometry import reduced_dims, slice_spans
from graphshard.sharding.sharing import memoized
from graphshard.sharding.size import (
    Size,
    at_least,
    divide,
    is_static,
    maximum,
    minimum,
    product,
    terms,
)

Static = tuple[int, ...]


def infer_contents(op: Op, shape: Static) -> Contents | None:
    """The elements of the op's first result, whose shape is small and static."""
    if op.type in _MOVES:
        result = _MOVES[op.type](op, shape)
    elif op.type == "Mod" and not op.attribute("fmod"):
        result = _each(lambda a, b: a % b if at_least(b, 1) else _modulo(a, b), op)
    elif op.type in _REAL and op.dtype() in _WIDE_FLOATS:
        result = _each(_REAL[op.type], op)
    elif op.type in _ELEMENTWISE and not op.dtype(len(op.inputs) - 1).is_floating_point():
        result = _each(_ELEMENTWISE[op.type], op)
    else:
        return None
    contents = np.array(result, dtype=object).reshape(shape)
    return None if _overflows(op, contents) else contents


def _overflows(op: Op, contents: Contents) -> bool:
    dtype = op.outputs[0].dtype
    if dtype is None or not dtype.is_integer():
        return False
    return not all(size is None or _fits(size, dtype) for size in contents.flat)


@memoized
def _fits(size: Size, dtype: ir.DataType) -> bool:
    if isinstance(size, int):
        return bool(dtype.min <= size <= dtype.max)
    # A size fits 32 bits, but not when it is multiplied by much.
    small = all(abs(count) < 2 ** (dtype.bitwidth - 24) for count in terms(size).values())
    return dtype.bitwidth >= 32 and small and (dtype.is_signed() or at_least(size, 0))


def _each(function: Callable[..., Any], op: Op, count: int | None = None) -> Any:
    def apply(*elements: Any) -> Any:
        return None if None in elements else function(*elements)

    operands = [op.contents(index) for index in range(count or len(op.inputs))]
    return np.frompyfunc(apply, len(operands), 1)(*operands)


def _at_least(a: Size, b: Size) -> int | None:
    return 1 if at_least(a, b) else 0 if at_least(b, a + 1) else None


def _equal(a: Size, b: Size) -> int | None:
    return 1 if a == b else 0 if at_least(a, b + 1) or at_least(b, a + 1) else None


def _truncating_divide(a: Size, b: Size) -> Size | None:
    if (exact := divide(a, b)) is not None or b == 0 or not at_least(b, 0):
        return exact
    return maximum(a, 0) // b - maximum(-a, 0) // b


def _modulo(a: Size, b: Size) -> Size | None:
    return a % b if b != 0 and at_least(a, 0) and at_least(b, 0) else None


_ELEMENTWISE: dict[str, Callable[..., Size | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _truncating_divide,
    "Mod": _modulo,
    "Abs": lambda a: maximum(a, -a),
    "Min": lambda *sizes: reduce(minimum, sizes),
    "Max": lambda *sizes: reduce(maximum, sizes),
    "Equal": _equal,
    "GreaterOrEqual": _at_least,
    "Greater": lambda a, b: _at_least(a, b + 1),
    "LessOrEqual": lambda a, b: _at_least(b, a),
    "Less": lambda a, b: _at_least(b, a + 1),
    "Not": lambda a: 1 - a,
    "And": operator.and_,
    "Or": operator.or_,
    "Where": lambda condition, a, b: a if condition else b,
}


_WIDE_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_REAL: dict[str, Callable[..., real_sizes.Real]] = {
    "Mul": real_sizes.scale,
    "Div": real_sizes.shrink,
    "Min": partial(real_sizes.choose, minimum),
    "Max": partial(real_sizes.choose, maximum),
    "Floor": real_sizes.floor,
    "Ceil": real_sizes.ceil,
}


def _cast(op: Op, shape: Static) -> Any:
    dtype = op.outputs[0].dtype
    if dtype is not None and dtype.is_integer() and op.dtype().is_integer():
        return op.contents()
    if constant_of(op.input()) is None and dtype is not None:
        if dtype in _WIDE_FLOATS and op.dtype().is_integer():
            return _each(real_sizes.from_size, op, 1)
        if dtype.is_integer() and op.dtype() in _WIDE_FLOATS:
            return _each(real_sizes.to_size, op, 1)
        if dtype == op.dtype():
            return op.contents()
    if dtype is None or dtype.name not in ("BOOL", "INT32", "INT64", "FLOAT", "DOUBLE"):
        raise NoRule("the type is too narrow to follow")
    with np.errstate(all="ignore"):
        return as_contents(op.constant(0).astype(dtype.numpy()))


def _concat(op: Op, shape: Static) -> Contents:
    parts = []
    for index, part_shape in enumerate(op.shapes()):
        if not is_static(part_shape):
            raise NoRule("a length is known only at run time")
        known = contents_of(op.input(index))
        parts.append(np.full(part_shape, None) if known is None else known)
    return np.concatenate([part for part in parts if part.size] or parts, op.axis())


def _gather(op: Op, shape: Static) -> Any:
    indices, length = op.constant(1), op.contents().shape[op.axis()]
    if indices.size and not -length <= indices.min() <= indices.max() < length:
        raise NoRule("an index is out of range")
    return np.take(op.contents(), indices, op.axis())


def _slice(op: Op, shape: Static) -> Contents:
    contents = op.contents()
    for dim, span in slice_spans(op).items():
        if span is None or not is_static(run := span[:2]):
            raise NoRule("its bounds are known only at run time")
        start, count = run
        contents = np.take(contents, start + span.step * np.arange(count), dim)
    return contents


def _fill(op: Op, shape: Static) -> Contents:
    value = op.attribute("value")
    return np.broadcast_to(as_contents(value.numpy() if value else np.zeros(1)).reshape(()), shape)


def _reduce_prod(op: Op, shape: Static) -> Any:
    if op.dtype().is_floating_point() or len(reduced_dims(op)) != op.rank():
        raise NoRule("it is no product of sizes")
    return product(op.sizes(0))


_MOVES: dict[str, Callable[[Op, Static], Any]] = {
    **dict.fromkeys(
        ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"), lambda op, _: op.contents()
    ),
    "Shape": lambda op, _: list(op.shape()[op.attribute("start") : op.attribute("end")]),
    "Size": lambda op, _: product(op.shape()),
    "Expand": lambda op, shape: np.broadcast_to(op.contents(), shape),
    "Transpose": lambda op, _: op.contents().transpose(op.attribute("perm")),
    "Cast": _cast,
    "CastLike": _cast,
    "Concat": _concat,
    "ConstantOfShape": _fill,
    "Gather": _gather,
    "ReduceProd": _reduce_prod,
    "Slice": _slice,
}
