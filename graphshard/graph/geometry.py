"""Index arithmetic of ops, shared by their sizes and their sharding rules."""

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
        is_negative = 0 if at_least(index, 0) else clamp(-index, 0, 1)
        return clamp(index + length * is_negative, low, high)

    if step > 0:
        first, end = place(start, 0, length), place(stop, 0, length)
    else:
        # onnxruntime reads the largest integer as "to the end" in this direction too.
        first = place(start, 0, length - 1)
        end = -1 if stop in (_FAR, 2**63 - 1) else place(stop, -1, length - 1)
    distance = maximum(end - first if step > 0 else first - end, 0)
    return Span(first, ceil_divide(distance, abs(step)), step)


def reduced_dims(op: Op) -> list[int]:
    """The dimensions that a Reduce op removes."""
    return op.axes(1) or ([] if op.attribute("noop_with_empty_axes") else list(range(op.rank())))


class Window(NamedTuple):
    """How a convolution or pooling slides along one dimension."""

    reach: Size  # the kernel's length, with dilation
    stride: int
    before: Size  # padding
    after: Size
    outputs: Size

    def span(self, count: Size) -> Size:
        """The length that `count` adjacent outputs read."""
        return count * self.stride + (self.reach - self.stride) * minimum(count, 1)


def windows(op: Op, weight: int = 1) -> list[Window]:
    """The window of each spatial dimension. A convolution's kernel is input `weight`."""
    lengths = op.shape()[2:]
    spatial = len(lengths)
    kernel = op.attribute("kernel_shape") or op.shape(weight)[2:]
    pads = op.attribute("pads") or [0] * 2 * spatial
    mode = op.attribute("auto_pad", "NOTSET")
    found = []
    for dim, length in enumerate(lengths):
        stride = (op.attribute("strides") or [1] * spatial)[dim]
        reach = (kernel[dim] - 1) * (op.attribute("dilations") or [1] * spatial)[dim] + 1
        before, after = (0, 0) if mode == "VALID" else (pads[dim], pads[dim + spatial])
        if mode.startswith("SAME"):
            padding = maximum((ceil_divide(length, stride) - 1) * stride + reach - length, 0)
            before = padding // 2 if mode == "SAME_UPPER" else padding - padding // 2
            after = padding - before
        room = length + before + after - reach
        count = room // stride + 1
        if op.attribute("ceil_mode"):  # but no window starts in the trailing padding
            count = minimum(ceil_divide(room, stride) + 1, ceil_divide(length + before, stride))
        found.append(Window(reach, stride, before, after, count))
    return found


def transposed_windows(op: Op) -> list[Window]:
    """The windows of a ConvTranspose, whose padding is cut off its result."""
    lengths = op.shape()[2:]
    spatial = len(lengths)
    kernel = op.attribute("kernel_shape") or op.shape(1)[2:]
    pads = op.attribute("pads") or [0] * 2 * spatial
    mode = op.attribute("auto_pad", "NOTSET")
    given = op.attribute("output_shape", ())[-spatial:]
    found = []
    for dim, length in enumerate(lengths):
        stride = (op.attribute("strides") or [1] * spatial)[dim]
        reach = (kernel[dim] - 1) * (op.attribute("dilations") or [1] * spatial)[dim] + 1
        extra = (op.attribute("output_padding") or [0] * spatial)[dim]
        full = (length - 1) * stride + reach + extra
        before, after = pads[dim], pads[dim + spatial]
        if given or mode.startswith("SAME"):
            padding = maximum(full - (given[dim] if given else length * stride), 0)
            before = padding // 2 if mode == "SAME_UPPER" else padding - padding // 2
            after = padding - before
        count = given[dim] if given else full - before - after
        found.append(Window(reach, stride, before, after, count))
    return found
