"""Under `cp`, write out onnxruntime's attention ops where their kernels cannot share the tokens.

    y = GroupQueryAttention (q, k, v, ...)   →   y = MatMul (Softmax (MatMul (q, k) + mask), v)

The op's definition, which the backward pass follows anyway, then serves the forward pass too.
"""

from contextlib import suppress

import onnx_ir as ir

from graphshard.autodiff.backward import DEFINITIONS, ForwardBuilder
from graphshard.graph.builder import Builder
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.program import remove_node, replace_value
from graphshard.passes.context import GraphState, Pass
from graphshard.rules.rule import RULES
from graphshard.strategies.context_parallel import AXIS

_FUSED = {
    f"com.microsoft.{name}" for name in ("Attention", "GroupQueryAttention", "MultiHeadAttention")
}


class SpellOutAttention(Pass):
    name = "spell_out_attention"
    requires = GraphState.SIZED

    def run(self) -> None:
        if self.mesh.get(AXIS, 1) == 1:
            return
        for node in [node for node in self.graph if op_name(node) in _FUSED]:
            with suppress(NoRule):
                self._spell_out(node)
        for node in [n for n in self.graph if op_name(n) == "com.microsoft.RotaryEmbedding"]:
            with suppress(NoRule):
                _number_tokens(Builder(self.program, node), Op(node))

    def _spell_out(self, node: ir.Node) -> None:
        for value in filter(None, (*node.inputs, *node.outputs)):
            self.program.inference.refresh(value)
        rule = RULES[op_name(node)](Op(node))
        splits = self.plan.cp_attention != "ring" and set(rule.queries).isdisjoint(rule.whole)
        if splits or any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
            return
        b = ForwardBuilder(self.program, node)
        y, *_ = DEFINITIONS[op_name(node)](b, Op(node))
        replace_value(node.outputs[0], y)
        remove_node(node)


def _number_tokens(b: Builder, op: Op) -> None:
    """Given only the first token's position, every rank would count from that."""
    if op.rank(1) != 2:
        batch, tokens = op.shape()[0], op.shape()[-2]
        positions = b.Add(b.Range(0, tokens, 1), op.input(1))
        op.node.replace_input_with(1, b.Expand(positions, [batch, tokens]))
