"""The `tp` strategy: take the offers that save a rank most for what they send.

It stops at the first of three selections that leaves little whole: heads, vocabularies and widths
of one collective each; the same with all widths; and those topped up with any other offers.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from graphshard.analysis.dimensions import Dimension
from graphshard.analysis.structure import Structure
from graphshard.analysis.workload import Workload
from graphshard.plan.constraints import Constraints
from graphshard.rules.op_sharding import OpSharding
from graphshard.sharding.size import product
from graphshard.sharding.spec import make_splits
from graphshard.strategies.offers import Offer, Offers

ADVICE = "pp, which puts whole layers on different ranks, or dp if the model fits one"
# A smaller table or last projection saves less than its collective costs.
VOCABULARY_SHARE = 0.02
# No offer is taken whose yield is under this part of the average lone layer's.
_LEAST_YIELD = 0.1
# A residual stream also takes from each of its layers the choice of the dimension beside it.
_STREAM_HANDICAP = 1.5
# Heads of keys take their KV cache off a rank too, which heads of queries do not.
_CACHE_BONUS = 1.1
# Parts of the weights or the flops that are still whole: what is good enough, what topping up
# aims at, and what is too much to spare the layers that widen, whose results are dear to gather.
_ENOUGH, _LITTLE, _FAR_TOO_MUCH = 0.24, 0.12, 0.36


def seed(structure: Structure, constraints: Constraints, axes: Sequence[str]) -> None:
    (axis,) = axes
    if constraints.mesh[axis] > 1:
        _TensorParallel(structure, constraints, axis).seed()


def purpose(structure: Structure, factor: Dimension) -> str:
    if factor in structure.heads:
        return "heads"
    usage = structure.usage[factor]
    if usage.is_stack:
        return "experts"
    return "width" if usage.contracted_at and not usage.tables else "vocabulary"


class _Selection:
    """Offers that do not conflict, and the parts of the weights and flops that they leave whole."""

    def __init__(self, weights: float, flops: float, ranks: int) -> None:
        self.weights, self.flops, self._ranks = weights, flops, ranks
        self.offers: list[Offer] = []
        self._split: set[ir.Value] = set()  # by a dimension
        self._beside_lone: set[ir.Value] = set()
        self._lone: set[OpSharding] = set()

    @property
    def left(self) -> float:
        return max(self.weights, self.flops)

    def take(self, offer: Offer) -> None:
        """Unless another has decided some of its values. Lone layers may share activations."""
        if not (self._split.isdisjoint(offer.values) and self._lone.isdisjoint(offer.labels)):
            return
        if offer.labels:
            self._lone.update(offer.labels)
            self._beside_lone |= offer.values
        elif self._beside_lone.isdisjoint(offer.values):
            self._split |= offer.values
        else:
            return
        self.offers.append(offer)
        evenness = offer.relief(self._ranks) / (1 - 1 / self._ranks)
        self.weights -= evenness * offer.weights
        self.flops -= evenness * offer.flops


class _TensorParallel:
    def __init__(self, structure: Structure, constraints: Constraints, axis: str) -> None:
        self._structure, self._constraints, self._axis = structure, constraints, axis
        self._ranks = constraints.mesh[axis]
        self._workload = Workload(structure.graph, structure.op_shardings, structure.typical_sizes)
        self._offers = Offers(structure, self._workload)
        self._border = {*structure.graph.inputs, *structure.graph.outputs}

    def seed(self) -> None:
        for offer in self._choose():
            self._ask_for(offer)
        # What a vector's uses have in common is a coincidence, which must not spread among them.
        for vector in self._structure.dimensions.shared_vectors:
            self._constraints.leave_whole(vector, self._axis)

    def _choose(self) -> list[Offer]:
        offers = self._by_yield(self._offers.of_dimensions())
        seamless = list(filter(self._is_seamless, offers))
        selection = self._select(filter(self._is_plain, seamless))
        if selection.left > _ENOUGH:
            selection = self._select(seamless)
        if selection.left > _ENOUGH and self._axis not in self._constraints.overridden:
            busy = set(self._constraints.seeds.values())  # with other axes
            lone = (offer for offer in self._offers.of_lone_layers() if offer.factor not in busy)
            return self._top_up(selection, self._by_yield([*offers, *lone]))
        return selection.offers

    def _select(self, offers: Iterable[Offer]) -> _Selection:
        workload, weights = self._workload, self._structure.graph.initializers.values()
        selection = _Selection(
            workload.weight_share(weights), workload.flop_share(workload.flops), self._ranks
        )
        for offer in offers:
            selection.take(offer)
        return selection

    def _is_seamless(self, offer: Offer) -> bool:
        """Experts; or heads, a width or a large vocabulary that no op needs whole."""
        usage = self._structure.usage[offer.factor]
        if usage.is_stack and offer.weights:  # a router's few scores may be gathered
            return True
        if offer.gathered:
            return False
        if offer.factor in self._structure.heads:
            return True
        if usage.tables or not usage.contracted_at:
            return bool(usage.tables or usage.produced_at) and offer.weights > VOCABULARY_SHARE
        return usage.is_width and self._border.isdisjoint(offer.values)

    def _is_plain(self, offer: Offer) -> bool:
        """As opposed to a width that is normalized, or that several layers sum over."""
        is_width = purpose(self._structure, offer.factor) == "width"
        return not is_width or offer.collectives <= 1

    def _top_up(self, selection: _Selection, offers: list[Offer]) -> list[Offer]:
        before, thrifty = list(selection.offers), selection.left <= _FAR_TOO_MUCH
        # Like layers are split alike, even past the goal.
        for _, alike in itertools.groupby(offers, self._yield):
            weights, flops = selection.weights > _LITTLE, selection.flops > _LITTLE
            for offer in alike:
                helps = (weights and offer.weights) or (flops and offer.flops)
                if helps and not (thrifty and self._is_dear(offer)):
                    selection.take(offer)
        if selection.offers == before or (thrifty and selection.left > _ENOUGH):
            return before
        self._constraints.topped_up.add(self._axis)
        return selection.offers

    def _is_dear(self, offer: Offer) -> bool:
        """Whether it makes more features than it reads, and sends more than it saves in weights."""
        saved = offer.weights * self._workload.all_weights * offer.relief(self._ranks)
        return offer.traffic > saved and any(map(self._offers.widens, offer.labels))

    def _yield(self, offer: Offer) -> float:
        """The part of the model that leaves a rank, for each byte that is sent."""
        saving = (offer.weights + offer.flops) / 2 * offer.relief(self._ranks)
        is_stream = not offer.labels and self._structure.usage[offer.factor].is_stream
        if is_stream and offer.factor not in self._structure.heads:
            saving /= _STREAM_HANDICAP
        if offer.factor in self._structure.heads and not self._border.isdisjoint(offer.values):
            saving *= _CACHE_BONUS
        return saving / offer.traffic

    def _by_yield(self, offers: list[Offer]) -> list[Offer]:
        """Those that pay, the best first. Of equals, the earliest comes first."""
        least = _LEAST_YIELD * (1 - 1 / self._ranks) / (self._offers.lone_traffic or math.inf)
        heads = self._structure.heads
        paying = (o for o in offers if self._yield(o) >= least or o.factor in heads)
        return sorted(paying, key=self._yield, reverse=True)

    def _ask_for(self, offer: Offer) -> None:
        constraints, factor, axes = self._constraints, offer.factor, [self._axis]
        if not offer.labels:
            constraints.seed(self._structure.dimensions, [factor], axes)
        for layer, label in offer.labels.items():
            factors = self._structure.dimensions.of_label(layer, label)
            outer = product(other.size for other in factors[: factors.index(factor)])
            splits = make_splits(constraints.mesh, label, axes, outer, factor.size)
            layout = layer.unsplit(constraints.mesh).merging(splits)
            for port in (*self._structure.layers.get(layer, ()), *layer.results):
                if port.shape:
                    constraints.add(port.value, layer.lift(port, layout).ordered_splits, factor)
        # Nothing else asks for a table in shards, since a look-up also works on the whole.
        constraints.pinned |= self._structure.usage[factor].tables & offer.values
        constraints.gathered |= {(value, self._axis) for value in offer.gathered}
