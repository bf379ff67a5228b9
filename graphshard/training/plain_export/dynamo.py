"""Files of the dynamo exporter. Each node still says which parameters its torch call read."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from graphshard.graph.facts import all_nodes
from graphshard.graph.modes import TRAINS, trains
from graphshard.graph.op import Op
from graphshard.training.plain_export.repair import (
    FOLDED_FROM,
    KIND,
    SIGNATURE,
    Repair,
    numbers,
    sources_of,
)

_CALL, _CLASSES = "pkg.torch.onnx.fx_node", "pkg.torch.onnx.class_hierarchy"
_CALL_FORM = re.compile(
    r"%(\w+) .*?target=[\w.]*?aten\.(\w+)[\w.]*\]\(args = (.*), kwargs = ", re.S
)
_TRAINING_NORM = "_native_batch_norm_legit_functional"
_MERGED_SIZE = 1024  # the exporter merges no larger tensors
_NOTHING = ""  # the owner of a tensor that stands for an argument of None

_WEIGHT, _BIAS, _MEAN, _VARIANCE = range(4)
# Where a torch call has its weight, bias and statistics.
_ARGUMENTS = {
    **dict.fromkeys(("linear", "convolution", "conv1d", "conv2d", "conv3d"), (1, 2)),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), (1, 2)),
    **dict.fromkeys(("layer_norm", "native_layer_norm", "group_norm"), (2, 3)),
    **dict.fromkeys((_TRAINING_NORM, "_native_batch_norm_legit_no_training"), (1, 2, 3, 4)),
    "instance_norm": (1, 2, 3, 4),
    "addmm": (2, 0),
}
# Which of those each operand of a node is.
_LAYER = {1: _WEIGHT, 2: _BIAS}
_OPERANDS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "LayerNormalization"), _LAYER),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), _LAYER),
    "BatchNormalization": _LAYER | {3: _MEAN, 4: _VARIANCE},
    "MatMul": {1: _WEIGHT},
    "Mul": {1: _WEIGHT},
    "Transpose": {0: _WEIGHT},
    "Add": {1: _BIAS},
}
# Names of folded values that hold a parameter's numbers, each once: all of them, a part, or rows.
_WHOLE = {"val", "t", "transpose", "permute", "view", "reshape", "squeeze", "unsqueeze", "clone"}
_PARTS = {"val", "split", "chunk", "getitem", "select", "slice", "cat", "_to_copy", "to"}
_CONSTANTS = {"const", "zeros"}  # which the exporter lists among the sources too
_ROWS = {"embedding", "index", "expand"}


@dataclass
class _Call:
    """A call in torch's graph, and the nodes that it has become."""

    name: str
    function: str
    #: The name of each argument that has one, `_NOTHING` for None.
    arguments: list[str | None]
    mentioned: list[str]
    nodes: list[ir.Node] = field(default_factory=list)


def has_signature(graph: ir.Graph) -> bool:
    return SIGNATURE in graph.metadata_props


def repair_parameters(repair: Repair) -> None:
    classes = (node.metadata_props.get(_CLASSES, "") for node in repair.graph)
    if not any("graphshard.exporting" in each for each in classes):
        _Mender(repair).run()


