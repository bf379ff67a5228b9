"""Record why each value lies as it does, for `explain`. No node changes.

    w: [4, 16:x]                               w: split by the entry w=_,x
    h = MatMul (a, w)                    →     h: split, as MatMul makes it from w
    y = TopK (h)                               y: whole, as TopK needs h gathered

Constraints bring their causes. Any other split follows an operand, or else a use.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import onnx_ir as ir

from graphshard.format import stages
from graphshard.format.causes import KEY, Cause, Causes, Move, Tensor, Why
from graphshard.graph.packed import PART_OF
from graphshard.graph.publish import is_large
from graphshard.graph.torch_names import TorchNames, owner
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import BoundRules, Layouts, Original
from graphshard.plan.constraints import Constraints, caused
from graphshard.rules.op_sharding import OpSharding, Port, shardable_shape
from graphshard.sharding import ShardingSpec
from graphshard.strategies.context_parallel import AXIS as CP


class TraceCauses(Pass):
    name = "trace_causes"
    requires = GraphState.LAID_OUT

    original: Original
    bound: BoundRules
    constraints: Constraints
    layouts: Layouts

    def run(self) -> None:
        self._fallbacks = {fallback.node: fallback.reason for fallback in self.layouts.fallbacks}
        self._makers = {
            port.value: sharding
            for sharding in self.bound.op_shardings
            for port in sharding.results
        }
        self._uses: defaultdict[ir.Value, list[tuple[OpSharding, ShardingSpec]]] = defaultdict(list)
        for sharding in self.bound.op_shardings:
            for port, need in self._needs(sharding):
                self._uses[port.value].append((sharding, need))
        self._inputs = dict.fromkeys(v for v in self.graph.inputs if v.name in self.original.names)
        met = (
            port.value
            for sharding in self.bound.op_shardings
            for port in (*sharding.operands, *sharding.results)
        )
        tensors = filter(self._is_tensor, dict.fromkeys([*self._inputs, *met]))
        self._specs = {value: self._arrives(value) for value in tensors}
        self._causes: dict[ir.Value, dict[str, Cause]] = {value: {} for value in self._specs}
        self._axes = [axis for axis, size in self.mesh.items() if size > 1 and axis != stages.AXIS]
        self._constrained = {(value, split.axis) for value, split in self.constraints.causes}
        self._follow_constraints()
        for axis in self._axes:
            for value in self._specs:
                self._settle(value, axis, self._from_maker(value, axis))
            for value in reversed(self._specs):
                self._settle(value, axis, self._from_uses(value, axis))
        self._store()

    def _store(self) -> None:
        tensors = list(self._tensors())
        known = {name for tensor in tensors for name in (tensor.name, *tensor.aliases)}
        folded = [name for name in self.original.names if name and name not in known]
        self.program.model.metadata_props[KEY] = Causes(tensors, folded).to_json()

    def _is_tensor(self, value: ir.Value) -> bool:
        """As opposed to a size, or a Loop's counter."""
        return value in self._makers or value in self._inputs or value.is_initializer()

    def _needs(self, sharding: OpSharding) -> Iterator[tuple[Port, ShardingSpec]]:
        needs = self.layouts.needs
        return ((port, needs[port.slot]) for port in sharding.operands if port.slot in needs)

    def _arrives(self, value: ir.Value) -> ShardingSpec:
        constraints, spec = self.constraints, self.layouts.spec(value)
        if value in constraints.pinned and value not in constraints.at_rest:
            return constraints.of(value)
        if value in self._inputs and (uses := self._uses[value]):
            return replace(spec, splits=frozenset.intersection(*(need.splits for _, need in uses)))
        return spec

    def _settle(self, value: ir.Value, axis: str, cause: Cause | None) -> None:
        if cause:
            self._causes[value].setdefault(axis, cause)

    def _follow_constraints(self) -> None:
        constraints = self.constraints
        for value, spec in self._specs.items():
            for split in spec.ordered_splits:
                self._settle(value, split.axis, constraints.causes.get((value, split)))
                uses = self._uses[value] if value in constraints.at_rest else ()
                if any(split not in need.splits for _, need in uses):
                    self._settle(value, split.axis, _strategy(value, "weights at rest"))
            for axis in self._axes if value in constraints.pinned else ():
                self._settle(value, axis, constraints.asked.get(value))
                if axis == CP and axis not in spec.axes and (value, axis) in self._constrained:
                    what = "attention's queries, and needs its keys and values whole"
                    self._settle(value, axis, _strategy(value, what))

    def _from_maker(self, value: ir.Value, axis: str) -> Cause | None:
        if axis in self._causes[value] or (sharding := self._makers.get(value)) is None:
            return None
        spec, found = self._specs[value], []
        for port, need in self._needs(sharding):
            if (after := self._causes.get(port.value, {}).get(axis)) is None:
                continue
            given = self._specs[port.value]
            if axis in spec.axes:
                if axis in need.axes and _along(given, axis) == _along(need, axis):
                    summed = axis in spec.partial - need.partial
                    found.append((0, Why.SUMMED if summed else Why.MADE, after))
            elif axis not in given.axes:
                found.append((1, Why.MADE, after))
            elif axis not in need.axes:
                found.append((0, Why.REDUCED if axis in given.partial else Why.GATHERED, after))
            else:  # the node's local form communicates
                found.append((0, Why.REDUCED, after))
        if not found:
            return self._from_layout(value, sharding, axis) if axis in spec.axes else None
        _, why, after = min(found, key=lambda each: each[0])
        reason = self._fallbacks.get(sharding.node.name or "", "") if why is Why.GATHERED else ""
        return caused(why, value, sharding.node, reason, after)

    def _from_layout(self, value: ir.Value, sharding: OpSharding, axis: str) -> Cause | None:
        """Why a node's work is split over an axis, if the plan or a port's constraint says so."""
        constraints = self.constraints
        if sharding in constraints.layouts and axis in constraints.layouts[sharding].axes:
            return constraints.layout_cause(value, sharding)
        for port in sharding.ports:
            for split in constraints.of(port.value).splits if port.value is not value else ():
                if split.axis == axis and (after := constraints.causes.get((port.value, split))):
                    if self._makers.get(value) is not sharding:
                        return caused(_reading(port), value, sharding.node, after=after)
                    why = Why.SUMMED if axis in self._specs[value].partial else Why.MADE
                    return caused(why, value, sharding.node, after=after)
        return None

    def _from_uses(self, value: ir.Value, axis: str) -> Cause | None:
        if axis in self._causes[value]:
            return None
        if axis not in self._specs[value].axes:
            return self._whole_for_uses(value, axis)
        for sharding in (sharding for sharding, need in self._uses[value] if axis in need.axes):
            for port in sharding.ports:
                after = self._causes.get(port.value, {}).get(axis)
                if after and axis in self._specs[port.value].axes:
                    return caused(_reading(port), value, sharding.node, after=after)
            if cause := self._from_layout(value, sharding, axis):
                return cause
        return None

    def _whole_for_uses(self, value: ir.Value, axis: str) -> Cause | None:
        uses = self._uses[value]
        if splitting := [_along(need, axis) for _, need in uses if axis in need.axes]:
            odd = (sharding for sharding, need in uses if _along(need, axis) != splitting[0])
            return next((caused(Why.SHARED, value, sharding.node) for sharding in odd), None)
        if not uses or (value, axis) not in self._constrained:
            return None
        sharding = uses[0][0]
        after = next((self._causes[port.value].get(axis) for port in sharding.results), None)
        return caused(Why.NEEDED, value, sharding.node, after=after)

    def _tensors(self) -> Iterator[Tensor]:
        names, spell = TorchNames.of(self.graph), cache(str)
        # For each weight, whether it is the transpose of each of torch's parameters that it holds.
        paths: defaultdict[str, dict[str, bool]] = defaultdict(dict)
        for path, parameters in names.parameters.items():
            for parameter in parameters:
                paths[parameter.weight][path] = parameter.dims == (1, 0)
        outermost_first = sorted(names.modules, key=len)
        modules = {name: path for path in outermost_first for name in names.modules[path].members}
        for value, spec in self._specs.items():
            name, whole = value.name or "", value.meta.get(PART_OF) or value.name or ""
            own = paths[whole]
            node = self._makers[value].node if value in self._makers else None
            yield Tensor(
                name,
                self._role(value, bool(own or spec.splits)),
                spell(spec) if spec.shape or shardable_shape(value) == () else "whole",
                [split.axis for split in spec.ordered_splits],
                sorted(spec.partial),
                (node and node.name) or "",
                node.op_type if node else "",
                self._module(value, whole, list(map(owner, own)), modules),
                [alias for alias in dict.fromkeys([*own, whole]) if alias != name],
                [path for path in own if own[path]],
                self._causes[value],
                list(self._moves(value, spec)),
            )

    def _module(
        self, value: ir.Value, name: str, owners: list[str], modules: dict[str, str]
    ) -> str:
        if not owners:  # a pass names what it adds after the value that it serves
            return modules.get(name) or modules.get(name.rpartition("/")[0], "")
        # A tied weight goes with its first use.
        used_in = (
            modules.get(sharding.node.outputs[0].name or "") for sharding, _ in self._uses[value]
        )
        return next((module for module in used_in if module in owners), None) or owners[0]

    def _role(self, value: ir.Value, notable: bool) -> str:
        if value.is_initializer():
            return "weight" if notable or is_large(value) else "constant"
        if value in self._inputs:
            return "input"
        return "output" if value.graph is self.graph and value.is_graph_output() else "value"

    def _moves(self, value: ir.Value, spec: ShardingSpec) -> Iterator[Move]:
        made, maker = self.layouts.spec(value), self._makers.get(value)
        if maker and _communicates(made, spec):
            reason = f"it is made as {made}, and the plan wants it otherwise"
            yield Move(maker.node.name or "", maker.node.op_type, str(spec), reason)
        for sharding, need in self._uses[value]:
            if _communicates(spec, need):
                name = sharding.node.name or ""
                yield Move(
                    name, sharding.node.op_type, str(need), self._why_moved(value, sharding, need)
                )
        if spec.axes and value.graph is self.graph and value.is_graph_output():
            whole = ShardingSpec(spec.mesh, spec.shape)
            yield Move("", "", str(whole), "the model gives its outputs whole")

    def _why_moved(self, value: ir.Value, sharding: OpSharding, need: ShardingSpec) -> str:
        spec = self._specs[value]
        if value in self.constraints.at_rest:
            return "it rests in finer shards than it is used in"
        if spec.splits <= need.splits:
            return f"the node needs the finished {spec.reduction}"
        if fallback := self._fallbacks.get(sharding.node.name or ""):
            return fallback
        lost = {split.axis for split in spec.splits - need.splits}
        if busy := sorted(lost & self.layouts.ops[sharding].axes):
            return f"{'+'.join(busy)} splits the node's work along another dimension"
        return "its split does not suit the node's other operands or its result"


def _along(spec: ShardingSpec, axis: str) -> object:
    """Equal for two specs that one axis treats alike."""
    return axis in spec.partial, [split for split in spec.splits if split.axis == axis]


def _communicates(source: ShardingSpec, target: ShardingSpec) -> bool:
    return not (source.splits <= target.splits and source.partial <= target.partial)


def _reading(other: Port) -> Why:
    return Why.MEETS if other.slot else Why.FEEDS


def _strategy(value: ir.Value, what: str) -> Cause:
    return caused(Why.STRATEGY, value, detail=what)
