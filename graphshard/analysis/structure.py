"""What strategies read in a graph: its weights, its products and its attention."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from graphshard.analysis.dimensions import Dimension, Dimensions, is_matrix
from graphshard.graph.facts import is_arithmetic, is_floating
from graphshard.rules.op_sharding import OpSharding, Port


def weight_bytes(value: ir.Value) -> int:
    tensor = value.const_value
    return 0 if tensor is None or tensor.dtype == ir.DataType.STRING else tensor.nbytes


@dataclass
class Usage:
    """What the graph does with one dimension. A layer has the place of its weight's first use."""

    produced_at: list[int] = field(default_factory=list)  # by a product with a weight
    contracted_at: list[int] = field(default_factory=list)
    tables: set[ir.Value] = field(default_factory=set)  # weights looked up along it
    # Weights make it and weights sum over it, be it within one fused op.
    is_width: bool = False
    # It counts the matrices of a stack that one product takes at once, such as experts.
    is_stack: bool = False

    @property
    def is_stream(self) -> bool:
        """Whether layers add to it after others have read it."""
        return self.is_width and max(self.produced_at, default=0) > self.contracted_at[0]


class Structure:
    """`typical_sizes` gives the dynamic sizes that the user expects."""

    def __init__(
        self,
        graph: ir.Graph,
        op_shardings: Sequence[OpSharding],
        dimensions: Dimensions,
        typical_sizes: Mapping[str, int] | None = None,
    ) -> None:
        self.graph, self.op_shardings, self.dimensions = graph, op_shardings, dimensions
        self.typical_sizes = typical_sizes or {}
        # For each value that depends on weights alone, the largest of them.
        self.weight_behind = {value: value for value in graph.initializers.values()}
        # The same for weights of several dimensions, even if the run picks them from a stack, as
        # it picks a token's experts or a Loop's layer.
        self.matrices = {weight: weight for weight in self.weight_behind if is_matrix(weight)}
        # The products with such a weight and the look-ups in one, with the weights' operands.
        self.layers: dict[OpSharding, list[Port]] = {}
        for sharding in op_shardings:
            self._follow_weights(sharding)

    @cached_property
    def usage(self) -> defaultdict[Dimension, Usage]:
        usage: defaultdict[Dimension, Usage] = defaultdict(Usage)
        firsts: dict[frozenset[ir.Value], int] = {}
        for place, sharding in enumerate(self.op_shardings):
            if ports := self.layers.get(sharding):
                weights = frozenset(self.matrices[port.value] for port in ports)
                self._note_usage(usage, firsts.setdefault(weights, place), sharding)
            elif sharding.rule.flops:
                self._note_usage(usage, place, sharding)
        return usage

    @cached_property
    def heads(self) -> set[Dimension]:
        """The factors along which an attention is many independent ones."""
        return {
            factor
            for sharding, labels, _ in self.attention_ops()
            for label in labels
            for factor in self.dimensions.of_label(sharding, label)
            if sharding.rule.heads or self.usage[factor].produced_at
        }

    def attention_ops(self) -> Iterator[tuple[OpSharding, set[int], set[int]]]:
        """Fused attention and products of two activations, with their head and query labels."""
        for sharding in self.op_shardings:
            if sharding.rule.heads or sharding.rule.queries:
                yield (
                    sharding,
                    sharding.numbered(sharding.rule.heads),
                    sharding.numbered(sharding.rule.queries),
                )
                continue
            activations = [
                port for port in sharding.operands if port.value not in self.weight_behind
            ]
            if sharding.rule.flops and len(activations) == 2:
                first, second = (port.labels & sharding.results[0].labels for port in activations)
                yield sharding, first & second, first - second

    def _follow_weights(self, sharding: OpSharding) -> None:
        behind, results = self.weight_behind, [port.value for port in sharding.results]
        constant = [behind[port.value] for port in sharding.operands if port.value in behind]
        varying = [p for p in sharding.operands if p.value not in behind and not _is_size(p.value)]
        if constant and not varying:
            behind |= dict.fromkeys(results, max(constant, key=weight_bytes))
        ports = [port for port in sharding.operands if port.value in self.matrices]
        if not ports or not results:
            return
        weight = max((self.matrices[port.value] for port in ports), key=weight_bytes)
        if _is_carried_unchanged(sharding):
            is_layer = False
        elif sharding.rule.flops:
            is_layer = any(port not in ports for port in varying)
        elif any(is_floating(port.value) for port in varying if port not in ports):
            return
        else:
            is_layer = _looks_up_vectors(sharding, ports[0], fixed=not varying)
        if is_layer:
            self.layers[sharding] = ports
        else:
            self.matrices |= dict.fromkeys(filter(is_matrix, results), weight)

    def _note_usage(
        self, usages: defaultdict[Dimension, Usage], place: int, sharding: OpSharding
    ) -> None:
        weights = self.layers.get(sharding, [])
        others = [p for p in sharding.operands if p not in weights]
        given = {label for p in others if p.value not in self.weight_behind for label in p.labels}
        for label in sharding.numbers.values():
            having = [port.value for port in weights if label in port.labels]
            for factor in self.dimensions.of_label(sharding, label):
                usage = usages[factor]
                if label not in sharding.reduced:
                    if sharding.rule.flops and having and label not in given:
                        usage.produced_at.append(place)
                    usage.is_stack |= any(_stacks(sharding, port, label) for port in weights)
                elif sharding.rule.flops:
                    usage.contracted_at.append(place)
                    usage.is_width |= bool(having and (usage.produced_at or label not in given))
                elif sharding.results[0].value not in self.weight_behind:
                    usage.tables.update(self.matrices[value] for value in having)


def _is_carried_unchanged(sharding: OpSharding) -> bool:
    """Whether this is a value that a Loop only hands from each trip to the next."""
    if sharding.node.op_type != "Loop" or len(sharding.results) != 2:
        return False
    value: ir.Value | None = sharding.operands[-1].value
    while value and (source := value.producer()) and source.op_type == "Identity":
        value = source.inputs[0]
    return value is sharding.results[1].value


def _stacks(product: OpSharding, weight: Port, label: int) -> bool:
    named = weight.labels.intersection(product.numbers.values())
    return bool(product.rule.flops) and weight.dims[0] == (label,) and len(named) > 2


def _looks_up_vectors(sharding: OpSharding, table: Port, *, fixed: bool) -> bool:
    """As an embedding does. With `fixed` indices, a result of fixed shape is a weight itself."""
    result = sharding.results[0]
    kept = [dim for dim in table.dims if result.labels.intersection(dim)]
    if not table.labels & sharding.reduced or len(kept) > 1 or result.labels <= table.labels:
        return False
    return not fixed or not all(isinstance(size, int) for size in result.shape or ())


def _is_size(value: ir.Value) -> bool:
    producer = value.producer()
    return producer is not None and is_arithmetic(producer)
