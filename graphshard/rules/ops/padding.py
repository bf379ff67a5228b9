"""Ops that add a border to a tensor or take one off."""

from collections.abc import Iterable, Mapping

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
from graphshard.sharding.size import Size, maximum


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
    return _bordered(op, borders, linear) if constant else _apart_from(op, borders, linear)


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
