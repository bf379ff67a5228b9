"""Put a Reshard wherever a value is needed in another form than it has.

    h: [2, 4] partial sum over x               whole = Reshard (h)
    y = Tanh (h)                         →     y = Tanh (whole)

Afterwards every use gets the spec that it needs, and the model's inputs and outputs are whole,
apart from those that are resident.
"""

import itertools
from collections import defaultdict

import onnx_ir as ir

from graphshard.format import ops
from graphshard.format.manifest import Boundary
from graphshard.graph.builder import Builder
from graphshard.graph.facts import all_nodes, shape_of, subgraphs
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import Layouts, ModelBoundaries, Original
from graphshard.plan.constraints import Constraints
from graphshard.rules.forms.steps import is_movable
from graphshard.rules.op_sharding import Slot, shardable_shape
from graphshard.sharding import ShardingSpec, reshard_cost

RESHARD = "Reshard"


class InsertReshards(Pass):
    name = "insert_reshards"
    requires, ensures = GraphState.LAID_OUT, GraphState.RESHARDED

    original: Original
    constraints: Constraints
    layouts: Layouts

    def run(self) -> ModelBoundaries:
        self._store_as_needed()
        self._owners = {g: node for node in all_nodes(self.graph) for g in subgraphs(node)}
        # The forms in which each value exists so far. Uses see only the form that it is pinned to.
        self._forms: defaultdict[ir.Value, list[ir.Value]] = defaultdict(list)
        self._read: defaultdict[ir.Value, set[ir.Value]] = defaultdict(set)
        self._names = {
            value: value.name or "" for value in (*self.layouts.specs, *self.graph.inputs)
        }
        for value in sorted(
            self.constraints.pinned - set(self.constraints.at_rest), key=lambda v: v.name or ""
        ):
            self._pin(value)
        order = {node: at for at, node in enumerate(all_nodes(self.graph))}
        for slot in sorted(self.layouts.needs, key=lambda slot: (order[slot.node], slot.position)):
            self._supply(slot, self.layouts.needs[slot])
        inputs = [self._describe_input(value) for value in self._model_inputs()]
        gathered = {value: self._gather(value) for value in dict.fromkeys(self.graph.outputs)}
        outputs = [gathered[value][1] for value in self.graph.outputs]
        self.graph.outputs[:] = [gathered[value][0] for value in self.graph.outputs]
        self.program.sort()
        return ModelBoundaries(inputs, outputs)

    def _store_as_needed(self) -> None:
        """A weight that no op can cut or join is stored once for each form that a use needs."""
        opset = self.program.model.opset_imports[""]
        uses: defaultdict[ir.Value, defaultdict[ShardingSpec, list[Slot]]]
        uses = defaultdict(lambda: defaultdict(list))
        for slot, need in self.layouts.needs.items():
            if slot.value.is_initializer() and not is_movable(slot.value.dtype, opset):
                uses[slot.value][need].append(slot)
        for weight, by_need in uses.items():
            first, *others = by_need
            if weight in self.constraints.pinned and self.constraints.of(weight) != first:
                self.warn(
                    f"{weight.name!r} is stored as its uses need it, not as planned: "
                    f"onnxruntime cannot reshard {weight.dtype} at opset {opset}"
                )
            self.constraints.pinned.discard(weight)
            self.layouts.specs[weight] = first
            for need in others:
                assert weight.const_value is not None
                copy = self.program.initializer(f"{weight.name}/copy", weight.const_value)
                self.layouts.specs[copy] = need
                for slot in by_need[need]:
                    slot.node.replace_input_with(slot.position, copy)

    def _model_inputs(self) -> list[ir.Value]:
        return [value for value in self.graph.inputs if value.name in self.original.names]

    def _pin(self, value: ir.Value) -> None:
        spec = self.constraints.of(value)
        if self.layouts.spec(value) != spec:
            assert value.graph is not None
            self._forms[value] = [pinned := self._reshard(value, value, spec, value.graph)]
            if not value.is_graph_input() and not value.is_graph_output():
                value.name, pinned.name = pinned.name, value.name

    def _supply(self, slot: Slot, need: ShardingSpec) -> None:
        value = slot.value
        form = self._form(value, need, slot.node)
        slot.node.replace_input_with(slot.position, form)
        self._read[value].add(form)
        end = slot.node.outputs[0]
        if end.is_graph_output() and end.graph is not self.graph:
            self.layouts.specs[end] = need

    def _form(self, value: ir.Value, need: ShardingSpec, user: ir.Node | None) -> ir.Value:
        """`value` as `need`, from the form in sight that is cheapest to get it from."""
        spec = self.layouts.spec
        enclosing = self._enclosing(user)
        forms = self._forms[value] = self._forms[value] or [value]
        usable = [f for f in forms if f.graph in enclosing and need.partial <= spec(f).partial]
        best = min(usable, key=lambda form: (spec(form) != need, reshard_cost(spec(form), need)))
        if spec(best) == need:
            return best
        form = self._reshard(value, best, need, self._place(best, need, user))
        if value not in self.constraints.at_rest:
            forms.append(form)
        return form

    def _place(
        self, form: ir.Value, need: ShardingSpec, user: ir.Node | None
    ) -> ir.Node | ir.Graph:
        """As far outside as can be, but communication stays in a branch that may never run."""
        around = []
        while user is not None and user.graph is not None and user.graph is not form.graph:
            around.append(user)
            user = self._owners[user.graph]
        if user is None:
            return self.graph
        nodes = [*around, user]
        if reshard_cost(self.layouts.spec(form), need):
            for inner, owner in itertools.pairwise(nodes):
                beyond = nodes[nodes.index(owner) :]
                if owner.op_type == "If" and all(n.op_type in ("If", "Loop") for n in beyond):
                    return inner
        return user

    def _enclosing(self, node: ir.Node | None) -> list[ir.Graph | None]:
        graphs: list[ir.Graph | None] = [self.graph]
        while node is not None and node.graph is not None:
            graphs.append(node.graph)
            node = self._owners.get(node.graph)
        return graphs

    def _reshard(
        self, value: ir.Value, form: ir.Value, need: ShardingSpec, place: ir.Node | ir.Graph
    ) -> ir.Value:
        name = self._names.get(value) or value.name or ""
        b = Builder(self.program, place, name)
        (result,) = b.node(RESHARD, [form], domain=ops.DOMAIN, like=[(form.dtype, shape_of(form))])
        b.nodes[-1].metadata_props[ops.CARRIES] = name
        self.layouts.specs[form], self.layouts.specs[result] = self.layouts.spec(form), need
        return result

    def _describe_input(self, value: ir.Value) -> Boundary:
        if shardable_shape(value) is None:
            return Boundary(value.name or "")
        if value in self.constraints.pinned and (forms := self._forms[value]):
            pinned = self.layouts.spec(forms[0])
            return Boundary(value.name or "", pinned, forms[0].name if pinned.splits else None)
        match list(self._read[value]):
            case [shard] if (
                self.layouts.spec(shard).splits
                and self._forms[value][-1] is shard
                and shard.graph is self.graph
            ):
                return Boundary(value.name or "", self.layouts.spec(shard), shard.name)
        return Boundary(value.name or "", self.layouts.spec(value))

    def _gather(self, value: ir.Value) -> tuple[ir.Value, Boundary]:
        name, shape = value.name or "", shardable_shape(value)
        if shape is None or value.is_graph_input():
            return value, Boundary(name)
        if name in self.context.resident:
            return value, Boundary(name, self.layouts.spec(value))
        shard = (self._forms[value] or [value])[0]
        whole = self._form(value, ShardingSpec(self.mesh, shape), None)
        if whole is not value:
            whole.name, value.name, whole.shape = (
                name,
                self.program.name(f"{name}/shard"),
                value.shape,
            )
        spec = self.layouts.spec(shard)
        if spec.partial or not spec.splits:
            return whole, Boundary(name, self.layouts.spec(whole))
        return whole, Boundary(name, spec, shard.name)
