"""Ops that read or write at indices.

Sums go through ScatterElements: onnxruntime's ScatterND races when it adds at repeated indices.
"""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.autodiff.backward import Backward, BackwardBuilder, gradient, known_shape
from graphshard.graph.marks import BY_FREQUENCY, PADDING
from graphshard.graph.op import NoRule
from graphshard.sharding.size import Size, product


def scatter_add(
    b: BackwardBuilder, updates: ir.Value, indices: ir.Value, dim: int, shape: Sequence[Size]
) -> ir.Value:
    """Zeros of `shape`, with each update added along `dim` at its own index."""
    wide = b.widen(updates)
    zeros = b.full(shape, 0, wide.dtype)
    total = b.shaped(shape, "ScatterElements", zeros, indices, wide, axis=dim, reduction="add")
    return b.cast(total, updates.dtype)


def add_at(
    b: BackwardBuilder, slices: ir.Value, indices: ir.Value, dim: int, length: Size
) -> ir.Value:
    """The transpose of `Gather(x, indices, axis=dim)`, where `x` has `length` along `dim`."""
    shape, grid = known_shape(slices), known_shape(indices)
    outer, inner = shape[:dim], shape[dim + len(grid) :]
    flat, rank = [*outer, product(grid), *inner], len(outer) + 1 + len(inner)
    slices, indices = b.reshape(slices, flat), b.reshape(indices, [product(grid)])
    if product(grid) == 1:
        place = b.Mod(b.cast(indices, ir.DataType.INT64), length)
        return b.where(b.Equal(b.positions(length, dim, rank), place), slices, 0)
    indices = b.expand(b.along(indices, dim, rank), flat)
    return scatter_add(b, slices, indices, dim, [*outer, length, *inner])


@gradient("Gather")
def _gather(op: Backward) -> list[ir.Value]:
    b, dy, ids, dim, notes = op.b, op.dy, op.input(1), op.axis(), op.node.metadata_props
    rows, beside = op.shape()[dim], [*op.shape(1), *[1] * (op.rank() - dim - 1)]
    if PADDING in notes:
        is_padding = b.Equal(ids, b.number(int(notes[PADDING]), ids))
        dy = b.where(b.reshape(b.Not(is_padding), beside), dy, 0)
    if BY_FREQUENCY in notes:
        counts = add_at(b, b.full(op.shape(1), 1, ir.DataType.FLOAT), ids, 0, rows)
        dy = b.Div(dy, b.cast(b.reshape(b.Gather(counts, ids), beside), dy.dtype))
    return [add_at(b, dy, ids, dim, rows)]


@gradient("GatherElements")
def _gather_elements(op: Backward) -> list[ir.Value]:
    return [scatter_add(op.b, op.dy, op.input(1), op.axis(), op.shape())]


@gradient("TopK")
def _top_k(op: Backward) -> list[ir.Value]:
    return [scatter_add(op.b, op.dy, op.outputs[1], op.axis(-1), op.shape())]


@gradient("GatherND")
def _gather_nd(op: Backward) -> list[ir.Value]:
    """The indexed dimensions are taken as one, and each tuple as one index into that."""
    b, shape, (*grid, depth) = op.b, op.shape(), op.shape(1)
    if not isinstance(depth, int):
        raise NoRule("the length of its index tuples is known only at run time")
    first = op.attribute("batch_dims", 0)
    outer, indexed, inner = shape[:first], shape[first : first + depth], shape[first + depth :]
    strides = [product(indexed[at + 1 :]) for at in range(depth)]
    rows = b.sum(b.Mul(b.Mod(op.input(1), indexed), strides), [-1])
    flat = [*outer, product(grid[first:]), *inner]
    indices = b.expand(b.reshape(rows, [*flat[: first + 1], *[1] * len(inner)]), flat)
    dx = scatter_add(b, b.reshape(op.dy, flat), indices, first, [*outer, product(indexed), *inner])
    return [b.reshape(dx, shape)]


@gradient("ScatterElements ScatterND")
def _scatter(op: Backward) -> list[ir.Value | None]:
    b, indices, reduction = op.b, op.input(1), op.attribute("reduction", "none")
    if reduction not in ("none", "add"):
        raise NoRule(f"its reduction is {reduction}")
    axis = {"axis": op.axis()} if op.type == "ScatterElements" else {}
    d_updates = b.shaped(op.shape(2), op.type.replace("Scatter", "Gather"), op.dy, indices, **axis)
    if reduction == "add":
        return [op.dy, None, d_updates]
    zeros = b.full(op.shape(2), 0, op.dtype())
    return [b.shaped(op.shape(), op.type, op.dy, indices, zeros, **axis), None, d_updates]
