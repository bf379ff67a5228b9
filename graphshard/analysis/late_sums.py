"""Partial sums that need no collective of their own, as a later one covers them.

    h = MatMul (x, a)    partial               y = Add (MatMul (x, w), MatMul (h, b))

A product is linear in each operand, so `h` may stay partial until `y` is summed. This is how a
low-rank adapter sends nothing beside its layer, in the forward pass and in the backward pass.
"""

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from graphshard.graph.facts import is_floating
from graphshard.graph.op import op_name
from graphshard.rules.op_sharding import OpSharding, Port, uses_by_value
from graphshard.sharding import ShardingSpec

_MAX_DEPTH = 8  # ops between a sum and the one that it joins


class LateSums:
    """`made` has the values that are laid out so far, and `layout_of` guesses at the others."""

    def __init__(
        self,
        op_shardings: Sequence[OpSharding],
        made: Mapping[ir.Value, ShardingSpec],
        layout_of: Callable[[OpSharding], ShardingSpec],
    ) -> None:
        self._uses, self._made, self._layout_of = uses_by_value(op_shardings), made, layout_of
        self._makers = {port.value: each for each in op_shardings for port in each.results}
        self._carried: dict[OpSharding, tuple[Port, frozenset[str]]] = {}

    def carried(self, op: OpSharding) -> tuple[Port, frozenset[str]] | None:
        """The operand that may stay partial through `op`, and over which axes."""
        return self._carried.get(op)

    def note(self, value: ir.Value) -> None:
        """Call it for each value as it is laid out."""
        spec = self._made[value]
        if spec.reduction != "sum" or self._makers[value] in self._carried:
            return
        for axis in sorted(spec.partial):
            route: dict[OpSharding, Port] = {}
            if self._joins(value, axis, route, _MAX_DEPTH, multiplied=False):
                for op, port in route.items():
                    own, axes = self._carried.get(op, (port, frozenset[str]()))
                    if own is port:  # of two partial factors, one must be summed first
                        self._carried[op] = port, axes | {axis}

    def _joins(
        self, value: ir.Value, axis: str, route: dict[OpSharding, Port], left: int, multiplied: bool
    ) -> int | None:
        """How many partial sums `value` is added to, or None if some use needs it complete.

        A product that leaves the program, as a weight's gradient does, is summed out there.
        """
        if not left or (value.is_graph_output() and not multiplied):
            return None
        count = 0
        for op, port in self._uses[value]:
            linear = op.rule.linear if op.rule.reduction == "sum" else ()
            if multiplied and len(linear) > 1 and port.position in linear:
                terms = (other.value for other in op.operands if other is not port)
                if not any(self._is_partial(term, axis, _MAX_DEPTH) for term in terms):
                    return None
                count += 1
                continue
            multiplies = _is_product(op) and not multiplied
            passes = (
                multiplies or list(linear) == [port.position] or (multiplied and _widens_result(op))
            )
            if not passes or len(op.results) != 1 or op in route:
                return None
            if axis in self._layout_of(op).axes:
                return None
            route[op] = port
            (result,) = op.results
            found = self._joins(result.value, axis, route, left - 1, multiplied or multiplies)
            if found is None:
                return None
            count += found
        return count

    def _is_partial(self, value: ir.Value, axis: str, left: int) -> bool:
        if value in self._made:
            return axis in self._made[value].partial
        if not left or (op := self._makers.get(value)) is None:
            return False
        if any(s.axis == axis and s.dim in op.reduced for s in self._layout_of(op).splits):
            return True
        terms = [port.value for port in op.operands if port.position in op.rule.linear]
        return any(self._is_partial(term, axis, left - 1) for term in terms)


def _widens_result(op: OpSharding) -> bool:
    """As the gradient of a float16 weight is cast for its float32 master."""
    ends = all(node.outputs[0].is_graph_output() for node in op.node.successors())
    return op_name(op.node) == "Cast" and ends and all(is_floating(port.value) for port in op.ports)


def _is_product(op: OpSharding) -> bool:
    return op_name(op.node) in ("MatMul", "Gemm") and len(op.operands) == 2
