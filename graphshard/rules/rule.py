"""A rule says, as data, how the dimensions of an op's operands and results correspond."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx_ir as ir

from graphshard.graph.op import Op
from graphshard.rules.labels import Label, Labels
from graphshard.rules.local import Local
from graphshard.sharding.size import Size

LocalForm: TypeAlias = Callable[[Local], ir.Value | Sequence[ir.Value | None]]


@dataclass(frozen=True)
class Rule:
    """Dimensions with the same label are the same factor, and are split alike.

    A matrix product is `Rule(["ik", "kj"], ["ij"], reduced="k")`. A label is free, unless it is
    listed below: the op then runs on shards as it is. A dimension of size 1 broadcasts. Operands
    and results past the end of the lists are needed whole.
    """

    operands: Sequence[Labels]
    results: Sequence[Labels]
    #: The sizes of labels that never stand alone in a dimension. One a product can be left out.
    sizes: Mapping[Label, Size] = field(default_factory=dict)
    #: Splitting one of these leaves each result that lacks it partial, to be completed by...
    reduced: Collection[Label] = ()
    #: ..."sum", "max", "min" or "prod".
    reduction: str = "sum"
    #: These cannot be split.
    whole: Collection[Label] = ()
    #: Splitting these costs communication, so they are split only if an operand arrives so.
    crossed: Collection[Label] = ()
    #: Crossed labels whose length differs between tensors. Each tensor is split by elements.
    resized: Collection[Label] = ()
    #: If all these operands are partial sums, so are the results.
    linear: Collection[int] = ()
    #: What a rank runs in place of the node, when anything is split.
    local: LocalForm | None = None
    #: The node has no kernel, so `local` takes its place even when nothing is split.
    is_virtual: bool = False
    #: The kernel fails or is wrong on an empty shard, so a rank that has one skips it.
    fragile: bool = False
    #: For a product of tensors, the flops at each combination of labels; 2 for a matrix product.
    flops: Size | None = None
    #: Labels that `flops` already accounts for.
    uncounted: Collection[Label] = ()
    #: In fused attention, the labels of the heads and of the query tokens.
    heads: Collection[Label] = ()
    queries: Collection[Label] = ()


RuleFunction: TypeAlias = Callable[[Op], Rule]
RULES: dict[str, RuleFunction] = {}


def rule(names: str) -> Callable[[RuleFunction], RuleFunction]:
    """Register the rule of the ops in `names`, separated by spaces: `Relu my.domain.Scale`."""

    def register(function: RuleFunction) -> RuleFunction:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register
