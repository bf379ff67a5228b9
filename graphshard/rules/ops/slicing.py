"""Ops that cut dimensions or join them.

Equal parts are a factor of the packed dimension, (parts)(rest), and `rest` splits for free.
Otherwise each tensor is split by its own length, and ranks exchange the rows that change hands.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import onnx_ir as ir

from graphshard.graph.facts import known_shape
from graphshard.graph.op import Op
from graphshard.graph.shapes.geometry import SlidingWindow, Span, has_sizes, slice_spans
from graphshard.rules.forms.halo import fetch, shifted
from graphshard.rules.labels import Dim, Label, dims
from graphshard.rules.local import Local
from graphshard.rules.ops.skips import across_skips
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import Size, divide
from graphshard.sharding.spec import Coordinates


def _equal_parts(lengths: Sequence[Size]) -> bool:
    return len(set(lengths)) == 1 and lengths[0] != 0


@rule("Split")
def _split(op: Op) -> Rule:
    axis, parts, labels = op.axis(), len(op.outputs), dims(op.rank())
    if op.has(1) and not has_sizes(op, 1):
        labels[axis] = None
        return Rule([labels], [labels] * parts, linear=[0])
    lengths = [op.result_shape(at)[axis] for at in range(parts)]

    def split_evenly(local: Local) -> Sequence[ir.Value]:
        return local.same(local.input(), [local.size(axis)] * parts, num_outputs=None)

    def split_unevenly(local: Local) -> Sequence[ir.Value]:
        if not local.axes(axis):
            return local.same()
        pieces = zip(accumulate(lengths, initial=0), lengths, strict=False)
        boxes = [{axis: shifted(local, axis, length, start)} for start, length in pieces]
        return [fetch(local, local.input(), op.shape(), box).inside for box in boxes]

    if not _equal_parts(lengths):
        return Rule([labels], [labels] * parts, resized=[axis], linear=[0], local=split_unevenly)
    packed = dims(op.rank(), {axis: ("part", axis)})
    return Rule([packed], [labels] * parts, whole=["part"], linear=[0], local=split_evenly)


@rule("Concat")
def _concat(op: Op) -> Rule:
    axis, parts, labels = op.axis(), len(op.inputs), dims(op.rank())
    lengths = [shape[axis] for shape in op.shapes()]
    if _equal_parts(lengths):
        packed = dims(op.rank(), {axis: ("part", axis)})
        even = Rule([labels] * parts, [packed], whole=["part"], linear=range(parts))
        return across_skips(op, even)

    def join(local: Local) -> Sequence[ir.Value]:
        if not local.axes(axis):
            return local.same()
        total = op.result_shape()[axis]
        pieces = [
            fetch(local, local.input(at), op.shape(at), {axis: shifted(local, axis, total, -start)})
            for at, start in enumerate(accumulate(lengths[:-1], initial=0))
        ]
        return local.same(*(piece.inside for piece in pieces))

    uneven = Rule([labels] * parts, [labels], resized=[axis], linear=range(parts), local=join)
    return across_skips(op, uneven)


@rule("Slice")
def _slice(op: Op) -> Rule:
    shape, named = op.shape(), slice_spans(op)
    spans = {
        dim: span._replace(length=op.result_shape()[dim]) for dim, span in named.items() if span
    }
    cut = {dim: span for dim, span in spans.items() if span != Span(0, shape[dim])}
    if len(spans) < len(named):
        labels = dims(op.rank(), dict.fromkeys(named))
        return Rule([labels], [labels], linear=[0])

    chunks = {dim: at for dim, span in cut.items() if (at := _chunk(span, shape[dim])) is not None}
    packed: dict[int, Dim] = {dim: (f"part {dim}", dim, f"step {dim}") for dim in chunks}
    steps: dict[Label, Size] = {f"step {dim}": cut[dim].step for dim in chunks}

    def take(local: Local) -> Sequence[ir.Value]:
        x, own = local.input(), dict(cut)
        for dim in filter(local.axes, cut):
            start, length, step = cut[dim]
            count = local.result_shape()[dim]
            if dim in chunks:
                own[dim] = Span(start - chunks[dim] * (length - count) * step, count, step)
            else:
                x = fetch(local, x, shape, {dim: partial(_read_by, local, dim, cut[dim])}).inside
                own[dim] = Span(0 if step > 0 else (1 - count) * step, count, step)
        return _take_spans(local, x, own)

    return Rule(
        [dims(op.rank(), packed)],
        [dims(op.rank())],
        sizes=steps,
        whole=[*steps, *(f"part {dim}" for dim in chunks)],
        resized=[dim for dim in cut if dim not in chunks],
        linear=[0],
        local=take,
    )


def _chunk(span: Span, length: Size) -> Size | None:
    """The part that `span` takes, if the dimension is (parts)(span.length)(span.step)."""
    size = span.length * span.step
    if span.step < 0 or span.length in (0, 1) or divide(length, size) is None:
        return None
    phase = span.start % span.step
    return divide(span.start - phase, size) if isinstance(phase, int) else None


def _read_by(local: Local, dim: int, span: Span, at: Coordinates) -> tuple[Size, Size]:
    first, count = local.extent(dim, span.length, at)
    start = span.start + first * span.step
    covered = SlidingWindow(span.length, stride=abs(span.step)).span(count)
    return (start, start + covered) if span.step > 0 else (start + 1 - covered, start + 1)


def _take_spans(local: Local, x: ir.Value, spans: dict[int, Span]) -> Sequence[ir.Value]:
    if not spans:
        return [x]
    # Counted from the end, since a backward slice may stop before index 0.
    stops = [
        start + length * step - (known_shape(x)[dim] if step < 0 else 0)
        for dim, (start, length, step) in spans.items()
    ]
    starts, _, steps = zip(*spans.values(), strict=True)
    return local.same(x, starts, stops, list(spans), steps)
