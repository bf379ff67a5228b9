"""Warnings of mesh axes that leave a rank much more than its share: of what, why, what to try."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property

import onnx_ir as ir

from graphshard.analysis.structure import Structure, weight_bytes
from graphshard.analysis.workload import Workload
from graphshard.format import stages
from graphshard.plan.constraints import Constraints
from graphshard.rules.op_sharding import Kind, OpSharding, Port, uses_by_value
from graphshard.sharding import ShardingSpec, Split
from graphshard.strategies.table import STRATEGIES

_NAMED = 3  # weights or nodes in a warning
_NEGLIGIBLE = 0.1  # beside the largest of them


def too_much(share: float, ranks: int) -> bool:
    """
    >>> too_much(0.7, 2), too_much(0.71, 2), too_much(0.5, 4), too_much(0.4, 8)
    (False, True, False, True)
    """
    return share > min(0.4 + 0.6 / ranks, 3 / ranks) + 1e-9


def stage_warnings(
    structure: Structure, stages_of: Mapping[OpSharding, Collection[int]], count: int
) -> Iterator[str]:
    workload = Workload(structure.graph, structure.op_shardings, structure.typical_sizes)
    held: list[dict[ir.Value, None]] = [{} for _ in range(count)]
    run: list[list[OpSharding]] = [[] for _ in range(count)]
    behind = structure.weight_behind
    for sharding, own in stages_of.items():
        read = (behind[port.value] for port in sharding.operands if port.value in behind)
        weights = dict.fromkeys(read)
        for stage in own:
            held[stage] |= weights
            run[stage] += [sharding] * bool(sharding.rule.flops)
    fullest, busiest = max(held, key=workload.weight_share), max(run, key=workload.flop_share)
    shares = {"weights": workload.weight_share(fullest), "flops": workload.flop_share(busiest)}
    if shares := {kind: share for kind, share in shares.items() if too_much(share, count)}:
        largest = (
            _weights(sorted(fullest, key=weight_bytes, reverse=True), workload)
            if "weights" in shares
            else _nodes(sorted(busiest, key=workload.flops.__getitem__, reverse=True), workload)
        )
        reason = (
            "a cut keeps the layers in order, and cannot part one weight, the uses of a shared "
            "one, or the inside of an If or a Loop"
        )
        advice = STRATEGIES[stages.AXIS].advice
        yield _sentence(_leaves(stages.AXIS, count, shares), largest, reason, advice)


class Shortfalls:
    """`layouts` and `specs` are as chosen. `structure` is called only if there is a warning."""

    def __init__(
        self,
        workload: Workload,
        structure: Callable[[], Structure],
        constraints: Constraints,
        layouts: Mapping[OpSharding, ShardingSpec],
        specs: Mapping[ir.Value, ShardingSpec],
    ) -> None:
        self._workload, self._find_structure = workload, structure
        self._constraints, self._layouts, self._specs = constraints, layouts, specs
        self._mesh = constraints.mesh

    def warnings(self) -> Iterator[str]:
        pinned = map(self._constraints.of, self._constraints.pinned)
        specs = {*self._layouts.values(), *self._specs.values(), *pinned}
        used = {axis for spec in specs for axis in spec.axes}
        for axis, size in self._mesh.items():
            if size == 1 or axis == stages.AXIS:
                continue
            idle = None if axis in used else f"mesh axis {axis!r} splits nothing in this model"
            if warning := (axis in STRATEGIES and self._warning(axis, idle)) or idle:
                yield warning

    @cached_property
    def _structure(self) -> Structure:
        return self._find_structure()

    def _warning(self, axis: str, idle: str | None) -> str | None:
        strategy, ranks, workload = STRATEGIES[axis], self._mesh[axis], self._workload
        flops = {
            product: workload.flop_share([product]) * self._part(self._layouts[product], axis)
            for product in workload.flops
        }
        # What the plan itself places is nothing that a strategy has missed.
        weights = {
            weight: workload.weight_share([weight]) * self._part(spec, axis)
            for weight, spec in (self._specs.items() if strategy.shares_weights else ())
            if weight.is_initializer() and weight not in self._constraints.asked and spec.shape
        }
        shares = {"weights": sum(weights.values()), "flops": sum(flops.values())}
        if not (shares := {kind: part for kind, part in shares.items() if too_much(part, ranks)}):
            return None
        if "weights" in shares:
            left = [w for w in weights if self._part(self._specs[w], axis) > 1 / ranks]
            left.sort(key=weights.__getitem__, reverse=True)
            largest, reader = _weights(left, workload), self._reader(left[0])
        else:
            busy = [op for op in flops if self._part(self._layouts[op], axis) > 1 / ranks]
            busy.sort(key=flops.__getitem__, reverse=True)
            largest = _nodes(busy, workload)
            reader = busy[0], self._structure.layers.get(busy[0], busy[0].operands)
        reason, advice = self._diagnose(axis, *reader, idle=bool(idle))
        return _sentence(idle or _leaves(axis, ranks, shares), largest, reason, advice)

    def _part(self, spec: ShardingSpec, axis: str) -> float:
        """What the fullest rank along the axis has. A dynamic size counts as dividing."""
        ranks = self._mesh[axis]
        match _split_on(spec, axis):
            case None:
                return 1
            case Split(units=int(units), within=within):
                units = math.ceil(units / self._mesh.group_size(within))
                return math.ceil(units / ranks) / units
        return 1 / ranks

    def _reader(self, weight: ir.Value) -> tuple[OpSharding | None, list[Port]]:
        """The first op in which a weight meets an activation, and the weight's operands there."""
        behind, uses = self._structure.weight_behind, uses_by_value(self._layouts)
        for value in (value for value in behind if behind[value] is weight):
            for sharding, port in uses[value]:
                if any(result.value not in behind for result in sharding.results):
                    return sharding, [port]
        return None, []

    def _diagnose(
        self, axis: str, sharding: OpSharding | None, ports: list[Port], *, idle: bool
    ) -> tuple[str, str]:
        """Why an op, or its weights, stay so large, and what to try."""
        strategy, ranks = STRATEGIES[axis], self._mesh[axis]
        if sharding is None:
            return "no layer reads it", strategy.advice
        op = sharding.node.op_type
        if sharding.reason:
            return sharding.reason, f"a rule for {op} in --rules, or {strategy.advice}"
        if split := _split_on(self._layouts[sharding], axis):
            if too_much(self._part(self._layouts[sharding], axis), ranks):
                reason = f"a dimension of {split.units} does not go evenly into {ranks} ranks"
                return reason, f"a size of {axis} that divides {split.units}"
            return f"{op} is split along a dimension that the weight lacks", strategy.advice
        if not strategy.shares_weights:
            found = f"no {strategy.splits} dimension of more than 1"
            return f"{'the model' if idle else op} has {found} that can be split", strategy.advice
        if all(sharding.kinds[label] is Kind.WHOLE for port in ports for label in port.labels):
            return f"{op} needs its weights whole", strategy.advice
        if axis in self._constraints.overridden:
            return "the plan's entries take over from the strategy", "entries for these too"
        reason = f"no split of {op} fits its neighbours and saves more than it sends"
        return reason, f"an entry such as --shard NAME=colwise, or {strategy.advice}"


