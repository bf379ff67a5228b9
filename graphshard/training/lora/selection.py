"""Which layers get an adapter, and what each is called."""

import re
from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.graph.facts import values
from graphshard.graph.torch_names import TorchNames, owner
from graphshard.plan.names import Names
from graphshard.training.lora.linear import Linear, last_projections

#: A layer is all the nodes that apply one weight for one module. They share an adapter.
LinearLayers = dict[str, list[Linear]]


def name_layers(graph: ir.Graph, linears: Sequence[Linear]) -> LinearLayers:
    """By the path of the torch module where the file tells it, and else by the weight's name."""
    torch, paths = TorchNames.of(graph), defaultdict[str | None, list[str]](list)
    for path, parameters in torch.parameters.items():
        for parameter in parameters:
            paths[parameter.weight].append(path)
    uses: defaultdict[tuple[ir.Value, bool], list[Linear]] = defaultdict(list)
    for linear in linears:
        uses[linear.weight, linear.flipped].append(linear)
    layers: LinearLayers = {}
    for (weight, _), alike in uses.items():
        # Each branch of an If may be a whole export, with names of its own.
        is_one = any(linear.node.graph is not graph for linear in alike)
        groups = defaultdict(list)
        for linear in alike:
            path = _path(torch, alike[0] if is_one else linear, paths[weight.name])
            groups[path.removesuffix(".weight")].append(linear)
        for name, group in groups.items():
            layers[f"{name}_{len(layers)}" if name in layers else name] = group
    return layers


def choose_layers(graph: ir.Graph, layers: LinearLayers, patterns: Sequence[str]) -> set[str]:
    if not layers:
        raise InputError("--lora finds no linear layer in the model: train it without")
    if patterns:
        names = Names(graph, dict.fromkeys([*(v.name or "" for v in values(graph)), *layers]))
        return {name for pattern in patterns for name in _matching(pattern, names, layers)}
    last = last_projections([linear for group in layers.values() for linear in group])
    if chosen := {name for name, group in layers.items() if not last.issuperset(group)}:
        return chosen
    raise InputError(
        "--lora leaves out the last projection, and the model has no other linear layer: "
        f"give --lora-on {next(iter(layers))!r}"
    )


def _path(torch: TorchNames, linear: Linear, paths: Sequence[str]) -> str:
    own = (
        path
        for path in paths
        if (module := torch.modules.get(owner(path))) and _result(linear) in module.members
    )
    path = next(own, paths[0] if paths else linear.weight.name or "")
    first_call = re.sub(r"_\d+(?=\.weight$)", "", path)  # the legacy exporter numbers the others
    return first_call if first_call in paths else path


def _matching(pattern: str, names: Names, layers: LinearLayers) -> list[str]:
    try:
        matched = set(names.match(pattern).names)
    except InputError as error:
        try:  # as in peft, `q_proj` stands for all modules of that name
            matched = set(names.match(f"*.{pattern.strip()}").names)
        except InputError:
            raise InputError(f"--lora-on {error}") from None
    modules = names.torch.modules
    inside = {value for name in matched & modules.keys() for value in modules[name].members}
    # A tied weight's name as a parameter stands for the layer of that module alone.
    named = {name for name in layers if not matched.isdisjoint([name, f"{name}.weight"])}
    others = matched - {f"{name}.weight" for name in named}
    weights = {target.value for target in names.tensors(others)}
    found = [
        name
        for name, group in layers.items()
        if name in named or any(each.weight in weights or _result(each) in inside for each in group)
    ]
    if not found:
        raise InputError(
            f"--lora-on {pattern!r} matches no linear layer, such as {next(iter(layers))!r}"
        )
    return found


def _result(linear: Linear) -> str | None:
    return linear.node.outputs[0].name
