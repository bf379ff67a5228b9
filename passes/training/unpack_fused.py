"""As `unpack`, for onnxruntime's fused ops. A trained weight stays one tensor.

    qkv = MatMul (x, w)                        q = MatMul (x, Gather (w, heads of queries))
    y   = GroupQueryAttention (qkv)      →     y = GroupQueryAttention (q, k, v)

`tp` can then give each rank whole heads, and a part of an EmbedLayerNormalization's vocabulary.
"""

import math
from collections.abc import Container
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import known_shape
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.packed import Piece, Unpacker
from graphshard.graph.program import Program
from graphshard.passes.context import GraphState
from graphshard.passes.prepare.unpack import Unpack
from graphshard.rules.contrib.grouped_attention import head_width
from graphshard.sharding import Mesh
from graphshard.sharding.size import static, with_length
from graphshard.strategies.table import may_cut_weights


class UnpackFused(Unpack):
    name = "unpack_fused"
    requires = GraphState.SIZED

    def run(self) -> None:
        # `fsdp` uses weights whole, and would only copy them once more.
        if not may_cut_weights(Mesh({**self.mesh, "fsdp": 1})):
            return
        grouped = [Op(n) for n in self.graph if op_name(n) == "com.microsoft.GroupQueryAttention"]
        self.take_fused_apart()
        for op in grouped:  # each still has the inputs and shapes that it had before
            with suppress(NoRule):
                if not op.has(1) and isinstance(width := head_width(op), int):
                    unpacker = _HeadPicker(self.program, self.context.resident, width)
                    self.cut_at_the_weights(unpacker, op.input())


class _HeadPicker(Unpacker):
    """A rank looks its heads up in the whole of a trained weight, whose gradient stays partial."""

    def __init__(self, program: Program, trained: Container[str | None], width: int) -> None:
        super().__init__(program)
        self._trained, self._width = trained, width

    def pieces_of_weight(self, weight: ir.Value, dim: int) -> Piece:
        if weight.name not in self._trained:
            return super().pieces_of_weight(weight, dim)
        shape = static(known_shape(weight))

        def piece(b: Builder, start: int, stop: int) -> ir.Value:
            width = math.gcd(self._width, shape[dim], start, stop)
            by_head = b.reshape(
                weight, [*shape[:dim], shape[dim] // width, width, *shape[dim + 1 :]]
            )
            heads = np.arange(start // width, stop // width)
            return b.reshape(
                b.Gather(by_head, heads, axis=dim), with_length(shape, dim, stop - start)
            )

        return piece
