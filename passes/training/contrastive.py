"""The contrastive loss, for `add_loss`: each anchor must find its positive in the whole batch.

The encoder takes anchors, positives and hard negatives as one batch, so it is split as any batch
is, and only the embeddings cross the mesh. An anchor's label is the row of its positive, and the
other rows have none.
"""

import onnx_ir as ir

from graphshard.graph.builder import Builder

_SCALE = 20.0  # as in sentence-transformers
_LEAST_NORM = 1e-12  # as in torch's `normalize`
_NEVER = -1e30


def similarities(
    b: Builder, embeddings: ir.Value, is_anchor: ir.Value, scale: float | None
) -> ir.Value:
    """The scaled cosine of each two rows, as logits in which no anchor can be chosen."""
    squares = b.ReduceSum(b.Mul(embeddings, embeddings), [1])
    units = b.Div(embeddings, b.Sqrt(b.Max(squares, b.number(_LEAST_NORM**2, squares))))
    cosines = b.MatMul(b.Mul(units, b.number(scale or _SCALE, units)), b.Transpose(units))
    return b.Add(cosines, b.where(is_anchor, b.number(_NEVER, units), 0))
