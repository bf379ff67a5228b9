"""Products of tensors."""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.graph.op import Op
from graphshard.rules.labels import Dim, dims, trailing
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule


def matmul_labels(left_rank: int, right_rank: int) -> tuple[list[Dim], list[Dim], list[Dim]]:
    """`...ik`, `...kj` and `...ij`, without the label that a vector lacks."""
    batch = dims(max(left_rank, right_rank, 2) - 2)
    rows: list[Dim] = ["i"] if left_rank > 1 else []
    columns: list[Dim] = ["j"] if right_rank > 1 else []
    left = trailing([*batch, *rows, "k"], left_rank)
    right = trailing([*batch, "k", *columns], right_rank)
    return list(left), list(right), [*batch, *rows, *columns]


@rule("MatMul")
def _matmul(op: Op) -> Rule:
    left, right, result = matmul_labels(op.rank(0), op.rank(1))
    # The kernels for unsigned types fail where `k` is empty.
    fragile = op.dtype() in (ir.DataType.UINT32, ir.DataType.UINT64)
    return Rule([left, right], [result], reduced="k", flops=2, fragile=fragile)


@rule("Gemm")
def _gemm(op: Op) -> Rule:
    left = "ki" if op.attribute("transA") else "ik"
    right = "jk" if op.attribute("transB") else "kj"
    bias = trailing("ij", op.rank(2)) if op.has(2) else None

    def add_bias_once(local: Local) -> Sequence[ir.Value]:
        return local.same(*local.inputs[:2], *(local.once(c, "k") for c in local.inputs[2:]))

    return Rule([left, right, bias], ["ij"], reduced="k", flops=2, local=add_bias_once)


@rule("Det")
def _determinant(op: Op) -> Rule:
    batch = dims(op.rank() - 2)
    return Rule([[*batch, None, None]], [batch], fragile=True)
