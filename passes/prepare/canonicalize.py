"""Give the graph the one form that later passes expect.

    c = Constant <value = [1]> ()              y = Squeeze (x, c)        c is an initializer
    y = local.Drop (x)                   →

Afterwards: no functions, opset 18 or later, all constants are initializers of the main graph,
names are unique across subgraphs, and each subgraph output comes from an Identity of its own.
The inputs and outputs of the subgraphs of other domains' ops, such as BeamSearch, stay as they are.
"""

import onnx_ir as ir
from onnx_ir.passes import common

from graphshard.analysis.structure import weight_bytes
from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.graph.builder import Draft
from graphshard.graph.defaults import open_defaults
from graphshard.graph.facts import all_nodes, foreign_graphs, values
from graphshard.graph.op import Op, op_name
from graphshard.graph.program import remove_node
from graphshard.graph.torch_names import TorchNames
from graphshard.graph.upgrade import upgrade
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import Original
from graphshard.plan import annotations
from graphshard.rules.contrib.grouped_attention import TOTAL
from graphshard.rules.signatures import mark_unfamiliar
from graphshard.sharding.spec import COORDINATE_PREFIX

_CONSTANT_TYPES = {
    "value_int": ir.DataType.INT64,
    "value_ints": ir.DataType.INT64,
    "value_float": ir.DataType.FLOAT,
    "value_floats": ir.DataType.FLOAT,
}


class Canonicalize(Pass):
    name = "canonicalize"
    requires, ensures = GraphState.LOADED, GraphState.CANONICAL

    def run(self) -> Original:
        model = self.program.model
        names = dict.fromkeys(value.name or "" for value in values(self.graph))
        try:
            self.program.sort()
            for function in model.functions.values():
                # A function may name any opset in which its ops are the same as in the model's.
                function.opset_imports.update(model.opset_imports)
            if model.functions:
                common.InlinePass()(model)
        except (ValueError, ir.passes.PassError) as error:
            raise InputError(f"the model is not valid: {error.__cause__ or error}") from None
        if self.context.fed is not None and model.ir_version >= 4:  # before, none could be fed
            open_defaults(self.graph, self.context.fed)
        common.RemoveInitializersFromInputsPass()(model)
        self.program.reserve_names()
        self._foreign = set(foreign_graphs(self.graph))
        self._make_names_unique()
        self._lift_constants()
        self._give_outputs_producers()
        self.program.remove_unused()
        total = sum(map(weight_bytes, self.graph.initializers.values()))
        names |= dict.fromkeys(value.name or "" for value in values(self.graph))
        TorchNames.of(self.graph)  # while the exporter's nodes still stand
        model.device_configurations = ()
        model.metadata_props.pop(annotations.METADATA, None)
        upgrade(self.program)
        self._give_outputs_producers()  # of the subgraphs that came with that
        mark_unfamiliar(model)
        self._make_cache_lengths_sizes()
        model.opset_imports[ops.DOMAIN] = ops.DOMAIN_VERSION
        return Original(names, total)

    def _make_names_unique(self) -> None:
        border = {v for g in (self.graph, *self._foreign) for v in (*g.inputs, *g.outputs)}
        coordinates = {COORDINATE_PREFIX + axis for axis in self.mesh}
        if clash := coordinates.intersection(value.name for value in border):
            raise InputError(f"the name {min(clash)!r} is reserved: rename it, or the mesh axis")
        seen = coordinates | {value.name for value in border}
        for value in dict.fromkeys(values(self.graph)):
            if value not in border and value.name in seen:
                value.name = self.program.name(value.name or "value")
            seen.add(value.name)
        seen = {None, ""}
        for node in all_nodes(self.graph):
            if node.name in seen:
                node.name = self.program.name(node.name or node.op_type)
            seen.add(node.name)
            node.device_configurations = ()

    def _lift_constants(self) -> None:
        for graph in list(self.graph.subgraphs()):
            for name, value in list(graph.initializers.items()):
                self._route_outputs(graph)
                if not (value.is_graph_input() or value.is_graph_output()):
                    self.graph.register_initializer(graph.initializers.pop(name))
        for node in list(all_nodes(self.graph)):
            if (tensor := _constant_tensor(node)) is not None:
                (old,) = node.outputs
                new = self.program.initializer(old.name or "constant", tensor)
                if old.is_graph_output():
                    node.op_type = "Identity"
                    node.attributes.clear()
                    node.resize_inputs(1)
                    node.replace_input_with(0, new)
                else:
                    old.replace_all_uses_with(new)
                    remove_node(node)
                    new.name = old.name
        for value in self.graph.initializers.values():
            assert value.const_value is not None
            value.type = ir.TensorType(value.const_value.dtype)

    def _make_cache_lengths_sizes(self) -> None:
        """The length of a GroupQueryAttention's cache is one of its inputs, and may be data.

        Read back from the shape of an empty tensor, it has a symbol. A known length folds again.
        """
        lengths: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}
        for node in list(all_nodes(self.graph)):
            if op_name(node) != "com.microsoft.GroupQueryAttention" or not Op(node).has(TOTAL):
                continue
            if (key := (Op(node).input(TOTAL), node.graph)) not in lengths:
                b = Draft(self.program, node)
                total = b.Reshape(b.Cast(key[0], to=ir.DataType.INT64), [1])
                empty = b.ConstantOfShape(b.Concat(total, [0], axis=0))
                lengths[key] = b.Cast(b.Shape(empty, end=1), to=ir.DataType.INT32)
            node.replace_input_with(TOTAL, lengths[key])

    def _give_outputs_producers(self) -> None:
        for graph in list(self.graph.subgraphs()):
            self._route_outputs(graph)
        for weight in {value for value in self.graph.outputs if value.is_initializer()}:
            end = self._identity(self.graph, weight)
            name, end.name = weight.name, None
            weight.name, end.name = self.program.name(f"{name}/weight"), name
            self.graph.outputs[:] = [end if v is weight else v for v in self.graph.outputs]

    def _route_outputs(self, graph: ir.Graph) -> None:
        for at, value in enumerate(graph.outputs):
            if "end" not in value.meta and graph not in self._foreign:
                graph.outputs[at] = end = self._identity(graph, value)
                end.meta["end"] = True

    def _identity(self, graph: ir.Graph, value: ir.Value) -> ir.Value:
        name = self.program.name(f"{value.name}/end")
        end = ir.Value(name=name, type=value.type, shape=value.shape)
        graph.append(ir.node("Identity", [value], outputs=[end], name=name))
        return end


def _constant_tensor(node: ir.Node) -> ir.TensorProtocol | None:
    if node.op_identifier() != ("", "Constant", "") or len(node.attributes) != 1:
        return None
    (attribute,) = node.attributes.values()
    if attribute.name in _CONSTANT_TYPES:
        return ir.tensor(attribute.value, _CONSTANT_TYPES[attribute.name])
    return attribute.as_tensor() if attribute.name == "value" else None
