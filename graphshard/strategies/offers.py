"""The ways to split weights over one mesh axis: what each saves a rank, and what it sends.

A dimension can be split wherever it stands, so that ranks talk only where an op sums over it or
needs it whole. Or one weight can be split alone, and its layer's result gathered at once.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphshard.analysis.dimensions import Dimension
from graphshard.analysis.structure import Structure, weight_bytes
from graphshard.analysis.workload import Workload
from graphshard.graph.facts import all_nodes, subgraphs
from graphshard.rules.op_sharding import Kind, OpSharding, Port, uses_by_value

# A collective's latency counts as this part of a typical layer's result. So a small model is split
# as the same model at full size is.
_LATENCY = 0.1


@dataclass(eq=False)
class Offer:
    factor: Dimension
    # The parts of the model's weights and flops that it splits.
    weights: float = 0
    flops: float = 0
    # How many ops make it communicate, and the bytes that they send, latencies included.
    collectives: float = 0
    traffic: float = 0
    # The values that it decides, so that no other offer may, and those that leave it whole.
    values: set[ir.Value] = field(default_factory=set)
    gathered: set[ir.Value] = field(default_factory=set)
    # For a weight that is split alone, its ops with the label to split in each.
    labels: dict[OpSharding, int] = field(default_factory=dict)

    def relief(self, ranks: int) -> float:
        """The part of what it splits that leaves the fullest rank."""
        size = self.factor.size
        assert isinstance(size, int)
        return 1 - math.ceil(size / ranks) / size

    def charge(self, traffic: float, odds: float) -> None:
        self.collectives += odds
        self.traffic += odds * traffic


class Offers:
    def __init__(self, structure: Structure, workload: Workload) -> None:
        self._structure, self._workload = structure, workload
        self._dimensions, self._matrices = structure.dimensions, structure.matrices
        self._uses = uses_by_value(structure.op_shardings)
        self._odds = _odds_of_running(structure.graph)
        results = [workload.bytes(layer.results[0].value) for layer in structure.layers]
        self._latency = _LATENCY * statistics.median(results or [1])
        #: What it would send to split every layer and product alone.
        everything = {*structure.layers, *workload.flops}
        self.lone_traffic = math.fsum(self._price(op.results[0].value) for op in everything)

    def of_dimensions(self) -> list[Offer]:
        """One for each dimension of a layer's weight, unless weights would have to travel."""
        structure = self._structure
        factors = (
            factor
            for layer, ports in structure.layers.items()
            for label in sorted({label for port in ports for label in port.labels})
            for factor in self._dimensions.of_label(layer, label)
        )
        heads = (factor for factor in structure.usage if factor in structure.heads)
        offers = {
            factor: Offer(factor, values=set(factor.holders))
            for factor in dict.fromkeys([*heads, *factors])
            if isinstance(factor.size, int) and not factor.repeated
        }
        for sharding in structure.op_shardings:
            self._charge_for_sums(sharding, offers)
            self._charge_for_gathers(sharding, offers)
        outputs = set(structure.graph.outputs)
        for factor, offer in offers.items():
            offer.weights = self._workload.weight_share(offer.values)
            sent = offer.gathered
            if factor not in structure.heads:  # a KV cache can stay on the ranks
                sent = sent | (outputs & offer.values)
            offer.traffic += math.fsum(map(self._price, sent))
            offer.traffic = max(offer.traffic, self._latency)
        return list(offers.values())

    def of_lone_layers(self) -> Iterator[Offer]:
        """For each weight with the ops that apply it, and for each product without a weight."""
        structure = self._structure
        by_weight: defaultdict[ir.Value, dict[OpSharding, Sequence[Port]]] = defaultdict(dict)
        for layer in structure.op_shardings:
            ports = [port for port in layer.operands if port.value in self._matrices]
            if not ports or self._reworks(layer):
                continue
            largest = max((self._matrices[port.value] for port in ports), key=weight_bytes)
            by_weight[largest][layer] = ports
        for layers in by_weight.values():
            yield from self._alone(layers)
        for product in self._workload.flops:
            fused = product.rule.heads or product.rule.queries
            if not (fused or product in structure.layers or self._makes_weight(product)):
                yield from self._alone({product: product.results[:1]})

    def widens(self, layer: OpSharding) -> bool:
        """Whether a product with a weight makes more features than it sums terms for each."""
        if not layer.rule.flops or layer not in self._structure.layers:
            return False
        result, length = layer.results[0], self._workload.length
        labels = {label for port in self._structure.layers[layer] for label in port.labels}
        features = math.prod(length(layer.sizes[label]) for label in labels & result.labels)
        terms = self._workload.flops[layer] / (2 * math.prod(map(length, result.shape or ())))
        return features > terms

    def _alone(self, layers: dict[OpSharding, Sequence[Port]]) -> Iterator[Offer]:
        choices = {layer: self._free_labels(layer, ports) for layer, ports in layers.items()}
        for factor in next(iter(choices.values())):
            if any(factor not in labels for labels in choices.values()):
                continue
            offer = Offer(factor, labels={layer: own[factor] for layer, own in choices.items()})
            cut = (p.value for op, ports in layers.items() for p in ports if p.slot)
            offer.weights = self._workload.weight_share({self._matrices[value] for value in cut})
            offer.flops = self._workload.flop_share(op for op in layers if op.rule.flops)
            offer.values = {port.value for layer in layers for port in layer.ports}
            offer.gathered = offer.values - self._matrices.keys()
            offer.traffic = sum(self._price(port.value) for op in layers for port in op.results)
            yield offer

    def _free_labels(self, layer: OpSharding, ports: Sequence[Port]) -> dict[Dimension, int]:
        """What the layer makes comes first, since a gather sends half of what a sum does."""
        labels = {label for port in ports for label in port.labels}
        found: dict[Dimension, int] = {}
        for label in sorted(labels, key=lambda label: (label in layer.reduced, -label)):
            if layer.kinds[label] is Kind.FREE:
                for factor in self._dimensions.of_label(layer, label):
                    if isinstance(factor.size, int):
                        found.setdefault(factor, label)
        return found

    def _charge_for_sums(self, sharding: OpSharding, offers: dict[Dimension, Offer]) -> None:
        """Count the op's work, and what completes its results."""
        odds = self._odds[sharding.node.graph]
        for label, kind in enumerate(sharding.kinds):
            for factor in self._dimensions.of_label(sharding, label):
                if kind is Kind.WHOLE or not (offer := offers.get(factor)):
                    continue
                weights = self._structure.layers.get(sharding)
                if sharding.rule.flops and (not weights or any(label in p.labels for p in weights)):
                    offer.flops += self._workload.flop_share([sharding])
                if (label in sharding.reduced or kind is not Kind.FREE) and self._reworks(sharding):
                    del offers[factor]
                elif label in sharding.reduced:
                    partial = (port for port in sharding.results if label not in port.labels)
                    offer.charge(sum(self._price_of_sum(port.value) for port in partial), odds)
                elif kind is Kind.CROSSED:  # statistics, such as a mean and a variance
                    offer.charge(2 * self._latency, odds)

    def _charge_for_gathers(self, sharding: OpSharding, offers: dict[Dimension, Offer]) -> None:
        if not {Kind.WHOLE, Kind.RESIZED}.intersection(sharding.kinds):
            return
        for port in sharding.operands:
            for factor in self._needed_whole(sharding, port):
                if not (offer := offers.get(factor)):
                    continue
                if port.value in self._matrices:
                    del offers[factor]
                elif sharding.reason:  # it falls back, and the user hears of it
                    offer.charge(self._price(port.value), self._odds[sharding.node.graph])
                else:
                    offer.gathered.add(port.value)

    def _needed_whole(self, sharding: OpSharding, port: Port) -> Iterator[Dimension]:
        for factors, labels in zip(self._dimensions.of(port.value), port.dims, strict=False):
            for label in labels:
                if sharding.kinds[label] is Kind.RESIZED:
                    yield from factors
                elif sharding.kinds[label] is Kind.WHOLE:
                    yield from self._dimensions.of_label(sharding, label)

    def _reworks(self, sharding: OpSharding) -> bool:
        """Whether the op makes a weight, or a statistic of one. Ranks do that without talking."""
        if self._makes_weight(sharding):
            return True
        behind = self._structure.weight_behind
        constant = all(port.value in behind for port in sharding.results)
        return constant and sharding not in self._structure.layers

    def _makes_weight(self, sharding: OpSharding) -> bool:
        return any(port.value in self._matrices for port in sharding.results)

    def _price_of_sum(self, value: ir.Value) -> float:
        """A sum waits while linear ops shrink its parts, as when experts' results are mixed."""
        while len(uses := self._uses[value]) == 1 and not value.is_graph_output():
            ((sharding, port),) = uses
            if list(sharding.rule.linear) != [port.position] or len(sharding.results) != 1:
                break
            if self._price(sharding.results[0].value) > self._price(value):
                break
            value = sharding.results[0].value
        return self._price(value)

    def _price(self, value: ir.Value) -> float:
        at_hand = value.is_initializer()
        return 0 if at_hand else self._latency + self._workload.bytes(value)


def _odds_of_running(graph: ir.Graph) -> dict[ir.Graph | None, float]:
    """Each branch of an If runs half of the time."""
    odds: dict[ir.Graph | None, float] = {graph: 1}
    for node in all_nodes(graph):
        inner = list(subgraphs(node))
        odds |= {each: odds[node.graph] / len(inner) for each in inner}
    return odds
