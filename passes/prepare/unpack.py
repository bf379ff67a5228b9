"""Take apart what is packed so that no one split serves it, where the mesh may split weights.

    qkv = MatMul (x, w)                        q = MatMul (x, w/0:576)
    q, k, v = Split (qkv, [576, 192, 192])  →  k = MatMul (x, w/576:768)
                                               v = MatMul (x, w/768:960)

The same goes for Slices, and for the packed input of a GroupQueryAttention. A projection of
unequal parts that are concatenated becomes the sum of their projections. The look-ups leave an
EmbedLayerNormalization, since a split vocabulary must be summed before the normalization.
"""

import itertools
from contextlib import suppress

import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import all_nodes
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.packed import Unpacker
from graphshard.graph.program import replace_value
from graphshard.graph.shapes.geometry import Span, slice_spans
from graphshard.passes.context import GraphState, Pass
from graphshard.rules.contrib.grouped_attention import unpack_heads
from graphshard.rules.contrib.layers import spell_out_lookups
from graphshard.strategies.table import may_cut_weights

# A piece of a packed value: the dimension, its span there, and the value that it becomes.
_Part = tuple[int, Span | None, ir.Value]


class Unpack(Pass):
    name = "unpack"
    requires = GraphState.FOLDED

    def run(self) -> None:
        if not may_cut_weights(self.mesh):
            return
        self.take_fused_apart()
        unpacker = Unpacker(self.program)
        cutting = (node for node in all_nodes(self.graph) if op_name(node) in ("Split", "Slice"))
        for packed in dict.fromkeys(Op(node).input() for node in cutting):
            with suppress(NoRule):
                self.cut_at_the_weights(unpacker, packed)
        for node in [node for node in all_nodes(self.graph) if op_name(node) == "Concat"]:
            with suppress(NoRule):
                unpacker.project_parts(Op(node))
        self.program.remove_unused()
        self.program.sort()

    def take_fused_apart(self) -> None:
        measured = self.program.symbols.measured()
        for node in list(all_nodes(self.graph)):
            if (take_apart := _FUSED.get(op_name(node))) and measured.isdisjoint(node.outputs):
                with suppress(NoRule):
                    take_apart(Builder(self.program, node), Op(node))

    def cut_at_the_weights(self, unpacker: Unpacker, packed: ir.Value) -> None:
        parts = [part for user in packed.consumers() for part in _parts(Op(user))]
        bounds = sorted((_bounds(span), at) for at, (_, span, _) in enumerate(parts))
        dim, source = parts[0][0], packed.producer()
        if source is None or len(parts) < 2 or any(part[0] != dim for part in parts):
            return
        edges = [0, *(edge for pair, _ in bounds for edge in pair), Op(source).result_shape()[dim]]
        if edges[::2] != edges[1::2]:  # a gap or an overlap
            return
        if len({stop - start for (start, stop), _ in bounds}) == 1:
            return  # equal parts are a factor of the dimension
        piece = unpacker.pieces(packed, dim)
        for (start, stop), at in bounds:
            old = parts[at][2]
            replace_value(
                old, piece(Builder(self.program, old.producer() or source, old.name), start, stop)
            )


def _parts(op: Op) -> list[_Part]:
    if op_name(op.node) == "Slice":
        spans = [(d, s) for d, s in slice_spans(op).items() if s != Span(0, op.shape()[d])]
        if len(spans) == 1:
            return [(*spans[0], op.outputs[0])]
    if op_name(op.node) == "Split":
        lengths = [op.result_shape(at)[op.axis()] for at in range(len(op.outputs))]
        spans_of = map(Span, itertools.accumulate(lengths, initial=0), lengths)
        return [(op.axis(), span, old) for span, old in zip(spans_of, op.outputs, strict=True)]
    raise NoRule("it is needed whole")


def _bounds(span: Span | None) -> tuple[int, int]:
    match span:
        case Span(int(start), int(length), 1) if length:
            return start, start + length
    raise NoRule("it is not cut at fixed places")


def _unpack_heads(b: Builder, op: Op) -> None:
    for at, part in enumerate(unpack_heads(b, op)):
        op.node.replace_input_with(at, part)


def _unfuse_lookups(b: Builder, op: Op) -> None:
    for old, new in zip(op.outputs, spell_out_lookups(b, op), strict=False):
        if old.name:
            replace_value(old, new)


_FUSED = {
    "com.microsoft.EmbedLayerNormalization": _unfuse_lookups,
    "com.microsoft.GroupQueryAttention": _unpack_heads,
}
