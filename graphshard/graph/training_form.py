"""The graph that trains, stored as its difference from the graph that infers.

    h = Relu (x)                               h    = Relu (x)
    y = MatMul (h, w)                    →     mask = Less (RandomUniformLike (h), 0.9)
                                               y    = MatMul (Where (mask, h, 0), w)

The difference lies in the model's metadata, where no runtime looks. It holds the nodes that only
training has, and says which inputs of the other nodes read something else in training.
"""

import base64
import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from graphshard.errors import InputError
from graphshard.graph.marks import Role, role_of
from graphshard.graph.program import KEPT

TRAINING_FORM = "graphshard.training_form"
UNTRAINABLE = "graphshard.untrainable"  # says why no graph would train as the module does
_VERSION = 1


def store_training_form(
    model: ir.Model,
    added: onnx.GraphProto,
    rewired: Iterable[tuple[str, int, str]],
    outputs: Mapping[str, str],
) -> None:
    """All values go by name, and the inputs of `added` are values of the model.

    Each of `rewired` is a node's first result, a position among its inputs and what it reads there.
    `outputs` names the outputs in training, and the value that each is.
    """
    model.metadata_props[TRAINING_FORM] = json.dumps(
        {
            "version": _VERSION,
            "added": base64.b64encode(added.SerializeToString()).decode(),
            "rewired": list(rewired),
            "outputs": dict(outputs),
        }
    )


def restate_outputs(
    model: ir.Model, added: Iterable[ir.Node] = (), dropped: Collection[str | None] = ()
) -> None:
    """Follow a graph whose outputs have changed. The `added` nodes may read the former ones."""
    with suppress(AttributeError, LookupError, TypeError, ValueError):  # `take_form` says why
        form = json.loads(model.metadata_props[TRAINING_FORM])
        sources = {name: at for name, at in form["outputs"].items() if name not in dropped}
        results = {value.name for node in model.graph for value in node.outputs}
        form["outputs"] = {y.name: y.name for y in model.graph.outputs} | sources
        form["rewired"] = [each for each in form["rewired"] if not dropped or each[0] in results]
        form["rewired"] += [
            (node.outputs[0].name, at, sources[value.name])
            for node in added
            for at, value in enumerate(node.inputs)
            if value is not None and sources.get(value.name, value.name) != value.name
        ]
        model.metadata_props[TRAINING_FORM] = json.dumps(form)


def take_form(model: ir.Model, training: bool) -> None:
    """Make `model` the graph that trains, or leave it the one that infers."""
    stored = model.metadata_props.pop(TRAINING_FORM, None)
    if training and (reason := model.metadata_props.get(UNTRAINABLE)):
        raise InputError(f"the model would not train as its torch module does: {reason}")
    if not training or stored is None:
        return
    try:
        form = json.loads(stored)
        if form["version"] != _VERSION:
            raise InputError(
                "a later version of graphshard exported the model: upgrade to train it"
            )
        added = onnx.GraphProto.FromString(base64.b64decode(form["added"]))
        _apply(model.graph, ir.serde.deserialize_graph(added), form["rewired"], form["outputs"])
    except (AttributeError, DecodeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"the metadata {TRAINING_FORM} does not fit the graph ({type(error).__name__}: "
            f"{error}): train the model as it was exported, before other tools changed it"
        ) from None


def _apply(
    graph: ir.Graph,
    added: ir.Graph,
    rewired: Iterable[tuple[str, int, str]],
    outputs: Mapping[str, str],
) -> None:
    results = (value for node in (*graph, *added) for value in node.outputs)
    named = {value.name: value for value in (*graph.inputs, *results)}
    for name in list(added.initializers):
        graph.register_initializer(added.initializers.pop(name))
    named.update(graph.initializers)
    for value in added.inputs:
        value.replace_all_uses_with(named[value.name])
    nodes = list(added)
    added.remove(nodes)
    graph.extend(nodes)
    for node in nodes:
        if role_of(node) in (Role.UPDATE, Role.OUTGOING):
            node.meta[KEPT] = True
    for result, position, source in rewired:
        reader = named[result].producer()
        if reader is None:
            raise KeyError(result)
        reader.replace_input_with(position, named[source])
    graph.outputs.clear()
    for name, source in outputs.items():
        end = y = named[source]
        if source != name:
            if name in named:
                named[name].name = f"{name}/inference"
            end = ir.Value(name=name, type=y.type, shape=y.shape)
            graph.append(ir.node("Identity", [y], outputs=[end]))
        graph.outputs.append(end)
    graph.sort()
