"""Index arithmetic of ops, shared by their sizes and their sharding rules."""

from collections.abc import Iterator
from typing import NamedTuple

from graphshard.graph.facts import contents_of
from graphshard.graph.op import NoRule, Op
from graphshard.sharding.size import Size, at_least, ceil_divide, clamp, maximum, minimum

_FAR = 2**31 - 1  # exporters write this or more for "to the end"


def has_sizes(op: Op, index: int) -> bool:
    """Whether every element of an input is known before the run."""
    contents = contents_of(op.input(index))
    return contents is not None and None not in list(contents.flat)


class Span(NamedTuple):
    """`length` indices, from `start`, `step` apart."""

    start: Size
    length: Size
    step: int = 1


def slice_spans(op: Op) -> dict[int, Span | None]:
    """What a Slice takes of each dimension that it names; None where only the run will tell."""
    count = op.shape(1)[0]
    if not isinstance(count, int):
        raise NoRule("the sliced dimensions are known only at run time")

    def listed(index: int) -> list[Size | None]:
        try:
            return list(op.contents(index).flat)
        except NoRule:
            return [None] * count

    steps = listed(4) if op.has(4) else [1] * count
    bounds = zip(op.axes(3) or range(count), listed(1), listed(2), steps, strict=True)
    return {
        dim: _span(op.shape()[dim], start, stop, step)
        if start is not None and stop is not None and isinstance(step, int) and step
        else None
        for dim, start, stop, step in bounds
    }


def _span(length: Size, start: Size, stop: Size, step: int) -> Span:
    def place(index: Size, low: Size, high: Size) -> Size:
        if isinstance(index, int) and abs(index) >= _FAR:
            return high if index > 0 else minimum(low, high)
        return clamp(from_front(index), low, high)

    def from_front(index: Size) -> Size:
        if isinstance(index, int) and abs(index) >= _FAR:
            return length if index > 0 else 0
        return index + length * (0 if at_least(index, 0) else clamp(-index, 0, 1))

    if step > 0:
        # Written so that `length` mostly stands once, or a chain of slices would double its text.
        first, end = place(start, 0, length), minimum(from_front(stop), length)
        distance = minimum(end, end - from_front(start))
    else:
        # onnxruntime reads the largest integer as "to the end" in this direction too.
        first = place(start, 0, length - 1)
        distance = first - (-1 if stop in (_FAR, 2**63 - 1) else place(stop, -1, length - 1))
    return Span(first, ceil_divide(maximum(distance, 0), abs(step)), step)


def reduced_dims(op: Op) -> list[int]:
    """The dimensions that a Reduce op removes."""
    return op.axes(1) or ([] if op.attribute("noop_with_empty_axes") else list(range(op.rank())))


def named_dims(op: Op) -> list[int]:
    """The dimensions in the attribute `axes`, or else all."""
    return [dim % op.rank() for dim in op.attribute("axes", range(op.rank()))]


class SlidingWindow(NamedTuple):
    """How a convolution or pooling slides along one dimension."""

    outputs: Size
    taps: Size = 1  # the kernel's length
    dilation: int = 1
    stride: int = 1
    before: Size = 0  # padding
    after: Size = 0

    @property
    def reach(self) -> Size:
        return (self.taps - 1) * self.dilation + 1

    def span(self, count: Size) -> Size:
        """The length that `count` adjacent outputs read."""
        return count * self.stride + (self.reach - self.stride) * minimum(count, 1)


def windows(op: Op, weight: int = 1) -> list[SlidingWindow]:
    """The window of each spatial dimension. A convolution's kernel is input `weight`.

    Where onnxruntime departs from the standard, this follows onnxruntime.
    """
    mode, found = op.attribute("auto_pad", "NOTSET"), []
    for length, window in zip(op.shape()[2:], _written_windows(op, weight), strict=True):
        _, taps, _, stride, before, after = window
        if mode.startswith("SAME"):
            # Dilation does not count, and a stride longer than the kernel makes it negative.
            padding = (ceil_divide(length, stride) - 1) * stride + taps - length
            halved = padding + int(mode == "SAME_LOWER")
            before = (halved if at_least(taps, stride) else maximum(halved, 0)) // 2
            after = padding - before
        room = length + before + after - window.reach
        count = room // stride + 1
        if op.attribute("ceil_mode"):  # but no window starts in the trailing padding
            count = minimum(ceil_divide(room, stride) + 1, ceil_divide(length + before, stride))
        elif op.type.endswith("Pool") and _may_overhang(window, mode):
            count = maximum(count, minimum(ceil_divide(room, stride), 0) + 1)
        found.append(window._replace(outputs=count, before=before, after=after))
    return found


def _may_overhang(window: SlidingWindow, mode: str) -> bool:
    """Pooling rounds toward zero, so it may give one result for an input that is too short."""
    if mode.startswith("SAME"):
        return window.stride > 1 and window.dilation > 1
    return window.stride > 1 and not at_least(window.before + window.after + 1, window.reach)


def transposed_windows(op: Op) -> list[SlidingWindow]:
    """The windows of a ConvTranspose or MaxUnpool, whose padding is cut off its result."""
    mode, found = op.attribute("auto_pad", "NOTSET"), []
    given = op.attribute("output_shape", ())[2 - op.rank() :]
    extra = op.attribute("output_padding") or [0] * op.rank()
    for dim, window in enumerate(_written_windows(op, 1)):
        length, before, after = op.shape()[dim + 2], window.before, window.after
        full = (length - 1) * window.stride + window.reach + extra[dim]
        if given or mode.startswith("SAME"):
            padding = maximum(full - (given[dim] if given else length * window.stride), 0)
            before = padding // 2 if mode == "SAME_UPPER" else padding - padding // 2
            after = padding - before
        count = given[dim] if given else full - before - after
        found.append(window._replace(outputs=count, before=before, after=after))
    return found


def _written_windows(op: Op, weight: int) -> Iterator[SlidingWindow]:
    """What the attributes say, before any length is known."""
    spatial = op.rank() - 2
    kernel = op.attribute("kernel_shape") or op.shape(weight)[2:]
    strides, dilations = (op.attribute(name) or [1] * spatial for name in ("strides", "dilations"))
    pads = op.attribute("pads") if op.attribute("auto_pad") != "VALID" else None
    for dim in range(spatial):
        before, after = pads[dim::spatial] if pads else (0, 0)
        yield SlidingWindow(0, kernel[dim], dilations[dim], strides[dim], before, after)
