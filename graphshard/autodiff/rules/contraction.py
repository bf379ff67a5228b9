"""Products of tensors."""

from collections.abc import Sequence
from itertools import chain
from string import ascii_letters

import onnx_ir as ir

from graphshard.autodiff.backward import Backward, BackwardBuilder, gradient, known_shape
from graphshard.graph.op import NoRule
from graphshard.rules.labels import Label
from graphshard.rules.ops.einsum import equation_labels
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


@gradient("Einsum")
def _einsum(op: Backward) -> list[ir.Value]:
    """An operand's gradient is the equation with that operand and the result swapped."""
    b, (operands, result) = op.b, equation_labels(op)
    if any(len(set(labels)) < len(labels) for labels in operands):
        raise NoRule("it takes a diagonal")
    letters = dict(zip(dict.fromkeys(chain(*operands)), ascii_letters, strict=False))

    def spell(labels: Sequence[Label]) -> str:
        return "".join(letters[label] for label in labels)

    def swapped(at: int, own: Sequence[Label]) -> ir.Value:
        others = [index for index in range(len(operands)) if index != at]
        terms = [result, *(operands[index] for index in others)]
        shared = [label for label in own if any(label in term for term in terms)]
        equation = f"{','.join(map(spell, terms))}->{spell(shared)}"
        dx = b.Einsum(op.dy, *map(op.input, others), equation=equation)
        sizes = dict(zip(shared, known_shape(dx), strict=True))
        dx = b.reshape(dx, [sizes.get(label, 1) for label in own])
        return dx if known_shape(dx) == op.shape(at) else b.Expand(dx, op.shape(at))

    return [swapped(at, own) for at, own in enumerate(operands)]