class _Mender:
    def __init__(self, repair: Repair) -> None:
        self._repair, self._graph = repair, repair.graph
        signature = self._graph.metadata_props[SIGNATURE].partition("# outputs")[0]
        listed = re.findall(r"^(\w+): (\w+) target='([^']+)'", signature, re.M)
        self._paths = {argument: path for argument, _, path in listed}
        self._kinds: dict[str, str] = {path: kind for _, kind, path in listed}
        self._calls = _calls(self._graph)
        self._call_of = {node: call for call in self._calls for node in call.nodes}

    def run(self) -> None:
        read = {path for call in self._calls for path in self._read_by(call)}
        stored = {path for weight in self._weights() for path in self._held_in(weight)}
        # Unused, another name of a tied one, or lost.
        self._unseen = sorted(filter(self._is_parameter, self._kinds.keys() - read - stored))
        for weight in self._weights():
            self._part(weight)
        for call in self._calls:
            self._restore_bias(call)
            self._restore_mode(call)
        self._tie()
        for weight in self._weights():
            self._check_folded(weight)
        self._check_calls()

    def _part(self, weight: ir.Value) -> None:
        """Give a copy to each use that read another tensor in torch."""
        array = numbers(weight) if _size(weight) <= _MERGED_SIZE else None
        if array is None or not weight.uses():
            return
        owners = {use: self._owner(*use) for use in weight.uses()}
        held = self._held_in(weight)
        copies: dict[tuple[str, bool], ir.Value] = {}
        for (node, position), owner in owners.items():
            if owner is None or owner in held or (owner == _NOTHING and not held):
                continue
            function = self._call_of[node].function
            # A Linear's matrix is transposed, and a GroupNorm's vectors are reshaped.
            folded = (function, node.op_type) == ("linear", "MatMul") or (
                function == "group_norm" and node.op_type in ("Mul", "Add")
            )
            if not folded and owner in self._graph.initializers:
                copies[owner, folded] = self._graph.initializers[owner]
            if (owner, folded) not in copies:
                notes = {FOLDED_FROM: str([owner])} if folded else {}
                notes = notes or {KIND: self._kinds.get(owner, "CONSTANT_TENSOR")}
                hint = "val" if folded else owner or "constant"
                copies[owner, folded] = self._repair.add(hint, array, notes)
            node.replace_input_with(position, copies[owner, folded])
            self._repair.changed = True
        readers = {id(self._call_of.get(node)) for node, _ in owners}
        unclear = None in owners.values() and len(readers) > 1
        if unclear and self._unseen and any(map(self._is_parameter, held)):
            self._repair.note_fault(f"merged {held[0]!r} with {self._unseen[0]!r}", [weight])
        self._repair.drop_if_unused(weight)

    def _owner(self, node: ir.Node, position: int) -> str | None:
        """The parameter or buffer that an operand was, if the call tells."""
        if (call := self._call_of.get(node)) is None:
            return None
        role, places = _OPERANDS.get(node.op_type, {}).get(position), _ARGUMENTS.get(call.function)
        if places and "batch_norm" in call.function and node.op_type != "BatchNormalization":
            return None  # it is folded into this node
        if places and role is not None and role < len(places):
            if (call.function, node.op_type) == ("group_norm", "InstanceNormalization"):
                return _NOTHING
            argument = call.arguments[places[role]] if places[role] < len(call.arguments) else ""
            return _NOTHING if argument == _NOTHING else self._paths.get(argument or "")
        weight, paths = Op(node).input(position), self._read_by(call)
        if own := set(paths).intersection(self._held_in(weight)):
            return own.pop()
        rivals = {w for each in call.nodes for w in each.inputs if w and self._repair.is_weight(w)}
        alone = rivals == {weight} or {w for w in rivals if _size(w) > 1} == {weight}
        return paths[0] if len(paths) == 1 and alone else None

    def _restore_bias(self, call: _Call) -> None:
        """The exporter drops one that is all zeros."""
        for node in call.nodes if call.function in _ARGUMENTS else ():
            op, layer = Op(node), node.op_type in ("Conv", "ConvTranspose", "Gemm")
            bias = self._owner(node, 2) if layer and not op.has(2) else None
            if not bias or len(call.nodes) > 1 or (shape := op.input(1).shape) is None:
                continue
            length = shape[0 if node.op_type == "Conv" or op.attribute("transB") else 1]
            if isinstance(length, int):
                groups = op.attribute("group", 1) if node.op_type == "ConvTranspose" else 1
                zeros = np.zeros(length * groups, op.dtype(1).numpy())
                stored = self._graph.initializers.get(bias)
                node.resize_inputs(3)
                value = stored or self._repair.add(bias, zeros, {KIND: self._kinds[bias]})
                node.replace_input_with(2, value)

    def _restore_mode(self, call: _Call) -> None:
        """The exporter writes a BatchNorm that trains as one that infers, and may then fold it."""
        if call.function != _TRAINING_NORM:
            return
        norms = [node for node in call.nodes if node.op_type == "BatchNormalization"]
        for node in norms:
            if not trains(node):
                node.metadata_props[TRAINS], self._repair.changed = "1", True
        if not norms:
            layer = next(iter(self._read_by(call)), call.name).rpartition(".")[0]
            cause = f"folded away the BatchNorm {layer!r}, which was in training mode"
            self._repair.note_fault(cause, _operands(call))

    def _tie(self) -> None:
        """A small parameter is stored again for each layer that transposes it."""
        holders = defaultdict(list)
        for weight in self._weights():
            for path in filter(self._is_parameter, self._held_in(weight)):
                holders[path].append(weight)
        for path, weights in holders.items():
            first, *copies = sorted(weights, key=lambda weight: weight.name != path)
            for copy in copies:
                mine, theirs, named = numbers(copy), numbers(first), first.name == path
                if not copy.is_initializer() or self._held_in(copy) != [path]:
                    continue
                if _stem(copy.name) in _WHOLE and np.array_equal(
                    mine, theirs.T if named else theirs
                ):
                    node = self._repair.tie(copy, first, "Transpose" if named else "Identity")
                    node.metadata_props[_CALL] = copy.consumers()[0].metadata_props.get(_CALL, "")
                elif named or not {_stem(copy.name), _stem(first.name)} <= _WHOLE | _PARTS:
                    self._repair.note_fault(f"stored {path!r} twice", [first, copy])

    def _check_folded(self, weight: ir.Value) -> None:
        paths = list(filter(self._is_parameter, self._held_in(weight)))
        if not paths or weight.name in self._kinds:
            return
        steps = {
            _stem(name) for name in (weight.name, *sources_of(weight)) if name not in self._kinds
        }
        if steps & _ROWS and _stem(weight.name) in _WHOLE | _PARTS | _ROWS:
            rows = np.atleast_2d(numbers(weight))
            rows = rows.reshape(-1, rows.shape[-1])
            if len(np.unique(rows, axis=0)) == len(rows):
                return
        elif steps <= _WHOLE | _PARTS | _CONSTANTS:
            return
        self._repair.note_fault(f"folded {paths[0]!r} into {weight.name!r}", [weight])

    def _check_calls(self) -> None:
        """Each parameter that a call read must have a tensor by now, and no call may be lost."""
        stored = {path for weight in self._weights() for path in self._held_in(weight)}
        known = {call.name for call in self._calls} | self._paths.keys()
        known |= {value.name for value in (*self._graph.inputs, *self._weights())}
        known |= {name for weight in self._weights() for name in sources_of(weight)}
        for call in self._calls:
            folded = "batch_norm" in call.function
            for path in filter(self._is_parameter, () if folded else self._read_by(call)):
                if path not in stored:
                    self._repair.note_fault(f"merged or dropped {path!r}", _operands(call))
            for name in (name for name in call.mentioned if name not in known):
                self._check_lost(call, name)

    def _check_lost(self, call: _Call, name: str) -> None:
        """`call` read the result of a call that has no node."""
        for twin in self._calls_before(call):
            paths = self._read_by(twin)
            if twin.name not in call.mentioned and _stem(twin.name) == _stem(name) and paths:
                # Equal parameters on one input give equal nodes, of which one is kept.
                for path in self._unseen:
                    if path.rpartition(".")[2] == paths[0].rpartition(".")[2] or len(paths) == 1:
                        self._repair.note_fault(
                            f"merged {paths[0]!r} with {path!r}", _operands(twin)
                        )
        if _stem(name) in ("add", "sub", "mul", "div"):  # with a lone 0 or 1, it is removed
            for path in self._unseen:
                if not path.endswith(("weight", "bias", "token", "embed")):
                    self._repair.note_fault(f"dropped {path!r}", [])

    def _calls_before(self, call: _Call) -> Iterator[_Call]:
        earlier = (source for node in call.nodes for source in node.predecessors())
        return (found for node in earlier if (found := self._call_of.get(node, call)) is not call)

    def _weights(self) -> list[ir.Value]:
        return list(filter(self._repair.is_weight, self._graph.initializers.values()))

    def _held_in(self, weight: ir.Value) -> list[str]:
        return [name for name in (weight.name or "", *sources_of(weight)) if name in self._kinds]

    def _read_by(self, call: _Call) -> list[str]:
        return [self._paths[name] for name in call.mentioned if name in self._paths]

    def _is_parameter(self, path: str) -> bool:
        return self._kinds[path] == "PARAMETER"


def _calls(graph: ir.Graph) -> list[_Call]:
    found: dict[str, _Call] = {}
    for node in all_nodes(graph):
        text = node.metadata_props.get(_CALL, "")
        if text not in found and (form := _CALL_FORM.match(text)):
            mentioned = list(dict.fromkeys(re.findall(r"%(\w+)", text)[1:]))
            found[text] = _Call(form[1], form[2], _arguments(form[3]), mentioned)
        if text in found:
            found[text].nodes.append(node)
    return list(found.values())


def _arguments(text: str) -> list[str | None]:
    try:
        parsed = ast.parse(text.replace("%", ""), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return [None] * 5
    return [
        each.id if isinstance(each, ast.Name) else _NOTHING if ast.unparse(each) == "None" else None
        for each in getattr(parsed, "elts", [])
    ]


def _operands(call: _Call) -> list[ir.Value | None]:
    return [value for node in call.nodes for value in node.inputs]


def _stem(name: str | None) -> str:
    return re.sub(r"(_\d+)+$", "", name or "")


def _size(weight: ir.Value) -> int:
    return weight.const_value.size if weight.const_value else 0
