"""Keep trained weights in float32 or wider and, with `--amp`, multiply in float16.

    y = MatMul (x, w)                    →     y = Cast (MatMul (Cast (x), Cast (w)))

A product that no trained weight leads to keeps its precision, as rotary angles must.
"""

import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import reads
from graphshard.graph.op import op_name
from graphshard.graph.program import remove_node, replace_value
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.training.results import NarrowWeights, TrainingSetup

PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_FULL, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


class MixPrecision(Pass):
    name = "mix_precision"
    requires = GraphState.SIZED

    setup: TrainingSetup

    def run(self) -> NarrowWeights:
        self.graph.sort()
        varying = set(self.setup.trained)
        for node in list(self.graph) if self.setup.amp else ():
            if not varying.isdisjoint(reads(node)):
                halves = op_name(node) in PRODUCTS and node.outputs[0].dtype == _FULL
                varying.update([self._halve(node)] if halves else node.outputs)
        narrow = (w for w in self.setup.trained if w.dtype in (_HALF, ir.DataType.BFLOAT16))
        return NarrowWeights({weight: self._keep_master(weight) for weight in narrow})

    def _halve(self, node: ir.Node) -> ir.Value:
        b = Builder(self.program, node)
        operands = [value and _hold(b, b.cast(value, _HALF)) for value in node.inputs]
        (half,) = b.node(node.op_type, operands, node.attributes)
        b.nodes[-1].name = node.name
        b.nodes[-1].metadata_props.update(node.metadata_props)
        replace_value(node.outputs[0], result := b.cast(_hold(b, half), _FULL))
        remove_node(node)
        return result

    def _keep_master(self, weight: ir.Value) -> ir.TensorProtocol:
        """Returns the tensor that the weight had."""
        tensor, narrow = weight.const_value, weight.dtype
        assert tensor is not None
        weight.dtype = _FULL
        weight.const_value = ir.LazyTensor(
            lambda: ir.tensor(tensor.numpy().astype("float32")),
            _FULL,
            ir.Shape(tensor.shape.numpy()),
        )
        for user, position in list(weight.uses()):
            user.replace_input_with(position, Builder(self.program, user).cast(weight, narrow))
        return tensor


def _hold(b: Builder, half: ir.Value) -> ir.Value:
    """Copies nothing. On a CPU, onnxruntime would drop a rounding that is next to a product."""
    return b.Squeeze(b.Unsqueeze(half, [0]), [0])
