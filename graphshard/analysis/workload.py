"""How much of a model each weight and each product is, at typical input sizes."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache

import onnx_ir as ir

from graphshard.analysis.structure import weight_bytes
from graphshard.graph.facts import element_bytes
from graphshard.rules.op_sharding import OpSharding, shardable_shape
from graphshard.sharding import Mesh
from graphshard.sharding.size import DEFAULT_SIZE, Size, evaluate, symbols

_ONE_RANK = Mesh("x=1")
_SHORTEST = 4  # what strides may leave of an input's length, if that length is typical
_LONGEST = 1 << 14


class Workload:
    def __init__(
        self, graph: ir.Graph, op_shardings: Iterable[OpSharding], given: Mapping[str, int]
    ) -> None:
        products = [sharding for sharding in op_shardings if sharding.rule.flops]
        lengths = {size for each in products for size in each.results[0].shape or ()}
        sizes = _long_enough(lengths, given)
        self.length: Callable[[Size], int] = cache(
            lambda size: max(1, evaluate(size, sizes, DEFAULT_SIZE))
        )
        self.flops = {
            each: self.length(each.flops(each.unsplit(_ONE_RANK), {"x": 0})) for each in products
        }
        self._all_flops = sum(self.flops.values())
        self.all_weights = sum(map(weight_bytes, graph.initializers.values()))

    def bytes(self, value: ir.Value) -> float:
        return math.prod(map(self.length, shardable_shape(value) or ())) * element_bytes(value)

    def weight_share(self, weights: Iterable[ir.Value]) -> float:
        return sum(map(weight_bytes, weights)) / (self.all_weights or 1)

    def flop_share(self, products: Iterable[OpSharding]) -> float:
        return sum(self.flops[each] for each in products) / (self._all_flops or 1)


def _long_enough(lengths: set[Size], given: Mapping[str, int]) -> dict[str, int]:
    """`given`, and more than the default for inputs that are downsampled, such as sound."""
    sizes, size = dict(given), DEFAULT_SIZE
    growing = [length for length in lengths if evaluate(length, given, _LONGEST) >= _SHORTEST]
    while size < _LONGEST:
        size *= 4
        short = [length for length in growing if evaluate(length, sizes, DEFAULT_SIZE) < _SHORTEST]
        sizes |= {name: size for length in short for name in symbols(length) - given.keys()}
    return sizes
