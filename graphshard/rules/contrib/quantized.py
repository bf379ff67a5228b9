"""onnxruntime's ops on weights that are quantized in blocks. A split never cuts a block."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.op import NoRule, Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.forms.shard_index import IGNORE, own_index
from graphshard.rules.labels import Dim, Label, Labels, dims
from graphshard.rules.local import Local
from graphshard.rules.ops.gather import as_owned
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import Size, ceil_divide, divide, minimum
from graphshard.sharding.spec import Coordinates

_SCALES, _ZERO_POINTS, _GROUPS, _BIAS = range(2, 6)


@size_rule("com.microsoft.MatMulNBits")
def _matmul_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    if not all(op.attribute(name) for name in ("K", "N", "block_size")):
        raise NoRule("it lacks K, N or block_size")
    symbols.equate(op.shape()[-1], op.attribute("K"))
    return [[*op.shape()[:-1], op.attribute("N")]]


@rule("com.microsoft.MatMulNBits")
def _matmul(op: Op) -> Rule:
    depth, columns, block = (op.attribute(name) for name in ("K", "N", "block_size"))
    if not (depth and block) or op.shape(1)[:-1] != (columns, ceil_divide(depth, block)):
        raise NoRule("its weight is not [N, blocks, bytes]")
    rows, padded = dims(op.rank() - 1), depth % block != 0
    packs = op.has(_ZERO_POINTS) and op.dtype(_ZERO_POINTS) == ir.DataType.UINT8
    flat = [at for at in (_SCALES, _ZERO_POINTS) if op.has(at) and op.rank(at) == 1]
    whole = ["inside", "byte", *["j", "block"] * bool(op.attribute("weight_prepacked"))]
    whole += ["block"] * (op.has(_GROUPS) or (padded and bool(flat)))
    # With a padded last block, no one split serves both the input and the weight.
    resized = ["block"] if padded and "block" not in whole else []
    k: Dim = "block" if resized else None if padded else ("block", "inside")

    def by_block(at: int, label: Label) -> Labels:
        return [("j", label)] if at in flat else ["j", label]

    return Rule(
        [
            *([*rows, k], ["j", "block", None], by_block(_SCALES, "block")),
            *(by_block(_ZERO_POINTS, "byte" if packs else "block"), None, ["j"]),
        ],
        [[*rows, "j"]],
        {"inside": block},
        reduced=["block"],
        whole=whole,
        resized=resized,
        local=lambda local: _local_matmul(op, local, padded, packs),
        flops=2,
        uncounted=["byte", *["inside"] * bool(resized)],
    )


def _local_matmul(op: Op, local: Local, padded: bool, packs: bool) -> Sequence[ir.Value]:
    b, inputs = local.b, list(local.inputs)
    depth, block, columns = op.attribute("K"), op.attribute("block_size"), local.size("j")

    def own_features(at: Coordinates) -> tuple[Size, Size]:
        first, count = local.extent("block", op.shape(1)[1], at)
        return minimum(first * block, depth), minimum((first + count) * block, depth)

    own_depth = local.shape()[-1]
    if local.axes("block"):
        if padded:
            inputs[0] = local.window(local.input(), op.rank() - 1, "block", depth, own_features)
            start, stop = own_features(local.me)
            own_depth = stop - start
        if packs:
            first, count = local.extent("block", op.shape(1)[1])
            blocks = b.Range(first, first + count, 1) if padded else local.positions("block")
            inputs[_ZERO_POINTS] = _own_zero_points(op, local, blocks)
        if op.has(_BIAS):
            inputs[_BIAS] = local.once(inputs[_BIAS], "block")
    return local.unless_empty(
        columns * own_depth, lambda: local.same(*inputs, N=columns, K=own_depth)
    )


def _own_zero_points(op: Op, local: Local, blocks: ir.Value) -> ir.Value:
    """Several blocks share a byte, so a rank stores whole rows and packs its own blocks anew.

    All of it is constant, and onnxruntime folds it when it loads the model.
    """
    b, bits, (columns, count, _) = local.b, op.attribute("bits", 4), local.shape(1)
    per_byte = 8 // bits
    places = np.array([1 << bits * at for at in range(per_byte)], np.int32)
    stored = ceil_divide(op.shape(1)[1], per_byte)
    packed = b.reshape(b.widen(local.input(_ZERO_POINTS)), [columns, stored, 1])
    points = b.Mod(b.Div(packed, places), np.array(1 << bits, np.int32))
    own = b.Gather(b.reshape(points, [columns, stored * per_byte]), blocks, axis=1)
    length = ceil_divide(count, per_byte)
    own = b.Pad(own, [0, 0, 0, length * per_byte - count])
    packed = b.ReduceSum(
        b.Mul(b.reshape(own, [columns, length, per_byte]), places), [2], keepdims=0
    )
    return b.cast(packed, ir.DataType.UINT8)


def _table_axes(op: Op) -> tuple[int, int]:
    """The dimension that is looked up, and the one in blocks."""
    return op.attribute("gather_axis", 0) % op.rank(), op.attribute("quantize_axis", 1) % op.rank()


def _per_element(op: Op) -> int:
    """How many numbers each element of the table's last dimension holds."""
    bits: int = op.attribute("bits", 4)
    return 8 // bits if op.dtype() == ir.DataType.UINT8 else 1


@size_rule("com.microsoft.GatherBlockQuantized")
def _gather_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    axis, shape = _table_axes(op)[0], [*op.shape()[:-1], op.shape()[-1] * _per_element(op)]
    return [[*shape[:axis], *op.shape(1), *shape[axis + 1 :]]]


@rule("com.microsoft.GatherBlockQuantized")
def _gather(op: Op) -> Rule:
    (axis, blocked), last = _table_axes(op), op.rank() - 1
    block, share = op.attribute("block_size", 128), _per_element(op)
    scales = dims(op.rank())
    table, rows = dims(op.rank(), {blocked: None}), dims(op.rank(), {blocked: None})
    # A byte that holds several zero points cannot be cut, nor can a padded block.
    even = block and divide(op.shape()[blocked] * share, block) is not None
    if blocked == last != axis and even and not (op.has(3) and share > 1):
        table[last], rows[last] = (last, "stored"), (last, "inside")
    else:
        scales[blocked] = None
        if share > 1:
            table[last] = rows[last] = scales[last] = None
    indices: list[Dim] = [f"index {dim}" for dim in range(op.rank(1))]

    def look_up(local: Local) -> Sequence[ir.Value]:
        ids = _own_rows(local.b, local, op, axis) if local.axes(axis) else local.input(1)
        spread = [*local.shape(1), *[1] * (last - axis)]
        (found,) = local.same(local.input(), ids)
        if not local.axes(axis):
            return [found]
        return [as_owned(local.b, found, ids, spread)]

    return Rule(
        [table, indices, scales, scales],
        [[*rows[:axis], *indices, *rows[axis + 1 :]]],
        {"stored": block // share, "inside": block},
        reduced=[axis],
        whole=["stored", "inside"],
        local=look_up,
        fragile=True,
    )


def _own_rows(b: Builder, local: Local, op: Op, axis: int) -> ir.Value:
    """Unlike in a Gather, an id out of range gives zeros: no rank owns it."""
    ids, length = b.cast(local.input(1), ir.DataType.INT64), op.shape()[axis]
    valid = b.And(b.GreaterOrEqual(ids, -length), b.Less(ids, length))
    return b.Where(valid, own_index(local, b.Where(valid, ids, 0), axis), IGNORE)
