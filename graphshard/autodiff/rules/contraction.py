"""Products of tensors."""

import onnx_ir as ir

from graphshard.autodiff.backward import Backward, BackwardBuilder, gradient, known_shape
from graphshard.sharding.size import product


def as_matrix(b: BackwardBuilder, value: ir.Value) -> ir.Value:
    *rows, columns = known_shape(value)
    return b.reshape(value, [product(rows), columns])


def flip(b: BackwardBuilder, value: ir.Value) -> ir.Value:
    """Swap the last two dimensions. onnxruntime fuses this into the MatMul that reads it."""
    *batch, rows, columns = range(len(known_shape(value)))
    return b.transpose(value, [*batch, columns, rows])


@gradient("MatMul")
def _matmul(op: Backward) -> list[ir.Value]:
    b, (left_shape, right_shape), shape = op.b, op.shapes(), list(op.result_shape())
    left, right = op.input(0), op.input(1)
    if len(right_shape) == 1:
        right, shape = b.reshape(right, [*right_shape, 1]), [*shape, 1]
    if len(right_shape) <= 2:
        # One Gemm sums the weight's gradient over all rows, and nothing is transposed in memory.
        dy = as_matrix(b, b.reshape(op.dy, shape))
        return [
            b.reshape(b.Gemm(dy, right, transB=1), left_shape),
            b.reshape(b.Gemm(as_matrix(b, left), dy, transA=1), right_shape),
        ]
    if len(left_shape) == 1:
        left, shape = b.reshape(left, [1, *left_shape]), [*shape[:-1], 1, shape[-1]]
    dy = b.reshape(op.dy, shape)
    return [b.MatMul(dy, flip(b, right)), b.MatMul(flip(b, left), dy)]


@gradient("Gemm")
def _gemm(op: Backward) -> list[ir.Value]:
    b, dy, left, right = op.b, op.dy, op.input(0), op.input(1)
    flips_left, flips_right = op.attribute("transA", 0), op.attribute("transB", 0)

    def times(first: ir.Value, flips_first: int, second: ir.Value, flips_second: int) -> ir.Value:
        alpha = op.attribute("alpha", 1.0)
        return b.Gemm(first, second, transA=flips_first, transB=flips_second, alpha=alpha)

    return [
        times(right, flips_right, dy, 1) if flips_left else times(dy, 0, right, 1 - flips_right),
        times(dy, 1, left, flips_left) if flips_right else times(left, 1 - flips_left, dy, 0),
        b.scale(dy, op.attribute("beta", 1.0)),
    ]
