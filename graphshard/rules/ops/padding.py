"""Ops that add a border to a tensor or take one off."""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from graphshard.graph.facts import constant_of
from graphshard.graph.op import Op
from graphshard.graph.shapes.geometry import has_sizes, named_dims
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.forms.halo import Halo, fetch, shifted
from graphshard.rules.labels import dims
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import Size, at_least, clamp, maximum, minimum
from graphshard.sharding.spec import Coordinates


@rule("Pad")
def _pad(op: Op) -> Rule:
    named = op.axes(3) or range(op.rank())
    constant = op.attribute("mode", "constant") == "constant"
    fill = constant_of(op.input(2)) if op.has(2) else 0
    linear = not constant or (fill is not None and not np.any(fill))
    if not has_sizes(op, 1):
        return _apart_from(op, named, linear)
    pads = op.sizes(1)
    pairs = zip(named, zip(pads, pads[len(named) :], strict=False), strict=True)
    borders = {dim: pair for dim, pair in pairs if pair != (0, 0)}
    if constant:
        return _bordered(op, borders, linear)
    crops = any(not at_least(pad, 0) for pad in pads)
    if crops or op.attribute("mode") == "wrap":
        return _apart_from(op, borders, linear)
    labels = dims(op.rank())
    local = partial(_repeat_rows, op, borders)
    return Rule([labels], [labels], resized=list(borders), linear=[0], local=local)


def _repeat_rows(op: Op, borders: Mapping[int, tuple[Size, Size]], local: Local) -> ir.Value:
    """Borders that copy or mirror the rows inside. Padding the rows' numbers tells which."""
    b, x, mode = local.b, local.input(), op.attribute("mode")

    def read_by(dim: int, at: Coordinates) -> tuple[Size, Size]:
        length = op.shape()[dim]
        start, stop = shifted(local, dim, op.result_shape()[dim], -borders[dim][0])(at)
        low, high = (2 * length - 1 - stop, 1 - start) if mode == "reflect" else (length - 1, 1)
        return clamp(minimum(start, low), 0, length), clamp(maximum(stop, high), 0, length)

    for dim in filter(local.axes, borders):
        x = local.window(x, dim, dim, op.shape()[dim], partial(read_by, dim))
        first, count = local.extent(dim, op.result_shape()[dim])
        rows = b.Pad(b.Range(0, op.shape()[dim], 1), borders[dim], mode=mode)
        own = b.reshape(b.Slice(rows, [first], [first + count]), [count])
        x = b.Gather(x, b.Sub(own, read_by(dim, local.me)[0]), axis=dim)
    whole = {dim: pair for dim, pair in borders.items() if not local.axes(dim)}
    pads = [pair[side] for side in (0, 1) for pair in whole.values()]
    return b.Pad(x, pads, None, list(whole), mode=mode) if whole else x


@size_rule("CenterCropPad")
def _center_crop_pad_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    lengths = dict(zip(named_dims(op), op.contents(1).flat, strict=True))
    return [[lengths.get(dim, size) for dim, size in enumerate(op.shape())]]


@rule("CenterCropPad")
def _center_crop_pad(op: Op) -> Rule:
    if not has_sizes(op, 1):
        return _apart_from(op, named_dims(op), linear=True)
    borders = {}
    for dim, (old, new) in enumerate(zip(op.shape(), op.result_shape(), strict=True)):
        if old != new:
            before = maximum(new - old, 0) // 2 - maximum(old - new, 0) // 2
            borders[dim] = before, new - old - before
    return _bordered(op, borders, linear=True)


def _apart_from(op: Op, padded: Iterable[int], linear: bool) -> Rule:
    labels = dims(op.rank(), dict.fromkeys(padded))
    fragile = op.attribute("mode") == "wrap"
    return Rule([labels], [labels], linear=[0] if linear else [], fragile=fragile)


def _bordered(op: Op, borders: Mapping[int, tuple[Size, Size]], linear: bool) -> Rule:
    """Constant borders, before and after some dimensions. A negative one crops."""

    def pad(local: Local) -> ir.Value:
        box = {
            dim: shifted(local, dim, op.result_shape()[dim], -before)
            for dim, (before, _) in borders.items()
            if local.axes(dim)
        }
        inside, margins = fetch(local, local.input(), op.shape(), box)
        fill = local.input(2) if op.has(2) else None
        return Halo(inside, {**borders, **margins}).filled(local, fill)

    labels = dims(op.rank())
    return Rule([labels], [labels], resized=list(borders), linear=[0] if linear else [], local=pad)
