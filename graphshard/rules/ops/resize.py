"""Resize: free along the dimensions that it leaves alone, and with halos along the others."""

from collections.abc import Sequence
from fractions import Fraction
from functools import partial

import numpy as np
import onnx_ir as ir

from graphshard.graph.builder import Operand
from graphshard.graph.op import NoRule, Op
from graphshard.graph.shapes.geometry import has_sizes, named_dims
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.forms.resampling import resample
from graphshard.rules.labels import Dim, Label, dims
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import Size, ceil_divide, clamp, divide, product
from graphshard.sharding.spec import Coordinates

_SCALES, _SIZES = 2, 3
# onnxruntime multiplies lengths by scales in float32, which is exact for such small fractions.
_EXACT_NUMERATOR = 64
# With these, a shift of the input by one row shifts the result by its scale.
_SHIFT_INVARIANT = ("asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
# How many rows on each side a mode may read.
_HALOS = {"nearest": 1, "linear": 1, "cubic": 2}


def _by_sizes(op: Op) -> bool:
    return op.has(_SIZES) and op.shape(_SIZES) != (0,)


def _keeps_aspect(op: Op) -> bool:
    return _by_sizes(op) and op.attribute("keep_aspect_ratio_policy", "stretch") != "stretch"


def _transformation(op: Op) -> str:
    return str(op.attribute("coordinate_transformation_mode", "half_pixel"))


@size_rule("Resize")
def _resize_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    if _keeps_aspect(op):
        raise NoRule("its sizes are only bounds")
    shape, named = op.shape(), named_dims(op)
    if _by_sizes(op):
        lengths = list(op.contents(_SIZES).flat)
    else:
        lengths = list(map(_scaled, (shape[dim] for dim in named), op.constant(_SCALES)))
    changed = dict(zip(named, lengths, strict=False))
    return [[changed.get(dim, size) for dim, size in enumerate(shape)]]


def _scaled(length: Size, scale: np.float32) -> Size | None:
    if isinstance(length, int):
        return int(np.float32(length) * scale)
    numerator, denominator = Fraction(float(scale)).as_integer_ratio()
    return length * numerator // denominator if numerator <= _EXACT_NUMERATOR else None


def _whole_scales(op: Op) -> dict[int, int | None]:
    """The scale of each dimension that the node names, if that is a whole number."""
    named = named_dims(op)
    if _keeps_aspect(op) or _transformation(op) not in (*_SHIFT_INVARIANT, "align_corners"):
        return dict.fromkeys(named)
    if _by_sizes(op):
        ratios = (divide(op.result_shape()[dim], op.shape()[dim]) for dim in named)
        scales = [ratio if isinstance(ratio, int) else None for ratio in ratios]
    else:
        scales = [int(scale) if scale % 1 == 0 else None for scale in op.constant(_SCALES)]
    # Interpolated integers are rounded in ways that depend on the position.
    rounds = op.dtype().is_integer() and _interpolates(op)
    enlarges = _transformation(op) in _SHIFT_INVARIANT and not (rounds or op.attribute("antialias"))
    found = zip(named, scales, strict=True)
    return {dim: scale if scale == 1 or (scale and enlarges) else None for dim, scale in found}


def _repeats_rows(op: Op) -> bool:
    """Whether enlarging by a whole number only copies each row that many times."""
    rounding = op.attribute("nearest_mode", "round_prefer_floor")
    aligned = rounding == "floor" if _transformation(op) == "asymmetric" else "prefer" in rounding
    return bool(aligned) and not _interpolates(op)


@rule("Resize")
def _resize(op: Op) -> Rule:
    scales = _whole_scales(op)
    exact = all(_scaled(op.shape()[d], s) is not None for d, s in _given_scales(op).items())
    enlarged = {dim: scale for dim, scale in scales.items() if scale and scale > 1 and exact}
    whole: dict[int, Dim] = {d: None for d, s in scales.items() if s != 1 and d not in enlarged}
    labels = dims(op.rank(), whole)
    if not exact or _keeps_aspect(op):
        return Rule([labels], [labels])
    if whole and _reads_near_rows(op):
        changed = [*enlarged, *whole]
        local = partial(_resample, op, changed)
        return Rule([dims(op.rank())], [dims(op.rank())], resized=changed, local=local)
    if not _repeats_rows(op):
        local = partial(_interpolate, op, enlarged)
        return Rule([labels], [labels], resized=list(enlarged), local=local)
    copies: dict[Label, Size] = {f"copy {dim}": scale for dim, scale in enlarged.items()}
    result = dims(op.rank(), whole | {dim: (dim, f"copy {dim}") for dim in enlarged})
    return Rule([labels], [result], copies, whole=list(copies), local=partial(_interpolate, op, {}))


def _reads_near_rows(op: Op) -> bool:
    """Whether a row of the result is a weighted sum of the few rows nearest to its place."""
    if op.attribute("antialias") or _transformation(op) == "tf_crop_and_resize":
        return False
    # onnxruntime copies a tensor whose shape stays, whatever the scales.
    may_stay = any(1 < scale < 1.5 for scale in _given_scales(op).values())
    is_known = has_sizes(op, _SIZES) if _by_sizes(op) else not may_stay
    return is_known and (op.dtype().is_floating_point() or not _interpolates(op))


def _interpolates(op: Op) -> bool:
    return bool(op.attribute("mode", "nearest") != "nearest")


def _resample(op: Op, changed: Sequence[int], local: Local) -> Sequence[ir.Value]:
    """Any scale: the split dimensions one by one, and then the node itself for the rest."""
    x, scales, split = local.input(), _given_scales(op), list(filter(local.axes, changed))
    for dim in split:
        x = resample(local, op, x, dim, scales.get(dim))
    if len(split) == len(changed):
        return [x]
    if _by_sizes(op):
        rest: list[Operand] = [None, [local.result_shape()[dim] for dim in named_dims(op)]]
    else:
        rest = [np.array([1 if dim in split else s for dim, s in scales.items()], np.float32)]
    return local.unless_empty(product(local.result_shape()), lambda: local.same(x, None, *rest))


def _given_scales(op: Op) -> dict[int, np.float32]:
    return {} if _by_sizes(op) else dict(zip(named_dims(op), op.constant(_SCALES), strict=True))


def _interpolate(op: Op, enlarged: dict[int, int], local: Local) -> Sequence[ir.Value]:
    """Resize the rank's rows with their halos, and cut off what the halos gave."""
    b, x, shape = local.b, local.input(), list(local.result_shape())
    halo, skipped = _HALOS[op.attribute("mode", "nearest")], {}

    def read_by(dim: int, at: Coordinates) -> tuple[Size, Size]:
        length, scale = op.shape()[dim], enlarged[dim]
        first, count = local.extent(dim, length * scale, at)
        stop = ceil_divide(first + count, scale) + halo
        return clamp(first // scale - halo, 0, length), clamp(stop, 0, length)

    for dim in filter(local.axes, enlarged):
        x = local.window(x, dim, dim, op.shape()[dim], partial(read_by, dim))
        start, stop = read_by(dim, local.me)
        shape[dim] = (stop - start) * enlarged[dim]
        skipped[dim] = local.extent(dim, op.result_shape()[dim])[0] - start * enlarged[dim]
    sizes = [[shape[dim] for dim in named_dims(op)]] if _by_sizes(op) else []
    operands = [x, *local.inputs[1:_SIZES], *sizes]
    (y,) = b.node("Resize", operands, op.node.attributes, like=[(x.dtype, tuple(shape))])
    if not skipped:
        return [y]
    stops = [start + local.result_shape()[dim] for dim, start in skipped.items()]
    return [b.Slice(y, list(skipped.values()), stops, list(skipped))]
