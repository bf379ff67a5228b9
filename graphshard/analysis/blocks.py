"""The blocks of a forward pass: runs of nodes that save much, between narrow places."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from itertools import accumulate

import onnx_ir as ir

from graphshard.analysis.trunk import operands

# A block saves at least so many times the bytes that it hands on.
_GAIN = 4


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

    blocks, number, saved_before = {}, 0, 0
    handed_on: defaultdict[int, int] = defaultdict(int)  # bytes, by the place of their last read
    width = 0
    for at, node in enumerate(nodes):
        blocks[node] = number
        for value in made[at]:
            handed_on[last_read.get(value, at)] += activations[value]
            width += activations[value]
        width -= handed_on.pop(at, 0)
        behind, ahead = saved_up_to[at] - saved_before, saved_up_to[narrower[at]] - saved_up_to[at]
        if 0 < _GAIN * width <= min(behind, ahead):
            number, saved_before, width = number + 1, saved_up_to[at], 0
            handed_on.clear()
    return blocks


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
