"""Sliding a window along a split dimension: each rank fetches the rows that its results read."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import onnx_ir as ir

from graphshard.graph.op import Op
from graphshard.graph.shapes.geometry import SlidingWindow
from graphshard.rules.collectives import RangePerRank
from graphshard.rules.labels import Dim, Label
from graphshard.rules.local import Local
from graphshard.sharding.size import Size, at_least, clamp, minimum
from graphshard.sharding.spec import Coordinates


class Halo(NamedTuple):
    """The part of a box that lies inside a tensor, and how far the box sticks out of it."""

    inside: ir.Value
    margins: dict[int, tuple[Size, Size]]

    def filled(self, local: Local, fill: ir.Value | None = None) -> ir.Value:
        """The whole box, with the scalar `fill`, or zero, outside the tensor."""
        pads = [pair[side] for side in (0, 1) for pair in self.margins.values()]
        if not any(pads):
            return self.inside
        return local.b.Pad(self.inside, pads, fill, list(self.margins))


def fetch(
    local: Local, x: ir.Value, shape: Sequence[Size], box: Mapping[int, RangePerRank]
) -> Halo:
    """Any box of `x`, whose global shape is `shape`. A dimension's resized label is its number."""
    margins = {}
    for dim, wanted in box.items():
        inside = partial(_inside, wanted, shape[dim])
        x = local.window(x, dim, dim, shape[dim], inside)
        (start, stop), (first, end) = wanted(local.me), inside(local.me)
        before = clamp(-start, 0, stop - start)
        margins[dim] = before, stop - start - (end - first) - before
    return Halo(x, margins)


def _inside(wanted: RangePerRank, length: Size, at: Coordinates) -> tuple[Size, Size]:
    start, stop = wanted(at)
    return clamp(start, 0, length), clamp(stop, 0, length)


def read_by(local: Local, label: Label, window: SlidingWindow) -> RangePerRank:
    """What each rank's share of the results reads. Padding lies before 0 and past the end."""

    def wanted(at: Coordinates) -> tuple[Size, Size]:
        first, count = local.extent(label, window.outputs, at)
        start = first * window.stride - window.before
        return start, start + window.span(count)

    return wanted


def shifted(local: Local, label: Label, length: Size, offset: Size) -> RangePerRank:
    """Each rank's share of a result of `length`, whose first element is the input's `offset`."""
    return read_by(local, label, SlidingWindow(length, before=-offset))


def space_labels(op: Op, windows: Sequence[SlidingWindow]) -> list[Dim]:
    """The resized labels of a convolution's or a pooling's space, if it can be split."""
    # Padding of less than -1 crops the input, and kernels disagree about where.
    crops = any(not at_least(window.taps + 1, window.stride) for window in windows)
    return [None if crops and _pads_itself(op) else dim for dim in range(2, op.rank())]


def _pads_itself(op: Op) -> bool:
    return bool(op.attribute("auto_pad", "").startswith("SAME") or op.attribute("output_shape"))


def cut_windows(local: Local, op: Op, windows: Sequence[SlidingWindow]) -> dict[int, SlidingWindow]:
    """By dimension, the windows whose padding the local node can no longer leave to attributes."""
    every = dict(enumerate(windows, 2))
    if _pads_itself(op) and local.axes(*every):
        return every
    return {dim: window for dim, window in every.items() if local.axes(dim)}


def slide(
    local: Local,
    op: Op,
    windows: Sequence[SlidingWindow],
    run: Callable[[ir.Value, dict[str, Any]], Sequence[ir.Value]],
    fill: ir.Value | None = None,
) -> Sequence[ir.Value]:
    """A convolution or pooling. `run` gets the rank's input, and the attributes that change."""
    cut = cut_windows(local, op, windows)
    if not cut:
        return unless_hollow(local, op, lambda: run(local.input(), {}))
    box = {dim: read_by(local, dim, window) for dim, window in cut.items()}
    halo = fetch(local, local.input(), op.shape(), box)
    pads = [(0, 0) if dim in cut else (w.before, w.after) for dim, w in enumerate(windows, 2)]
    attributes = {"auto_pad": None, "pads": [pad[side] for side in (0, 1) for pad in pads]}
    return unless_hollow(local, op, lambda: run(halo.filled(local, fill), attributes))


def unless_hollow(
    local: Local, op: Op, build: Callable[[], Sequence[ir.Value]]
) -> Sequence[ir.Value]:
    """What `build` makes, or zeros on a rank that has no channels or no rows.

    Kernels take an empty batch, and a branch around them would keep onnxruntime from fusing.
    """
    shares = [local.shape()[1], *local.result_shape()[1:]]
    totals = [op.shape()[1], *op.result_shape()[1:]]
    split = [share for share, total in zip(shares, totals, strict=True) if share != total]
    count = sum(bool(value.name) for value in op.outputs)
    return local.unless_empty(reduce(minimum, split) if split else 1, lambda: build()[:count])
