"""Ops that cut dimensions or join them."""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.graph.geometry import Span, slice_spans
from graphshard.graph.op import Op
from graphshard.rules.local import Local
from graphshard.rules.rule import Dim, Rule, dims, rule


@rule("Split")
def _split(op: Op) -> Rule:
    axis, parts = op.axis(), len(op.outputs)
    if len({op.result_shape(at)[axis] for at in range(parts)}) > 1:
        labels = dims(op.rank(), {axis: None})
        return Rule([labels], [labels] * parts)

    def split_evenly(local: Local) -> Sequence[ir.Value]:
        return local.same(local.input(), [local.size(axis)] * parts, num_outputs=None)

    packed = dims(op.rank(), {axis: ("part", axis)})
    return Rule([packed], [dims(op.rank())] * parts, whole=["part"], local=split_evenly)


@rule("Concat")
def _concat(op: Op) -> Rule:
    axis, parts = op.axis(), len(op.inputs)
    if len({shape[axis] for shape in op.shapes()}) > 1:
        labels = dims(op.rank(), {axis: None})
        return Rule([labels] * parts, [labels])
    packed = dims(op.rank(), {axis: ("part", axis)})
    return Rule([dims(op.rank())] * parts, [packed], whole=["part"], linear=range(parts))


@rule("Slice")
def _slice(op: Op) -> Rule:
    spans = slice_spans(op).items()
    cut: dict[int, Dim] = {dim: None for dim, span in spans if span != Span(0, op.shape()[dim])}
    labels = dims(op.rank(), cut)
    return Rule([labels], [labels], linear=[0])
