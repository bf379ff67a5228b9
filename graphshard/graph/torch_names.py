"""The paths that torch's parameters and modules had, as far as an export still tells them.

Dynamo writes each node's modules, and what each weight was folded from, into metadata. The legacy
exporter and onnxruntime's model builder spell the module in the node's name: `/h.0/mlp/fc/Gemm`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field

import onnx_ir as ir

from graphshard.graph.facts import all_nodes
from graphshard.graph.op import Op

_SCOPES = "pkg.torch.onnx.name_scopes"
_NO_SCOPE = "_empty_nn_module_stack_from_metadata_hook"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_MAX_DEPTH = 64  # of modules; anything deeper counts as part of the module at this depth
_PATH = re.compile(r"\w+(\.\w+)+")
_QUANTIZING = {"DynamicQuantizeLinear", "QuantizeLinear"}
_LOOKUPS = {"Gather", "GatherBlockQuantized"}
_MATMULS = {"MatMul", "MatMulInteger", "QLinearMatMul", "FusedMatMul", "Gemm"}
# The ops that a layer becomes, and which input is its weight.
_WEIGHT_AT = {
    **dict.fromkeys((*_MATMULS, "MatMulNBits", "Conv", "ConvInteger", "ConvTranspose"), 1),
    **dict.fromkeys(_LOOKUPS, 0),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv"), 3),
}


@dataclass(frozen=True)
class Parameter:
    """A weight as torch had it."""

    weight: str
    # For each of torch's dimensions, the stored one.
    dims: tuple[int, ...]
    # Whether its module looks rows up in it. A tied weight is a table to just one of its modules.
    table: bool = False


@dataclass
class Module:
    # What leaves the module: its results, and values that it also uses itself, such as a cache.
    results: list[str] = field(default_factory=list)
    shared: list[str] = field(default_factory=list)
    members: list[str] = field(default_factory=list)  # all that is made in it


@dataclass
class TorchNames:
    """Values go by name here, since a name outlives the rewriting of its value."""

    parameters: dict[str, list[Parameter]]
    modules: dict[str, Module]
    nodes: dict[str, list[str]]  # the results of each node

    @classmethod
    def of(cls, graph: ir.Graph) -> TorchNames:
        """The names in the graph as it was when they were first asked for."""
        if cls.__name__ not in graph.meta:
            scopes = _all_scopes(graph)
            nodes = {n.name or "": [v.name for v in n.outputs if v.name] for n in scopes}
            graph.meta[cls.__name__] = cls(_parameters(graph, scopes), _modules(scopes), nodes)
        names: TorchNames = graph.meta[cls.__name__]
        return names


def owner(path: str) -> str:
    return path.rpartition(".")[0]


def _quoted(text: str) -> list[str]:
    return [name for name in re.findall(r"'([^']*)'", text) if name]


def _scopes(node: ir.Node) -> list[str] | None:
    """The modules that a node lies in, outermost first, if it tells."""
    if _SCOPES in node.metadata_props:
        scopes = _quoted(node.metadata_props[_SCOPES])
        return None if _NO_SCOPE in scopes else scopes[:-1][:_MAX_DEPTH]
    # A quantizer names these after the value that they read, which has left its module.
    if not node.name or not node.name.startswith("/") or node.op_type in _QUANTIZING:
        return [] if node.op_type == "Identity" else None
    paths, path, last = [], "", ""
    for part in node.name.split("/")[1:-1][:_MAX_DEPTH]:
        # A member of a Sequential repeats its container: /layer1/layer1.0/conv1.
        own = part.removeprefix(f"{last}.") if last else part
        path, last = f"{path}.{own}" if path else own, part
        paths.append(path)
    return paths


def _all_scopes(graph: ir.Graph) -> dict[ir.Node, list[str]]:
    told = {node: own for node in all_nodes(graph) if (own := _scopes(node)) is not None}
    scopes = {}
    for node in all_nodes(graph):
        if node in told:
            scopes[node] = list(told[node])
        else:  # an optimizer made it: it lies where all its neighbours do
            near = [told[n] for n in (*node.predecessors(), *node.successors()) if n in told]
            scopes[node] = [m for m in (near[0] if near else ()) if all(m in n for n in near)]
    return scopes


def _parameters(graph: ir.Graph, scopes: dict[ir.Node, list[str]]) -> dict[str, list[Parameter]]:
    """Also puts each layer's node into the scope of its weight's module."""
    found: defaultdict[str, dict[str, Parameter]] = defaultdict(dict)
    for name, weight in graph.initializers.items():
        for path in _own_paths(weight):
            found[path][name] = Parameter(name, tuple(range(_rank(weight))))
    named = set(found)
    for node, modules in scopes.items():
        if (layer := _layer_weight(node)) is None:
            continue
        weight, dims = layer
        name, table, paths = weight.name or "", node.op_type in _LOOKUPS, _own_paths(weight)
        tied = len(weight.uses()) > 1
        for path in paths:
            if not tied or owner(path) in modules[-1:]:
                own = found[path][name].dims if path == name else dims
                found[path][name] = Parameter(name, own, table)
            if not tied and path.endswith(".weight") and owner(path) not in modules:
                modules.insert(0, owner(path))  # a fused BatchNorm has taken the node's scope
        alias = f"{modules[-1]}.weight" if modules else None
        shared = tied and all(path.endswith(".weight") for path in paths)
        if alias and alias not in named and (shared or not paths):
            found[alias][name] = Parameter(name, dims, table)
    return {path: list(parameters.values()) for path, parameters in found.items()}


def _own_paths(weight: ir.Value) -> list[str]:
    names = [weight.name or "", *_quoted(weight.metadata_props.get(_FOLDED_FROM, ""))]
    # The model builder and the quantizers name what they store after its op or its format.
    stored = re.compile(r"\.MatMul\.|\.weight_(quantized|Q\d)$")
    return [name for name in names if _PATH.fullmatch(name) and not stored.search(name)]


def _layer_weight(node: ir.Node) -> tuple[ir.Value, tuple[int, ...]] | None:
    """The stored weight of a layer's node, and its dimensions in the order of torch's layer."""
    op, at = Op(node), _WEIGHT_AT.get(node.op_type)
    if at is None or not op.has(at):
        return None
    value, flipped = op.input(at), op.type in _MATMULS and not op.attribute("transB")
    blocked = op.type in ("MatMulNBits", "GatherBlockQuantized")
    passing = ("Transpose", "Cast", "Identity", "DequantizeLinear", *["Reshape"] * blocked)
    while (source := value.producer()) and source.op_type in passing and source.inputs[0]:
        value = source.inputs[0]
        flipped ^= source.op_type == "Transpose"
    rank = 2 if blocked else _rank(value)
    if not value.is_initializer() or rank < 2 or (flipped and rank > 2):
        return None
    return value, (1, 0) if flipped else tuple(range(rank))


def _rank(weight: ir.Value) -> int:
    return 0 if weight.const_value is None else len(weight.const_value.shape)


def _modules(scopes: dict[ir.Node, list[str]]) -> dict[str, Module]:
    modules: defaultdict[str, Module] = defaultdict(Module)
    for node, paths in scopes.items():
        for value in node.outputs if paths else ():
            users = [scopes.get(n, []) for n in value.consumers() if n.op_type != "Shape"]
            for path in paths:
                module, inside = modules[path], [path in user for user in users]
                module.members.append(value.name or "")
                if value.is_graph_output() or not all(inside):
                    (module.shared if any(inside) else module.results).append(value.name or "")
    return dict(modules)
