"""Quantized weights and activations. A gradient passes straight through a rounding.

A weight is dequantized where the backward pass needs it, and always by a DequantizeLinear:
onnxruntime merges equal nodes of any other op, and would so keep the result for the next use.
"""

import numpy as np
import onnx_ir as ir

from graphshard.autodiff.backward import (
    Backward,
    BackwardBuilder,
    definition,
    gradient,
    known_shape,
)
from graphshard.autodiff.rules.contraction import as_matrix
from graphshard.autodiff.rules.layout import pad
from graphshard.graph.op import NoRule, Op
from graphshard.sharding.size import Size, ceil_divide, product

_FLOAT, _BYTE = ir.DataType.FLOAT, ir.DataType.UINT8
_SCALES, _ZERO_POINTS, _GROUPS, _BIAS = range(2, 6)


@definition("com.microsoft.MatMulNBits")
def _matmul(b: BackwardBuilder, op: Op) -> list[ir.Value]:
    weight = b.cast(dequantized(b, op), op.dtype())
    y = b.reshape(b.Gemm(as_matrix(b, op.input()), weight, transB=1), op.result_shape())
    return [b.Add(y, op.input(_BIAS)) if op.has(_BIAS) else y]


def dequantized(b: BackwardBuilder, op: Op) -> ir.Value:
    """The weight of a MatMulNBits, as [N, K] in float32."""
    depth, block, columns = op.attribute("K"), op.attribute("block_size"), op.result_shape()[-1]
    bits, blocks = op.attribute("bits", 4), ceil_divide(depth, block)
    if op.attribute("weight_prepacked"):
        raise NoRule("its weight is prepacked")
    if op.has(_GROUPS):
        raise NoRule("it has a g_idx")
    if bits not in (2, 4, 8):
        raise NoRule(f"its weight has {bits} bits")
    rows, grid = [columns, blocks * block], [columns, blocks]
    codes = _unpack(b, b.reshape(op.input(1), [*grid, block * bits // 8]), bits)
    scales = b.cast(b.reshape(op.input(_SCALES), grid), _FLOAT)
    if not op.has(_ZERO_POINTS):
        points = b.full(grid, 1 << bits - 1, _BYTE)
    elif op.dtype(_ZERO_POINTS) == _BYTE:
        packed = b.reshape(op.input(_ZERO_POINTS), [columns, ceil_divide(blocks * bits, 8)])
        points = _first(b, _unpack(b, packed, bits), 1, blocks)
    else:
        points = b.reshape(op.input(_ZERO_POINTS), grid)
    if points.dtype == _BYTE:
        # Scales along the first dimension take onnxruntime's vectorized kernel.
        scales, points = (b.reshape(each, [product(grid)]) for each in (scales, points))
        weight = b.DequantizeLinear(as_matrix(b, codes), scales, points, axis=0)
        return _first(b, b.reshape(weight, rows), 1, depth)
    numbers = b.DequantizeLinear(codes, np.ones((), np.float32))
    scales, points = (b.reshape(b.cast(each, _FLOAT), [*grid, 1]) for each in (scales, points))
    return _first(b, b.reshape(b.Mul(b.Sub(numbers, points), scales), rows), 1, depth)


def _unpack(b: BackwardBuilder, packed: ir.Value, bits: int) -> ir.Value:
    """A byte for each number along the last dimension. The first is in the lowest bits."""
    if bits == 8:
        return packed
    *outer, length = known_shape(packed)
    # onnxruntime's bitwise ops are many times slower on a last dimension that is short.
    flat, planes = b.reshape(packed, [product(outer) * length]), []
    for shift in range(0, 8, bits):
        plane = b.BitShift(flat, np.array(shift, np.uint8), direction="RIGHT") if shift else flat
        if shift + bits < 8:
            plane = b.BitwiseAnd(plane, np.array((1 << bits) - 1, np.uint8))
        planes.append(b.Unsqueeze(plane, [1]))
    return b.reshape(b.Concat(*planes, axis=1), [*outer, length * len(planes)])


def _first(b: BackwardBuilder, value: ir.Value, dim: int, length: Size) -> ir.Value:
    shape = list(known_shape(value))
    whole, shape[dim] = shape[dim], length
    return value if whole == length else b.shaped(shape, "Slice", value, [0], [length], [dim])


def _repeat(b: BackwardBuilder, by_block: ir.Value, dim: int, block: int, length: Size) -> ir.Value:
    """Each block's number for each of its elements, of which `dim` has `length`."""
    shape = known_shape(by_block)
    outer, blocks, inner = shape[:dim], shape[dim], shape[dim + 1 :]
    wide = b.expand(
        b.reshape(by_block, [*outer, blocks, 1, *inner]), [*outer, blocks, block, *inner]
    )
    return _first(b, b.reshape(wide, [*outer, blocks * block, *inner]), dim, length)


@definition("com.microsoft.GatherBlockQuantized")
def _gather(b: BackwardBuilder, op: Op) -> list[ir.Value]:
    """Only its scales can have a gradient."""
    axis = op.attribute("gather_axis", 0) % op.rank()
    blocked = op.attribute("quantize_axis", 1) % op.rank()
    if axis == blocked:
        raise NoRule("it looks up along its blocks")
    operands = [*op.inputs[:2], b.full(op.shape(2), 1, op.dtype(2)), *op.inputs[3:]]
    like = [(op.dtype(2), op.result_shape())]
    (numbers,) = b.node(op.type, operands, op.node.attributes, domain=op.node.domain, like=like)
    dim = blocked + (op.rank(1) - 1) * (blocked > axis)
    scales, block = b.Gather(op.input(2), op.input(1), axis=axis), op.attribute("block_size", 128)
    return [b.Mul(numbers, _repeat(b, scales, dim, block, op.result_shape()[dim]))]


def _parameter(op: Backward, index: int) -> ir.Value:
    """A scale or zero point in float32, such that it broadcasts to the op's input."""
    b = op.b
    if not op.has(index):
        return b.value(np.zeros((), np.float32))
    value = b.cast(op.input(index), _FLOAT)
    if product(op.shape(index)) == 1:
        return b.reshape(value, [])
    if block := op.attribute("block_size"):
        return _repeat(b, value, op.axis(1), block, op.shape()[op.axis(1)])
    return b.along(value, op.axis(1), op.rank())


@gradient("DequantizeLinear com.microsoft.DequantizeLinear")
def _dequantize(op: Backward) -> list[ir.Value | None]:
    b, dy = op.b, op.b.cast(op.dy, _FLOAT)
    by_scale = None
    if op.wants(1):
        numbers = b.Sub(b.cast(op.x, _FLOAT), _parameter(op, 2))
        by_scale = _sum_by_scale(op, b.Mul(dy, numbers))
    return [b.Mul(dy, _parameter(op, 1)), by_scale]


@gradient("QuantizeLinear com.microsoft.QuantizeLinear")
def _quantize(op: Backward) -> list[ir.Value | None]:
    """As torch's fake quantization: what is clipped gets no gradient."""
    b, dtype, scale = op.b, op.y.dtype, _parameter(op, 1)
    assert dtype is not None
    steps = b.Div(b.cast(op.x, _FLOAT), scale)
    code = steps if dtype.is_floating_point() else b.Add(b.Round(steps), _parameter(op, 2))
    inside = b.And(b.GreaterOrEqual(code, float(dtype.min)), b.LessOrEqual(code, float(dtype.max)))
    dx = b.Div(b.where(inside, op.dy, 0), scale)
    return [dx, _sum_by_scale(op, b.Neg(b.Mul(dx, steps))) if op.wants(1) else None]


def _sum_by_scale(op: Backward, terms: ir.Value) -> ir.Value:
    """Add up the elements that share a scale."""
    b, shape, axis = op.b, op.shape(), op.axis(1)
    if product(op.shape(1)) == 1:
        return b.reshape(b.sum(terms, range(op.rank())), op.shape(1))
    if not (block := op.attribute("block_size")):
        return b.sum(terms, set(range(op.rank())) - {axis}, keep=False)
    blocks = op.shape(1)[axis]
    after = [(blocks * block - size) * (dim == axis) for dim, size in enumerate(shape)]
    terms = pad(b, terms, [0] * op.rank(), after)
    terms = b.reshape(terms, [*shape[:axis], blocks, block, *shape[axis + 1 :]])
    return b.sum(terms, [axis + 1], keep=False)
