"""Resizing a split dimension by any scale.

Which rows a result reads, and with what weights, depends on many attributes and on the kernel's
rounding. So the kernel itself is asked, by resizing two thin matrices of the whole length.
"""

from functools import reduce

import numpy as np
import onnx_ir as ir

from graphshard.graph.builder import Builder, Operand
from graphshard.graph.facts import known_shape
from graphshard.graph.op import Op
from graphshard.rules.forms.statistics import along
from graphshard.rules.local import Local
from graphshard.sharding.size import Size, ceil_divide, clamp
from graphshard.sharding.spec import Coordinates

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_FLOAT = ir.DataType.FLOAT


def resample(local: Local, op: Op, x: ir.Value, dim: int, scale: np.float32 | None) -> ir.Value:
    """A rank's rows of `x` as the Resize `op` makes them along `dim`: by `scale`, or to a size."""
    b, taps = local.b, _TAPS[op.attribute("mode", "nearest")]
    old, new = op.shape()[dim], op.result_shape()[dim]

    def read_by(at: Coordinates) -> tuple[Size, Size]:
        # Whatever the coordinate mode, a row's place is within one row of its even place.
        first, count = local.extent(dim, new, at)
        start = (first - 1) * old // new - taps
        stop = ceil_divide((first + count + 1) * old, new) + taps
        return clamp(start, 0, old), clamp(stop, 0, old)

    x = local.window(x, dim, dim, old, read_by)
    first, count = local.extent(dim, new)
    rows, weights = (
        b.reshape(b.Slice(table, [first], [first + count]), [count, taps])
        for table in _taps(b, op, dim, scale, taps)
    )
    rows = b.Clip(b.Sub(rows, read_by(local.me)[0]), 0, known_shape(x)[dim] - 1)

    def term(tap: int) -> ir.Value:
        found = b.Gather(x, b.Gather(rows, tap, axis=1), axis=dim)
        if taps == 1:
            return found
        found, weight = b.widen(found), b.Gather(weights, tap, axis=1)
        return b.Mul(found, along(b, b.cast(weight, found.dtype), dim, op.rank()))

    return b.cast(reduce(b.Add, map(term, range(taps))), x.dtype)


def _taps(
    b: Builder, op: Op, dim: int, scale: np.float32 | None, taps: int
) -> tuple[ir.Value, ir.Value]:
    """The rows that each result reads, and their weights.

    Those rows are adjacent, so just one has each remainder by `taps`, which a column marks.
    """
    shape = op.result_shape()[dim], taps
    target: list[Operand] = [None, shape] if scale is None else [np.array([scale, 1], np.float32)]
    attributes = {name: value for name, value in op.node.attributes.items() if name != "axes"}
    numbers = b.Unsqueeze(b.Range(0, op.shape()[dim], 1), [1])
    marks = b.cast(b.Equal(b.Mod(numbers, taps), np.arange(taps)), _FLOAT)
    weights, weighted = (
        b.node("Resize", [probe, None, *target], attributes, like=[(_FLOAT, shape)])[0]
        for probe in (marks, b.Mul(marks, b.cast(numbers, _FLOAT)))
    )
    unread = b.cast(b.Equal(weights, b.number(0, weights)), _FLOAT)
    return b.cast(b.Round(b.Div(weighted, b.Add(weights, unread))), ir.DataType.INT64), weights
