"""The `pp` strategy: cut the trunk where weights and work balance, and little has to cross."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from graphshard.analysis.structure import weight_bytes
from graphshard.analysis.trunk import Trunk, operands
from graphshard.errors import InputError
from graphshard.graph.facts import is_arithmetic
from graphshard.sharding import Mesh
from graphshard.sharding.size import Size

ADVICE = "tp, which splits within layers, or a [stage] table"
Floats = NDArray[np.floating[Any]]
_CANDIDATES = 512  # places for a cut that are weighed, at least
# Cuts of the median width cost as much as stages that are 17% off their fair share.
_WIDTH_COST = 0.03
# Where the work cannot be balanced as well, no stage should hold nearly all the weights.
_CROWDED, _CROWDING_COST = 0.75, 10
_MESSAGE_BYTES = 4096  # what a message costs, beside its contents
_IMPASSABLE = 1e6


class Cutter:
    """`measure` gives a size's typical value, and `value_bytes` a value's."""

    def __init__(
        self,
        trunk: Trunk,
        mesh: Mesh,
        measure: Callable[[Size], float],
        value_bytes: Callable[[ir.Value], float],
    ) -> None:
        self._trunk, self._mesh, self._measure, self._bytes = trunk, mesh, measure, value_bytes
        self._named = [node for node in trunk.nodes if node in trunk.named]
        self._places = self._place_nodes()

    def cut(self, count: int) -> dict[ir.Node, int]:
        """The stage of each named node. It minimizes the sum of the squares of the shares."""
        if len(self._named) < count:
            raise InputError(
                f"pp={count} needs a node for each stage, but the model has {len(self._named)} "
                "that a cut can part (an If or a Loop counts as one): use a smaller pp"
            )
        work, uses, widths = self._work(), list(self._weight_uses()), self._widths()
        bounds = _candidates(work, uses, widths, max(_CANDIDATES, 4 * count))
        shares = work[bounds] - work[bounds, None], _weight_shares(uses, bounds)
        costs = count * sum(share**2 for share in shares) / 2
        costs += _CROWDING_COST * np.maximum(shares[1] - _CROWDED, 0)
        costs += _WIDTH_COST / (count - 1) * widths[bounds] / (np.median(widths[1:-1]) or 1)
        costs[np.tril_indices(len(bounds))] = np.inf
        starts = bounds[_cheapest_path(costs, count)]
        stages = np.searchsorted(starts, range(len(self._named)), "right") - 1
        return dict(zip(self._named, stages.tolist(), strict=True))

    def _place_nodes(self) -> dict[ir.Node, int]:
        """A named node's number; for another, that of the first that needs it."""
        numbers = {node: at for at, node in enumerate(self._named)}
        places = dict(numbers)
        for node in reversed(self._trunk.sources):
            for source in self._trunk.sources[node] if node in places else ():
                if source not in numbers:
                    places[source] = min(places[node], places.get(source, places[node]))
        return places

    def _work(self) -> Floats:
        """The share of the work that comes before each place."""
        work = np.zeros(len(self._named) + 1)
        for node, place in self._places.items():
            work[place + 1] += 1 + sum(map(self._bytes, node.outputs))
            for sharding in self._trunk.op_shardings.get(node, ()):
                whole = sharding.unsplit(self._mesh)
                work[place + 1] += self._measure(sharding.flops(whole, self._mesh.coordinates(0)))
        return np.cumsum(work / work.sum())

    def _weight_uses(self) -> Iterator[tuple[int, int, int]]:
        """Each use of a weight: the place of the use before it or -1, its own, and the bytes."""
        behind = {w: {w} for w in self._trunk.graph.initializers.values() if weight_bytes(w) > 8}
        places: dict[ir.Value, set[int]] = {weight: set() for weight in behind}
        for node in self._trunk.graph:
            weights = set().union(*(behind.get(value, ()) for value in operands(node)))
            if node in self._places:
                for weight in weights:
                    places[weight].add(self._places[node])
            elif node in self._trunk.light and not is_arithmetic(node):
                behind |= dict.fromkeys(node.outputs, weights)
        for weight, own in places.items():
            for before, place in zip([-1, *sorted(own)], sorted(own), strict=False):
                yield before, place, weight_bytes(weight)

    def _widths(self) -> Floats:
        """The bytes that would cross a cut before each place."""
        last: dict[ir.Value, int] = {}
        for node, place in self._places.items():
            last |= {value: max(place, last.get(value, 0)) for value in operands(node)}
        changes = np.zeros(len(self._named) + 1)
        untyped = np.zeros_like(changes)
        for value, end in last.items():
            if (source := value.producer()) in self._places:
                width = _MESSAGE_BYTES + self._bytes(value)
                for place, sign in (self._places[source] + 1, 1), (end + 1, -1):
                    changes[place] += sign * width
                    untyped[place] += sign * (value.type is None)
        # A value of unknown type cannot cross.
        return np.cumsum(changes + untyped * _IMPASSABLE * (1 + changes.max()))


def _candidates(
    work: Floats, uses: list[tuple[int, int, int]], widths: Floats, count: int
) -> NDArray[np.intp]:
    """Both ends, and the narrowest place in each of about `count` even runs of the trunk."""
    if len(work) <= count:
        return np.arange(len(work))
    held = np.cumsum(np.bincount([u[1] + 1 for u in uses], [u[2] for u in uses], len(work)))
    progress = work + held / (held[-1] or 1) + np.linspace(0, 1, len(work))
    narrowest: dict[int, int] = {}
    for place in np.argsort(widths[1:-1], kind="stable") + 1:
        narrowest.setdefault(int(progress[place] / 3 * count), place)
    return np.array(sorted({0, *narrowest.values(), len(work) - 1}))


def _weight_shares(uses: list[tuple[int, int, int]], bounds: NDArray[np.intp]) -> Floats:
    """The share of the weights on a stage between any two bounds. A tied weight counts once."""
    changes = np.zeros((len(bounds) + 1, len(bounds)))
    for before, place, size in uses:
        first, after = np.searchsorted(bounds, [before, place], "right")
        changes[first, after] += size
        changes[after, after] -= size
    held: Floats = changes.cumsum(0).cumsum(1)[:-1]
    return held / (held[0, -1] or 1)


def _cheapest_path(costs: Floats, steps: int) -> list[int]:
    """Where each step starts, on the cheapest way from the first bound to the last."""
    best, choices = costs[0], []
    for _ in range(steps - 1):
        totals = best[:, None] + costs
        best = totals.min(0)
        choices.append(totals.argmin(0))
    path = [len(costs) - 1]
    for chosen in reversed(choices):
        path.append(chosen[path[-1]])
    return [0, *path[:0:-1]]
