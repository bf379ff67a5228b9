"""`colwise` and `rowwise`: the dimension of a weight that its layer makes, and the one it sums."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphshard.analysis.structure import Structure
from graphshard.rules.op_sharding import OpSharding, uses_by_value

STYLES = ("colwise", "rowwise")


class Layer(NamedTuple):
    """The stored dimension that each style splits."""

    colwise: int | None
    rowwise: int | None
    table: bool


class Layers:
    """Read from the rules, so every op that multiplies by a weight or looks one up is a layer."""

    def __init__(self, structure: Structure) -> None:
        self._constant = structure.weight_behind
        self._uses = uses_by_value(structure.op_shardings)

    def of(self, weight: ir.Value, *, table: bool = False) -> Layer | None:
        """The layer that uses `weight`. Of a tied weight's layers, `table` picks the look-up."""
        layers = self._layers(weight) if weight in self._constant else ()
        return min(layers, key=lambda layer: layer.table != table, default=None)

    def _layers(self, weight: ir.Value) -> Iterator[Layer]:
        # Each form of the weight, with the stored dimension behind each of its own.
        forms: deque[tuple[ir.Value, Sequence[int | None] | None]] = deque([(weight, None)])
        seen = {weight}
        while forms:
            value, stored = forms.popleft()
            for sharding, port in self._uses[value]:
                behind = range(len(port.dims)) if stored is None else stored
                dims = list(zip(behind, map(set, port.dims), strict=True))
                for result in sharding.results[:1]:
                    if result.value not in self._constant:
                        yield from self._layer(sharding, dims)
                    elif result.value not in seen:
                        seen.add(result.value)
                        own = [
                            next((dim for dim, labels in dims if labels & set(numbers)), None)
                            for numbers in result.dims
                        ]
                        forms.append((result.value, own))

    def _layer(
        self, sharding: OpSharding, dims: Sequence[tuple[int | None, set[int]]]
    ) -> Iterator[Layer]:
        varying = [port for port in sharding.operands if port.value not in self._constant]
        given = {label for port in varying for label in port.labels}
        made = sharding.results[0].labels

        def having(*choices: set[int]) -> int | None:
            return next((dim for some in choices for dim, labels in dims if labels & some), None)

        table = not sharding.rule.flops
        consumed = (
            having(sharding.reduced - given) if table else having(sharding.reduced, given - made)
        )
        if len(dims) > 1 and (consumed is not None or not table):
            yield Layer(having(made - given, made), consumed, table)
