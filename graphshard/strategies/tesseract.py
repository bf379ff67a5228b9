"""2D and 2.5D tensor parallelism. The batch takes `depth` and `row`; this places the features.

    x: [16:depth+row, 256:col]     w: [256:row, 1024:col]     y: [16:depth+row, 1024:col]

For `y = MatMul (x, w)` a rank gathers x along `col` and w along `row`, and makes its block of y.
"""

from collections.abc import Iterator, Sequence
from functools import cache

import onnx_ir as ir

from graphshard.analysis.dimensions import Dimension
from graphshard.analysis.structure import Structure, weight_bytes
from graphshard.graph.facts import is_floating
from graphshard.plan.constraints import Constraints
from graphshard.rules.op_sharding import Kind, OpSharding, Port
from graphshard.sharding import ShardingSpec, Split
from graphshard.sharding.size import product, static
from graphshard.sharding.spec import make_splits
from graphshard.strategies.tensor_parallel import VOCABULARY_SHARE

ROW, COL = "row", "col"


def seed(structure: Structure, constraints: Constraints, axes: Sequence[str]) -> None:
    _Tesseract(structure, constraints).seed()


def _best_heads(structure: Structure, ranks: int) -> Iterator[Dimension]:
    """For each attention, the factor of its heads that takes most weights off the fullest rank."""

    @cache
    def saving(factor: Dimension) -> float:
        assert isinstance(factor.size, int)
        return sum(map(weight_bytes, factor.holders)) * (1 - -(-factor.size // ranks) / factor.size)

    for sharding, labels, _ in structure.attention_ops():
        factors = [
            factor
            for label in sorted(labels)
            for factor in structure.dimensions.of_label(sharding, label)
            if factor in structure.heads and isinstance(factor.size, int)
            if not (factor.whole or factor.resized or factor.repeated)
        ]
        if factors:
            yield max(factors, key=saving)


class _Tesseract:
    def __init__(self, structure: Structure, constraints: Constraints) -> None:
        self._structure, self._constraints = structure, constraints
        self._dimensions, self._mesh = structure.dimensions, constraints.mesh
        self._heads = dict.fromkeys(_best_heads(structure, self._mesh[COL]))
        # The factors that `col` splits in activations, and the one that it splits in each weight.
        self._features = dict(self._heads)
        self._columns: dict[ir.Value, Dimension] = {}

    def seed(self) -> None:
        uses = list(self._weight_uses())
        # Tables first: a projection that is tied to one takes it as it lies.
        for sharding, port, weight in sorted(uses, key=lambda use: bool(use[0].rule.flops)):
            self._place(sharding, port, weight)
        for factor in self._features:
            self._seed_feature(factor)
        weights = self._structure.graph.initializers.values()
        for weight in weights:
            self._store(weight)
        large = VOCABULARY_SHARE * sum(map(weight_bytes, weights))
        for sharding, port, weight in uses:
            if not sharding.rule.flops and port.value is weight and weight_bytes(weight) > large:
                self._look_up_in_place(sharding, port)
        for value in self._structure.graph.inputs:
            if is_floating(value) and COL in self._constraints.of(value).axes:
                self._constraints.pinned.add(value)

    def _weight_uses(self) -> Iterator[tuple[OpSharding, Port, ir.Value]]:
        """Each product with a weight and each look-up in one, with the weight's operand."""
        behind = self._structure.weight_behind
        for sharding in self._structure.op_shardings:
            ports = [p for p in sharding.operands if p.value in behind and len(p.dims) > 1]
            ports = [port for port in ports if port.labels & sharding.reduced]
            if ports and sharding.results[0].value not in behind:
                port = max(ports, key=lambda port: weight_bytes(behind[port.value]))
                yield sharding, port, behind[port.value]

    def _place(self, sharding: OpSharding, port: Port, weight: ir.Value) -> None:
        """Put `col` on the features that the weight makes, and on those that it takes."""
        others = (p for p in sharding.operands if p.value not in self._structure.weight_behind)
        made = (port.labels & sharding.results[0].labels).difference(*(p.labels for p in others))
        made_factor = self._feature(sharding, made)
        taken = (
            self._feature(sharding, port.labels & sharding.reduced) if sharding.rule.flops else None
        )
        self._features |= dict.fromkeys(filter(None, [made_factor, taken]))
        if (factor := self._columns.get(weight) or made_factor) is None:
            return
        for label in sorted(port.labels, key=lambda label: (label not in made, label)):
            factors = self._dimensions.of_label(sharding, label)
            if factor in factors and sharding.kinds[label] in (Kind.FREE, Kind.CROSSED):
                layout = self._force(sharding, self._splits(label, factors, factor))
                self._constrain(port.value, sharding.lift(port, layout).ordered_splits)
                if self._columns.setdefault(weight, factor) is factor:
                    self._constrain_factor(weight, factor)
                return

    def _feature(self, sharding: OpSharding, labels: set[int]) -> Dimension | None:
        """The factor of these labels that suits `col` best: heads, or else the outermost."""
        factors = [
            f for label in sorted(labels) for f in self._dimensions.of_label(sharding, label)
        ]
        return min(
            factors,
            key=lambda f: (f not in self._heads, f not in self._features, f.whole, f.crossed),
            default=None,
        )

    def _seed_feature(self, factor: Dimension) -> None:
        behind = self._structure.weight_behind
        for value in factor.holders:
            if behind.get(value) not in self._columns:
                self._constrain_factor(value, factor)

    def _store(self, weight: ir.Value) -> None:
        """Keep a matrix split by `row` too, along its longest other dimension."""
        spec = self._constraints.of(weight)
        split = {s.dim for s in spec.splits}
        free = [dim for dim, size in enumerate(spec.shape) if dim not in split and size != 1]
        if COL in spec.axes and ROW not in spec.axes and ROW in self._mesh and free:
            dim = max(free, key=static(spec.shape).__getitem__)
            self._constraints.at_rest[weight] = spec.split(dim, [ROW])

    def _look_up_in_place(self, sharding: OpSharding, port: Port) -> None:
        """Each rank looks up its own rows of a large table, so only the results travel."""
        if stored := self._constraints.at_rest.get(port.value):
            self._force(sharding, sharding.allowed_splits(port, stored))

    def _splits(self, dim: int, factors: list[Dimension], factor: Dimension) -> list[Split]:
        outer = product(other.size for other in factors[: factors.index(factor)])
        return make_splits(self._mesh, dim, [COL], outer, factor.size)

    def _force(self, sharding: OpSharding, splits: Sequence[Split]) -> ShardingSpec:
        layout = self._constraints.layouts[sharding] = self._constraints.layout(sharding).merging(
            splits
        )
        return layout

    def _constrain_factor(self, value: ir.Value, factor: Dimension) -> None:
        for dim in factor.holders.get(value, [])[-1:]:
            self._constrain(value, self._splits(dim, self._dimensions.of(value)[dim], factor))

    def _constrain(self, value: ir.Value, splits: Sequence[Split]) -> None:
        self._constraints.specs[value] = self._constraints.of(value).merging(splits)
