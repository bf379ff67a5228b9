"""Ops that rearrange, repeat, join or cut a tensor."""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.autodiff.backward import Backward, BackwardBuilder, gradient, known_shape
from graphshard.autodiff.rules.indexing import add_at
from graphshard.graph.op import NoRule
from graphshard.graph.shapes.geometry import slice_spans
from graphshard.sharding.size import Size

gradient("Reshape Flatten Squeeze Unsqueeze")(lambda op: [op.b.reshape(op.dy, op.shape())])
gradient("Expand")(lambda op: [op.dy])


def pad(
    b: BackwardBuilder, value: ir.Value, before: Sequence[Size], after: Sequence[Size]
) -> ir.Value:
    """`value` among zeros. Negative amounts cut it."""
    if all(amount == 0 for amount in (*before, *after)):
        return value
    shape = [sum(sizes) for sizes in zip(before, known_shape(value), after, strict=True)]
    return b.shaped(shape, "Pad", value, [*before, *after])


@gradient("Transpose")
def _transpose(op: Backward) -> list[ir.Value]:
    order = op.attribute("perm") or range(op.rank())[::-1]
    return [op.b.transpose(op.dy, sorted(range(op.rank()), key=order.__getitem__))]


@gradient("Tile")
def _tile(op: Backward) -> list[ir.Value]:
    pairs = list(zip(op.result_shape(), op.shape(), strict=True))
    factors = [factor for whole, own in pairs for factor in (whole // own, own)]
    return [op.b.sum(op.b.reshape(op.dy, factors), range(0, len(factors), 2), keep=False)]


@gradient("Concat")
def _concat(op: Backward) -> Sequence[ir.Value]:
    axis, shapes = op.axis(), op.shapes()
    like = [(op.dy.dtype, shape) for shape in shapes]
    return op.b.node("Split", [op.dy, [shape[axis] for shape in shapes]], {"axis": axis}, like=like)


@gradient("Split")
def _split(op: Backward) -> list[ir.Value]:
    parts = map(op.gradient, range(len(op.outputs)))
    return [op.b.shaped(op.shape(), "Concat", *parts, axis=op.axis())]


@gradient("Slice")
def _slice(op: Backward) -> list[ir.Value]:
    b, dx, shape, taken = op.b, op.dy, op.shape(), op.result_shape()
    before: list[Size] = [0] * op.rank()
    after = before.copy()
    for at, (dim, span) in enumerate(slice_spans(op).items()):
        if span is not None and span.step == 1:
            before[dim], after[dim] = span.start, shape[dim] - span.start - taken[dim]
            continue
        start, stop, step = (_entry(op, operand, at) for operand in (1, 2, 4))
        places = b.shaped([taken[dim]], "Slice", b.positions(shape[dim]), start, stop, [0], step)
        dx = add_at(b, dx, places, dim, shape[dim])
    return [pad(b, dx, before, after)]


def _entry(op: Backward, operand: int, at: int) -> ir.Value:
    if not op.has(operand):
        return op.b.value([1])
    return op.b.cast(op.b.Gather(op.input(operand), [at]), ir.DataType.INT64)


@gradient("Pad")
def _pad(op: Backward) -> list[ir.Value | None]:
    b, dx, mode = op.b, op.dy, op.attribute("mode", "constant")
    dims, amounts = op.axes(3) or range(op.rank()), op.sizes(1)
    sides = {dim: amounts[at :: len(dims)] for at, dim in enumerate(dims)}
    if mode == "constant":
        before, after = zip(*(sides.get(dim, (0, 0)) for dim in range(op.rank())), strict=True)
        dx = pad(b, dx, [-size for size in before], [-size for size in after])
        everything = range(op.rank())
        return [dx, None, b.Sub(b.sum(op.dy, everything), b.sum(dx, everything))]
    for dim, side in sides.items():
        if side != (0, 0):
            length = op.shape()[dim]
            sources = b.shaped([length + sum(side)], "Pad", b.positions(length), side, mode=mode)
            dx = add_at(b, dx, sources, dim, length)
    return [dx]


@gradient("Trilu")
def _triangle(op: Backward) -> list[ir.Value]:
    return [op.b.Trilu(op.dy, *op.inputs[1:], upper=op.attribute("upper", 1))]


@gradient("SpaceToDepth")
def _space_to_depth(op: Backward) -> list[ir.Value]:
    size = op.attribute("blocksize")
    if op.attribute("mode", "DCR") != "DCR":
        raise NoRule("its mode is not DCR")
    return [op.b.shaped(op.shape(), "DepthToSpace", op.dy, blocksize=size)]


@gradient("DepthToSpace")
def _depth_to_space(op: Backward) -> list[ir.Value]:
    b, size = op.b, op.attribute("blocksize")
    batch, channels, height, width = op.shape()
    blocks = b.reshape(op.dy, [batch, channels // size**2, height, size, width, size])
    order = [0, 1, 3, 5, 2, 4] if op.attribute("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    return [b.reshape(b.transpose(blocks, order), op.shape())]