def _split_on(spec: ShardingSpec, axis: str) -> Split | None:
    return next((split for split in spec.splits if split.axis == axis), None)


def _leaves(axis: str, ranks: int, shares: Mapping[str, float]) -> str:
    parts = " and ".join(f"{share:.0%} of the {kind}" for kind, share in shares.items())
    return f"{axis}={ranks} leaves {parts} on one rank, where {1 / ranks:.0%} would be even"


def _weights(weights: list[ir.Value], workload: Workload) -> str:
    parts = ((weight.name, workload.weight_share([weight])) for weight in weights[:_NAMED])
    return f"The largest weights that stay are {_listed(parts)}"


def _nodes(products: list[OpSharding], workload: Workload) -> str:
    parts = (
        (each.results[0].value.name, workload.flop_share([each])) for each in products[:_NAMED]
    )
    return f"Most work goes into {_listed(parts)}"


def _listed(parts: Iterable[tuple[str | None, float]]) -> str:
    first, *others = parts
    notable = [first, *(part for part in others if part[1] > _NEGLIGIBLE * first[1])]
    return ", ".join(f"{name!r} ({share:.0%})" for name, share in notable)


def _sentence(problem: str, largest: str, reason: str, advice: str) -> str:
    return f"{problem}. {largest}: {reason}. Try {advice}."
