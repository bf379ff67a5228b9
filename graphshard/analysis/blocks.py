"""The blocks of a forward pass: runs of nodes that save much, between narrow places."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from itertools import accumulate

import onnx_ir as ir

from graphshard.analysis.trunk import operands

# A block saves at least so many times the bytes that it hands on. The leanest of these is taken.
_GAINS = 4, 2


def find_blocks(
    nodes: Sequence[ir.Node], activations: Mapping[ir.Value, int], saved: Container[ir.Value]
) -> dict[ir.Node, int]:
    """The number of each node's block. `activations` has the bytes of the values that count.

    A block ends at the first place where it is worth its cut, unless a narrower one comes soon.
    """
    last_read = {value: at for at, node in enumerate(nodes) for value in operands(node)}
    made = [[value for value in node.outputs if value in activations] for node in nodes]
    changes = [0] * len(nodes)
    for at, results in enumerate(made):
        for value in results:
            changes[at] += activations[value]
            changes[last_read.get(value, at)] -= activations[value]
    narrower = _next_narrower(list(accumulate(changes)))
    saved_up_to = list(accumulate(sum(activations[v] for v in vs if v in saved) for vs in made))

    def cut(gain: int) -> tuple[int, dict[ir.Node, int]]:
        """The most bytes that the backward pass then holds, and the blocks."""
        blocks: dict[ir.Node, int] = {}
        handed_on: defaultdict[int, int] = defaultdict(int)  # bytes, by where they are last read
        number = width = saved_before = kept = peak = 0
        for at, node in enumerate(nodes):
            blocks[node] = number
            for value in made[at]:
                handed_on[last_read.get(value, at)] += activations[value]
                width += activations[value]
            width -= handed_on.pop(at, 0)
            so_far = saved_up_to[at]
            behind, ahead = so_far - saved_before, saved_up_to[narrower[at]] - so_far
            peak = max(peak, kept + behind)
            if 0 < gain * width <= min(behind, ahead):
                number, saved_before, kept, width = number + 1, so_far, kept + width, 0
                handed_on.clear()
        return peak, blocks

    return min(map(cut, _GAINS), key=lambda found: found[0])[1]


def _next_narrower(widths: Sequence[int]) -> list[int]:
    """For each place, the first later one that is narrower, or else the last.

    >>> _next_narrower([2, 5, 2, 1, 3])
    [3, 2, 3, 4, 4]
    """
    found, waiting = [len(widths) - 1] * len(widths), list[int]()
    for at, width in enumerate(widths):
        while waiting and width < widths[waiting[-1]]:
            found[waiting.pop()] = at
        waiting.append(at)
    return found
