"""Record in the graph that infers how the graph that trains differs from it.

Nodes of the two are paired where they are the same op. Any pairing is right, since every input that
differs is recorded: a good one only keeps the record short, and names the same in both modes.
"""

from collections import defaultdict
from collections.abc import Hashable

import onnx
import onnx_ir as ir

from graphshard.graph.facts import reads, subgraphs, values
from graphshard.graph.marks import BY_FREQUENCY, PADDING, role_of
from graphshard.graph.modes import TRAINS
from graphshard.graph.op import Op
from graphshard.graph.program import Program
from graphshard.graph.training_form import store_training_form

_SCOPES = "pkg.torch.onnx.name_scopes"


def record_difference(model: ir.Model, training: ir.Graph, weights: set[str]) -> None:
    """Both graphs have the `weights` under the same names. `training` is used up."""
    pairing = _Pairing(model, training, weights)
    for node in training:
        pairing.place(node)
    pairing.store()


class _Pairing:
    def __init__(self, model: ir.Model, training: ir.Graph, weights: set[str]) -> None:
        self._program, self._graph, self._training = Program(model), model.graph, training
        graph = model.graph
        self._output_names = {y: y.name or "" for y in training.outputs}
        # The value of `graph` for each of `training` that has one.
        self._twins = dict(zip(training.inputs, graph.inputs, strict=True))
        constants = {_contents(v): v for k, v in graph.initializers.items() if k not in weights}
        for name, value in training.initializers.items():
            twin = graph.initializers[name] if name in weights else constants.get(_contents(value))
            if twin is not None:
                self._twins[value] = twin
        self._free: defaultdict[Hashable, list[ir.Node]] = defaultdict(list)
        for node in graph:
            self._free[_signature(node)].append(node)
        self._added: list[ir.Node] = []
        self._pairs: list[tuple[ir.Node, ir.Node]] = []

    def place(self, node: ir.Node) -> None:
        free = self._free[_signature(node)]
        if not free:
            self._added.append(node)
            return
        sources = [value and self._twins.get(_undropped(value)) for value in node.inputs]
        twin = max(free, key=lambda n: sum(a is b for a, b in zip(n.inputs, sources, strict=True)))
        free.remove(twin)
        self._pairs.append((node, twin))
        self._twins.update(zip(node.outputs, twin.outputs, strict=True))
        if TRAINS in node.metadata_props:
            twin.metadata_props[TRAINS] = "1"
            twin.attributes.update(node.attributes)

    def store(self) -> None:
        self._adopt_dropout()
        for value in dict.fromkeys(values(self._training)):
            if value not in self._twins:
                value.name = self._program.name(f"training/{value.name}")
        rewired = [
            (twin.outputs[0].name or "", at, self._name(new))
            for node, twin in self._pairs
            for at, (new, old) in enumerate(zip(node.inputs, twin.inputs, strict=True))
            if new is not None and self._twins.get(new) is not old
        ]
        outputs = {self._output_names[y]: self._name(y) for y in self._training.outputs}
        same = list(outputs.items()) == [(y.name, y.name) for y in self._graph.outputs]
        if self._added or rewired or not same:
            store_training_form(self._program.model, self._added_graph(), rewired, outputs)

    def _adopt_dropout(self) -> None:
        """A Dropout that is switched off is right in both modes, so it joins the graph itself."""
        readers = dict(self._pairs)
        for node in [
            n for n in self._added if n.op_type == "Dropout" and TRAINS in n.metadata_props
        ]:
            x, *options = (Op(node).input(at) for at in range(3))
            y, *masks = node.outputs
            fixed = all(value.is_initializer() for value in options)
            if x not in self._twins or not fixed or any(mask.uses() for mask in masks):
                continue
            source = self._twins[x]
            operands = [source, *map(self._constant, options)]
            result = ir.Value(name=self._program.name(y.name or ""), type=y.type, shape=y.shape)
            name, notes = self._program.name(node.name or ""), dict(node.metadata_props)
            self._graph.append(
                ir.node("Dropout", operands, outputs=[result], name=name, metadata_props=notes)
            )
            self._added.remove(node)
            self._twins[y] = result
            for user, at in y.uses():
                if user in readers and readers[user].inputs[at] is _undropped(source):
                    readers[user].replace_input_with(at, result)
        self._graph.sort()

    def _constant(self, value: ir.Value) -> ir.Value:
        assert value.const_value is not None
        if value not in self._twins:
            self._twins[value] = self._program.initializer(value.name or "", value.const_value)
        return self._twins[value]

    def _name(self, value: ir.Value) -> str:
        return self._twins.get(value, value).name or ""

    def _added_graph(self) -> onnx.GraphProto:
        read = dict.fromkeys(value for node in self._added for value in reads(node))
        stand_ins = {
            value: ir.Value(name=self._name(value)) for value in read if value in self._twins
        }
        proto = onnx.GraphProto()
        for name in dict.fromkeys(value.name for value in stand_ins.values()):
            proto.input.add(name=name)
        for value in self._training.initializers.values():
            if value not in self._twins and value.const_value is not None and value.uses():
                proto.initializer.append(ir.serde.serialize_tensor(value.const_value))
                proto.initializer[-1].name = value.name or ""
        for value, stand_in in stand_ins.items():
            value.replace_all_uses_with(stand_in, replace_graph_outputs=True)
        for node in self._added:
            node.name = self._program.name(f"training/{node.name}")
            proto.node.append(ir.serde.serialize_node(node))
            proto.value_info.extend(ir.serde.serialize_value(v) for v in node.outputs if v.name)
        return proto


def _signature(node: ir.Node) -> Hashable:
    if any(subgraphs(node)) or role_of(node):
        return node
    # Inference ignores the momentum.
    attributes = (a for name, a in sorted(node.attributes.items()) if name != "momentum")
    notes = node.metadata_props
    return (
        node.op_identifier(),
        tuple(ir.serde.serialize_attribute(a).SerializeToString() for a in attributes),
        tuple(value is None for value in node.inputs),
        tuple((str(value.type), str(value.shape), not value.name) for value in node.outputs),
        notes.get(_SCOPES, "").rpartition(",")[0],
        notes.get(PADDING),
        notes.get(BY_FREQUENCY),
    )


def _contents(value: ir.Value) -> Hashable:
    tensor = value.const_value
    assert tensor is not None
    return tensor.dtype, tensor.shape.numpy(), tensor.tobytes()


def _undropped(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and (node.op_type == "Dropout" or role_of(node)):
        value = Op(node).input()
    return value
