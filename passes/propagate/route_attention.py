"""Decide how each attention crosses `cp`, where the keys are split as well as the queries.

    q, k, v: [batch, 12, seq:cp, 64]           gather:      k, v as [batch, 12, seq, 64]
    y = Attention (q, k, v)              →     all-to-all:  q, k, v as [batch, 12:cp, seq, 64]
                                               ring:        one node, whose k and v go round

Where the plan's method cannot serve, keys and values are gathered, and a warning says why.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

import onnx_ir as ir

from graphshard.analysis.attention import FoundAttention, factors_of, find_attention
from graphshard.analysis.recipe import read_recipe
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import BoundRules
from graphshard.plan.constraints import Constraints
from graphshard.rules.op_sharding import Kind, OpSharding, Port, ports_by_value, slots_of
from graphshard.rules.ops.attention_parts import VALUE
from graphshard.rules.ops.ring import TOKEN, FusedRing, Ring, RingInput, WrittenRing
from graphshard.rules.rule import Rule
from graphshard.sharding import ShardingSpec, Split
from graphshard.sharding.size import Size, evaluate, product
from graphshard.sharding.spec import make_splits
from graphshard.strategies.context_parallel import AXIS


class RouteAttention(Pass):
    name = "route_attention"
    requires = GraphState.PROPAGATED

    bound: BoundRules
    constraints: Constraints

    def run(self) -> BoundRules:
        self._replaced: dict[OpSharding, list[OpSharding]] = {}
        if self.mesh.get(AXIS, 1) == 1:
            return self.bound
        self._touching = ports_by_value(self.bound.op_shardings)
        self._makers = {
            port.value: sharding
            for sharding in self.bound.op_shardings
            for port in sharding.results
        }
        method = self.plan.cp_attention
        route = {"all-to-all": self._by_heads, "ring": self._ring}.get(method, self._gather)

        found = list(find_attention(self.bound.structure(self.graph)))
        self._shared_readers = Counter(
            sharding for attention in found for sharding in attention.readers
        )
        self._make_masks_locally(mask for attention in found for mask in attention.masks)
        refused: defaultdict[str, list[str | None]] = defaultdict(list)
        for attention in filter(self._crosses, found):
            try:
                route(attention)
            except NoRule as reason:
                refused[str(reason)].append(attention.sharding.node.name)
                self._gather(attention)

        for why, (first, *others) in refused.items():
            nodes = f"node {first!r}" + (f" and {len(others)} more" if others else "")
            self.warn(f"attention at {nodes} uses gather, not {method}: {why}")
        if not found and method != "gather":
            self.warn(f"--cp-attention {method} has no effect: no attention was found")
        if self._replaced:
            self.program.remove_unused()
        return BoundRules(self._routed(self.bound.op_shardings), self.bound.dimensions)

    def _constrained(self, sharding: OpSharding, ports: Iterable[Port]) -> Iterator[Split]:
        for port in ports:
            yield from sharding.project(port, self.constraints.of(port.value))

    def _crosses(self, attention: FoundAttention) -> bool:
        """Whether the axis splits both its queries and its keys."""
        sharding = attention.sharding
        on_queries, on_keys = (
            [split.dim for split in self._constrained(sharding, ports) if split.axis == AXIS]
            for ports in (sharding.operands[:1], sharding.operands[1:2] or sharding.operands)
        )
        split_keys = any(label not in attention.heads for label in on_keys)
        return split_keys and not attention.queries.isdisjoint(on_queries)

    def _gather(self, attention: FoundAttention) -> None:
        sharding, constraints = attention.sharding, self.constraints
        splits = [
            s
            for s in self._constrained(sharding, sharding.operands[:1])
            if s.dim in attention.queries
        ]
        if any(sharding.kinds[split.dim] is not Kind.FREE for split in splits):
            return
        constraints.layouts[sharding] = constraints.layout(sharding).merging(splits)
        if attention.scores:
            for product_op in sharding, attention.end:
                self._gather_before_repeats(product_op.operands[-1].value)
        elif not attention.keys:
            # The node needs its keys and values whole. Here that is the plan, not a fallback.
            for port in sharding.operands[1:3]:
                self._make_whole(port.value, pin=True)

    def _gather_before_repeats(self, value: ir.Value) -> None:
        """Keys and values that are repeated for each head of a group travel only once."""
        constraints, copies = self.constraints, []
        while (maker := self._makers.get(value)) and not maker.rule.flops:
            sources = [p.value for p in maker.operands if AXIS in constraints.of(p.value).axes]
            if len(sources) != 1 or value in copies:
                return
            copies.append(value)
            (value,) = sources
            if op_name(maker.node) in ("Expand", "Tile"):
                for copy in copies:
                    self._make_whole(copy)
                self._make_whole(value, pin=True)
                return

    def _make_whole(self, value: ir.Value, *, pin: bool = False) -> None:
        constraints = self.constraints
        if value in constraints.specs and value not in constraints.pinned:
            constraints.specs[value] = constraints.specs[value].without([AXIS])
            if pin:
                constraints.pinned.add(value)

    def _by_heads(self, attention: FoundAttention) -> None:
        sharding, constraints = attention.sharding, self.constraints
        layout = constraints.layout(sharding).without([AXIS])
        layout = layout.merging(
            split
            for split in self._constrained(sharding, sharding.ports)
            if split.dim in attention.heads and AXIS not in (split.axis, *split.within)
        )
        labels = sorted(label for label in attention.heads if sharding.kinds[label] is Kind.FREE)
        if attention.scores and len(sharding.results[0].dims) > 3:
            labels = [label for label in labels if label not in sharding.results[0].dims[0]]
        options = [wider for label in labels for wider in _cuts(layout, label)]
        best = min(options, key=lambda option: _share(option, labels), default=layout)
        if _share(best, labels) == _share(layout, labels):
            raise NoRule("no rank has more than one head")
        constraints.layouts[sharding] = best
        if attention.scores:
            self._follow_scores(sharding)
        result = attention.end.results[0].value
        if result not in attention.scores and not result.is_graph_output():
            constraints.pin(result, constraints.of(result))

    def _follow_scores(self, first: OpSharding) -> None:
        """Split by heads all that touches a tensor like the scores, their gradients included."""
        constraints, dimensions = self.constraints, self.bound.dimensions
        factors = factors_of(dimensions, first.results[0].value)
        waiting, seen = [first], set()
        while waiting:
            sharding = waiting.pop()
            for port in sharding.ports:
                if port.value in seen or not factors <= factors_of(dimensions, port.value):
                    continue
                seen.add(port.value)
                spec = sharding.lift(port, constraints.layouts[sharding])
                if port.value not in constraints.pinned:
                    rest = constraints.of(port.value).without([AXIS])
                    constraints.specs[port.value] = spec.merging(rest.ordered_splits)
                for other, own in self._touching[port.value]:
                    splits = other.free_splits(own, spec)
                    layout = constraints.layout(other).without([AXIS]).merging(splits)
                    if AXIS in layout.axes and constraints.layouts.get(other) != layout:
                        constraints.layouts[other] = layout
                        waiting.append(other)

    def _ring(self, attention: FoundAttention) -> None:
        ring, operands = self._read_ring(attention, self.constraints.pinned)
        self._become_ring(attention, ring.rule(), operands)

    def _read_ring(
        self, attention: FoundAttention, kept: Container[ir.Value]
    ) -> tuple[Ring, Sequence[RingInput]]:
        """Changes nothing. The `kept` values are read, even if the ring could make them."""
        node = attention.end.node
        if not attention.scores:
            if op_name(node) != "Attention":
                raise NoRule(f"{op_name(node)} has no ring form")
            return FusedRing(Op(node)), [RingInput(node, value) for value in node.inputs]
        if not self.constraints.pinned.isdisjoint(attention.scores):
            raise NoRule("the plan says how to split its scores")
        if any(self._shared_readers[sharding] > 1 for sharding in attention.readers):
            raise NoRule("its scores come from several products")
        recipe = read_recipe(attention, kept)
        return WrittenRing(recipe, Op(node).result_shape()), recipe.operands

    def _become_ring(
        self, attention: FoundAttention, rule: Rule, uses: Sequence[RingInput]
    ) -> OpSharding:
        """The node keeps its result, which other ops' ports hold. `localize` makes it standard."""
        node = attention.end.node
        node.op_type = "RingAttention"
        node.resize_inputs(len(uses))
        for at, use in enumerate(uses):
            node.replace_input_with(at, use.value)
        self._replaced[attention.end] = [ring := self._bind_ring(node, rule)]
        for port in ring.operands[VALUE + 1 :]:
            # A bias that is the same for all queries is small. Having it whole is no fallback.
            split = AXIS in self.constraints.of(port.value).axes
            if split and ring.numbers[TOKEN] not in port.labels:
                self._make_whole(port.value, pin=True)
        return ring

    def _bind_ring(self, node: ir.Node, rule: Rule) -> OpSharding:
        ring, constraints = OpSharding(node, rule, slots_of(node), node.outputs), self.constraints
        constraints.layouts[ring] = constraints.layout(ring).split(ring.numbers[TOKEN], [AXIS])
        return ring

    def _routed(self, op_shardings: Iterable[OpSharding]) -> list[OpSharding]:
        return [
            new
            for old in op_shardings
            for new in self._replaced.get(old, [old])
            if new.node.graph is not None
        ]

    def _make_masks_locally(self, masks: Iterable[ir.Value]) -> None:
        """What takes no product to make from the inputs is cheaper made whole than gathered."""
        constraints = self.constraints
        dear: set[ir.Value] = set()
        for sharding in self.bound.op_shardings:
            if sharding.rule.flops or any(port.value in dear for port in sharding.operands):
                dear.update(port.value for port in sharding.results)
        waiting, seen = [mask for mask in masks if mask not in dear], set(constraints.pinned)
        while waiting:
            if (value := waiting.pop()) in seen:
                continue
            seen.add(value)
            self._make_whole(value)
            if maker := self._makers.get(value):
                waiting += [port.value for port in maker.operands]


def _cuts(layout: ShardingSpec, label: int) -> Iterator[ShardingSpec]:
    """`layout` with the axis on each factor of a label in turn, within any axes that it has."""
    outer: Size = 1
    for size, axes in layout.factors(label):
        for split in make_splits(layout.mesh, label, [*axes, AXIS], outer, size)[-1:]:
            if wider := layout.adding(split):
                yield wider
        outer *= size


def _share(layout: ShardingSpec, labels: Iterable[int]) -> int:
    """The heads of the fullest rank, at a batch of 1."""
    shape = layout.local_shape(0)
    return evaluate(product(shape[label] for label in labels), {}, 1)
