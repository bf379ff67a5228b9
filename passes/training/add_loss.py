"""Put the loss after the output that it reads. It is a sum, which the caller divides by a count.

    logits: [batch, seq, classes]        →     loss = SoftmaxCrossEntropyLoss <reduction = "sum">
                                                      (logits as rows, labels as a vector)

The loss is the graph's second output, until `inherit_wishes` drops the first.
"""

import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import set_shape, shape_of
from graphshard.passes.training.context import TrainingPass, mark_added
from graphshard.sharding.size import Shape, product

IGNORED_LABEL = -100


class AddLoss(TrainingPass):
    name = "add_loss"

    def run(self) -> None:
        (output,) = self.graph.outputs
        shape = shape_of(output)
        assert shape is not None
        b = Builder(self.program, self.graph, "loss")
        y = b.widen(output)
        if self.job.loss == "mse":
            errors = b.Sub(y, self._labels(y.dtype, shape))
            loss = b.ReduceSum(b.Mul(errors, errors), keepdims=0)
        elif self.job.loss.startswith("output:"):
            loss = b.Div(b.ReduceSum(y, keepdims=0), b.number(product(shape), y))
        else:
            rows = product(shape[:-1])
            labels = b.reshape(self._labels(ir.DataType.INT64, shape[:-1]), [rows])
            loss = b.SoftmaxCrossEntropyLoss(
                b.reshape(y, [rows, shape[-1]]), labels, reduction="sum", ignore_index=IGNORED_LABEL
            )
        mark_added(b.nodes)
        self.graph.outputs.append(loss)

    def _labels(self, dtype: ir.DataType | None, shape: Shape) -> ir.Value:
        assert dtype is not None
        labels = self.add_input("labels", dtype, [s if isinstance(s, int) else None for s in shape])
        set_shape(labels, shape)
        return labels
