"""Put the loss after the output that it reads. It is a sum, which the caller divides by a count.

    logits: [batch, seq, classes]        →     loss = SoftmaxCrossEntropyLoss <reduction = "sum">
                                                      (logits as rows, labels as a vector)

A loss of several means, such as that of a span's start and end, is a vector of sums. The loss is
the graph's second output, until `inherit_constraints` drops the first.
"""

import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import known_shape, set_shape
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.training.added import add_input, mark_added
from graphshard.passes.training.contrastive import similarities
from graphshard.passes.training.results import LossSums, TrainingSetup
from graphshard.sharding.size import Shape, product

IGNORED_LABEL = -100


class AddLoss(Pass):
    name = "add_loss"
    requires = GraphState.SIZED

    setup: TrainingSetup

    def run(self) -> LossSums:
        (output,) = self.graph.outputs
        shape, kind = known_shape(output), self.setup.loss
        b = Builder(self.program, self.graph, "loss")
        y = b.widen(output)
        if kind.startswith("output:"):  # it holds the sums already
            loss = b.Identity(y)
        elif kind == "mse":
            errors = b.Sub(y, self._labels(y.dtype, shape))
            loss = b.ReduceSum(b.Mul(errors, errors), keepdims=0)
        elif kind == "bce":
            errors = b.Sub(b.Softplus(y), b.Mul(y, self._labels(y.dtype, shape)))
            loss = b.ReduceSum(errors, keepdims=0)
        elif kind == "contrastive":
            labels = self._labels(ir.DataType.INT64, shape[:1])
            is_anchor = b.Not(b.Equal(labels, IGNORED_LABEL))
            scores = similarities(b, y, is_anchor, self.setup.similarity_scale)
            loss = b.SoftmaxCrossEntropyLoss(
                scores, labels, reduction="sum", ignore_index=IGNORED_LABEL
            )
        elif kind == "span":
            each = b.reshape(self._cross_entropy(b, y, "none"), shape[:-1])
            loss = b.ReduceSum(each, [0], keepdims=0)
        else:
            loss = self._cross_entropy(b, y, "sum")
        mark_added(b.nodes)
        self.graph.outputs.append(loss)
        return LossSums(loss)

    def _cross_entropy(self, b: Builder, y: ir.Value, reduction: str) -> ir.Value:
        *outer, classes = known_shape(y)
        rows, smoothing = product(outer), self.setup.label_smoothing
        labels = b.reshape(self._labels(ir.DataType.INT64, tuple(outer)), [rows])
        loss, *log_chances = b.node(
            "SoftmaxCrossEntropyLoss",
            [b.reshape(y, [rows, classes]), labels],
            {"reduction": reduction, "ignore_index": IGNORED_LABEL},
            results=2 if smoothing else 1,
        )
        if not smoothing:
            return loss
        counted = b.Not(b.Equal(labels, IGNORED_LABEL))
        even = b.where(counted, b.ReduceMean(*log_chances, [1], keepdims=0), 0)
        if reduction == "sum":
            even = b.ReduceSum(even, keepdims=0)
        return b.Sub(b.Mul(loss, b.number(1 - smoothing, y)), b.Mul(even, b.number(smoothing, y)))

    def _labels(self, dtype: ir.DataType | None, shape: Shape) -> ir.Value:
        assert dtype is not None
        labels = add_input(
            self.program, "labels", dtype, [s if isinstance(s, int) else None for s in shape]
        )
        set_shape(labels, shape)
        return labels
