"""The `fsdp` strategy: besides the batch, split weights where they rest."""

from collections.abc import Iterator

import onnx_ir as ir

from graphshard.graph.facts import element_bytes
from graphshard.graph.publish import is_large
from graphshard.plan.constraints import Constraints
from graphshard.sharding import ShardingSpec
from graphshard.sharding.size import Size, evaluate, product
from graphshard.sharding.spec import make_splits

AXIS = "fsdp"
_SLACK = 1.01


def spec_at_rest(weight: ir.Value, spec: ShardingSpec, constraints: Constraints) -> ShardingSpec:
    """`spec` with the `fsdp` axis where it leaves least on the fullest rank, if that pays."""
    replicated_on_request = weight in constraints.pinned and not spec.splits
    crosses_ranks = element_bytes(weight) >= 1
    if AXIS not in spec.mesh or replicated_on_request or not (is_large(weight) and crosses_ranks):
        return spec
    shares = {each: evaluate(product(each.local_shape(0)), {}, 0) for each in (spec, *_finer(spec))}
    # The outermost cut is gathered and scattered with no copy, which is worth a little unevenness.
    return next(each for each, share in shares.items() if share <= _SLACK * min(shares.values()))


def _finer(spec: ShardingSpec) -> Iterator[ShardingSpec]:
    for dim in range(len(spec.shape)):
        outer: Size = 1
        for factor in spec.factors(dim):
            if not factor.axes:
                yield spec.merging(make_splits(spec.mesh, dim, [AXIS], outer, factor.size))
            outer *= factor.size
