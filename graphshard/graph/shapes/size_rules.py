"""Result shapes that ONNX's own inference cannot give, because they take symbolic arithmetic."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

from graphshard.graph.op import NoRule, Op
from graphshard.graph.shapes.geometry import slice_spans, windows
from graphshard.graph.shapes.symbols import Symbols
from graphshard.sharding.size import (
    Expr,
    Shape,
    Size,
    at_least,
    ceil_divide,
    is_static,
    maximum,
    minimum,
    product,
    with_length,
)

# None stands for a size that only the run will tell.
Dims = Sequence[Size | None]
SizeRule = Callable[[Op, Symbols], Sequence[Dims | None]]
SIZE_RULES: dict[str, SizeRule] = {}

BROADCASTING = """
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mod Mul Or Pow Sub Sum Where Xor
"""


def size_rule(names: str) -> Callable[[SizeRule], SizeRule]:
    """Register the shapes of the leading results of the ops in `names`, separated by spaces."""

    def register(function: SizeRule) -> SizeRule:
        SIZE_RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def broadcast_shapes(symbols: Symbols, shapes: Iterable[Shape]) -> Shape:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(reduce(symbols.broadcast, column) for column in columns)[::-1]


def matmul_shape(symbols: Symbols, left: Shape, right: Shape) -> Shape:
    symbols.equate(left[-1], right[-2:][0])
    return (*broadcast_shapes(symbols, [left[:-2], right[:-2]]), *left[-2:-1], *right[1:][-1:])


@size_rule(BROADCASTING)
def _broadcasting(op: Op, symbols: Symbols) -> list[Dims]:
    return [broadcast_shapes(symbols, op.shapes())]


@size_rule("Expand")
def _expand(op: Op, symbols: Symbols) -> list[Dims]:
    pairs = itertools.zip_longest(reversed(op.shape()), reversed(op.contents(1)), fillvalue=1)
    return [[None if b is None else symbols.broadcast(a, b) for a, b in pairs][::-1]]


@size_rule("ConstantOfShape")
def _constant_of_shape(op: Op, symbols: Symbols) -> list[Dims]:
    return [list(op.contents())]


@size_rule("Range")
def _range(op: Op, symbols: Symbols) -> list[Dims]:
    if op.dtype().is_floating_point():
        raise NoRule("its bounds are not integers")
    (start,), (stop,), step = op.sizes(0), op.sizes(1), op.constant(2).item()
    return [[ceil_divide(maximum(stop - start if step > 0 else start - stop, 0), abs(step))]]


@size_rule("Reshape")
def _reshape(op: Op, symbols: Symbols) -> list[Dims]:
    shape = op.shape()
    copies = not op.attribute("allowzero")
    target = [
        shape[dim] if size == 0 and copies else None if size == -1 else size
        for dim, size in enumerate(op.contents(1))
    ]
    for dim, size in enumerate(target):
        if isinstance(size, Expr):  # it must not turn out to be -1, or a 0 that copies
            copied = (shape[dim] if dim < len(shape) else 1) if copies else 0
            if not at_least(size, copied):
                symbols.require(minimum(size, minimum(copied, 1)), minimum(copied, 1))
    if target.count(None) > 1:
        return [target]
    old, new = Counter(shape), Counter(size for size in target if size is not None)
    for size, wanted in itertools.product(old - new, new - old):
        symbols.equate_if_alike(size, wanted)
    old, new = (Counter(map(symbols.resolve, sizes.elements())) for sizes in (old, new))
    total, given = product((old - new).elements()), product((new - old).elements())
    if None not in target:
        if not any(size == 0 for size in shape):
            symbols.equate(total, given)
        return [target]
    rest = None if any(size == 0 for size in new) else symbols.divide(total, given)
    return [[rest if size is None else size for size in target]]


@size_rule("Flatten")
def _flatten(op: Op, symbols: Symbols) -> list[Dims]:
    axis = op.axis(1)
    return [[product(op.shape()[:axis]), product(op.shape()[axis:])]]


@size_rule("Squeeze")
def _squeeze(op: Op, symbols: Symbols) -> list[Dims | None]:
    shape, axes = op.shape(), op.axes(1)
    if not axes:
        return [[size for size in shape if size != 1] if is_static(shape) else None]
    for dim in axes:
        symbols.equate(shape[dim], 1)
    return [[size for dim, size in enumerate(shape) if dim not in axes]]


@size_rule("Concat")
def _concat(op: Op, symbols: Symbols) -> list[Dims]:
    axis = op.axis()
    # onnxruntime passes over an empty operand, whatever its other dimensions.
    shapes = [shape for shape in op.shapes() if 0 not in shape] or op.shapes()
    columns = list(enumerate(zip(*shapes, strict=True)))
    for sizes in (sizes for dim, sizes in columns if dim != axis):
        for size in sizes:
            symbols.require(symbols.equate(sizes[0], size), size)
    return [[sum(sizes) if dim == axis else sizes[0] for dim, sizes in columns]]


@size_rule("Split")
def _split(op: Op, symbols: Symbols) -> list[Dims]:
    shape, axis, parts = op.shape(), op.axis(), len(op.outputs)
    if op.has(1):
        lengths = op.sizes(1)
        symbols.equate(shape[axis], sum(lengths))
    else:
        share = ceil_divide(shape[axis], parts)
        lengths = (*[share] * (parts - 1), shape[axis] - share * (parts - 1))
    return [with_length(shape, axis, length) for length in lengths]


@size_rule("Slice")
def _slice(op: Op, symbols: Symbols) -> list[Dims]:
    counts = {dim: span and span.length for dim, span in slice_spans(op).items()}
    return [[counts.get(dim, size) for dim, size in enumerate(op.shape())]]


@size_rule("Tile")
def _tile(op: Op, symbols: Symbols) -> list[Dims]:
    pairs = zip(op.shape(), op.contents(1), strict=True)
    return [[None if times is None else size * times for size, times in pairs]]


@size_rule("Pad")
def _pad(op: Op, symbols: Symbols) -> list[Dims]:
    dims, pads = op.axes(3) or range(op.rank()), op.sizes(1)
    added = {dim: pads[at] + pads[at + len(dims)] for at, dim in enumerate(dims)}
    return [[size + added.get(dim, 0) for dim, size in enumerate(op.shape())]]


@size_rule("Shape")
def _shape(op: Op, symbols: Symbols) -> list[Dims]:
    return [[len(op.shape()[op.attribute("start") : op.attribute("end")])]]


@size_rule("MatMul MatMulInteger QLinearMatMul")
def _matmul(op: Op, symbols: Symbols) -> list[Dims]:
    return [matmul_shape(symbols, op.shape(0), op.shape(3 if op.type == "QLinearMatMul" else 1))]


@size_rule("Gemm")
def _gemm(op: Op, symbols: Symbols) -> list[Dims]:
    rows, inner = op.shape(0)[:: -1 if op.attribute("transA") else 1]
    depth, columns = op.shape(1)[:: -1 if op.attribute("transB") else 1]
    symbols.equate(inner, depth)
    return [[rows, columns]]


@size_rule("Conv ConvInteger QLinearConv")
def _conv(op: Op, symbols: Symbols) -> list[Dims]:
    weight = 3 if op.type == "QLinearConv" else 1
    symbols.equate(op.shape()[1], op.shape(weight)[1] * op.attribute("group", 1))
    return [[op.shape()[0], op.shape(weight)[0], *(w.outputs for w in windows(op, weight))]]


@size_rule("MaxPool AveragePool LpPool")
def _pool(op: Op, symbols: Symbols) -> list[Dims]:
    return [[*op.shape()[:2], *(window.outputs for window in windows(op))]] * 2
