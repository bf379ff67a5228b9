"""Append the backward pass, on the unsharded graph. Each trained weight's gradient is an output.

    loss = ReduceSum (Mul (x, w))        →     loss   = ReduceSum (Mul (x, w))
                                               w/grad = Mul (x, scale)

The input `scale` is the gradient of the loss. New running statistics become outputs too.
"""

import onnx_ir as ir

from graphshard.autodiff import differentiate, is_backward
from graphshard.errors import InputError
from graphshard.graph.builder import Builder
from graphshard.graph.facts import known_shape, set_shape, shape_of
from graphshard.graph.op import Op, op_name
from graphshard.graph.quantized import dequantizing_nodes
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.training.added import add_input, mark_added
from graphshard.passes.training.mix_precision import PRODUCTS
from graphshard.passes.training.results import (
    BackwardPass,
    LossSums,
    RunningStatistics,
    TrainingSetup,
)
from graphshard.sharding.size import static

_REARRANGING = {"Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


class Differentiate(Pass):
    name = "differentiate"
    requires = GraphState.SIZED

    setup: TrainingSetup
    statistics: RunningStatistics
    loss: LossSums

    def run(self) -> BackwardPass:
        loss, trained = self.loss.value, self.setup.trained
        if self.setup.evaluates:
            return BackwardPass([], {})
        if lost := [weight.name for weight in trained if not weight.uses()]:
            raise InputError(f"cannot train {lost[0]!r}, which was folded away: --freeze it")
        assert loss.dtype is not None
        scale = add_input(self.program, "scale", loss.dtype, static(known_shape(loss)))
        set_shape(scale, known_shape(loss))
        gradients = dict(differentiate(self.program, {loss: scale}, trained).of)
        trained = [weight for weight in trained if weight in gradients]
        for weight in trained:
            self._finish_early(gradients[weight])
        self.graph.outputs.extend(gradients[weight] for weight in trained)
        self.graph.outputs.extend(self.statistics.updated.values())
        for node in filter(is_backward, list(self.graph)):
            self._add_products_first(node)
            for position, value in enumerate(node.inputs):
                if value and _is_early_form_of_weight(value):
                    node.replace_input_with(position, self._again(value, node))
        return BackwardPass(trained, gradients)

    def _finish_early(self, gradient: ir.Value) -> None:
        """Put the Identity that gives a gradient right after its source, to free that soon."""
        end = gradient.producer()
        assert end is not None and end.inputs[0] is not None
        if source := end.inputs[0].producer():
            self.graph.remove(end)
            source.append(end)

    def _add_products_first(self, node: ir.Node) -> None:
        """`(residual + dk) + dq` as `residual + (dk + dq)`; `tp` then reduces one partial sum."""
        inner = Op(node).input().producer() if node.op_type == "Add" else None
        if inner is None or inner.op_type != "Add" or len(inner.outputs[0].uses()) > 1:
            return
        rest, first, second = Op(inner).input(0), Op(inner).input(1), Op(node).input(1)
        if _is_product(first) and _is_product(second) and not _is_product(rest):
            b = Builder(self.program, node)
            node.replace_input_with(0, rest)
            node.replace_input_with(1, b.Add(first, second))
            mark_added(b.nodes)

    def _again(self, value: ir.Value, user: ir.Node) -> ir.Value:
        """Make this form of a weight anew, so that no copy of it waits for the backward pass."""
        if (source := value.producer()) is None:
            return value
        first, *others = source.inputs
        assert first is not None
        b = Builder(self.program, user, value.name)
        operands = [self._again(first, user), *others]
        like = [(value.dtype, shape_of(value))]
        (copy,) = b.node(
            source.op_type, operands, source.attributes, domain=source.domain, like=like
        )
        mark_added(b.nodes)
        return copy


def _is_early_form_of_weight(value: ir.Value) -> bool:
    if (source := value.producer()) is None or is_backward(source):
        return False
    start: ir.Value | None = value
    while start and (node := start.producer()) and op_name(node) in _REARRANGING:
        start = node.inputs[0]
    return bool((start and start.is_initializer()) or dequantizing_nodes(value))


def _is_product(value: ir.Value) -> bool:
    """Whether a product gives the value, or the first term of it."""
    while (node := value.producer()) and op_name(node) in ("Add", *_REARRANGING):
        value = Op(node).input()
    return node is not None and op_name(node) in PRODUCTS
