"""Files of the TorchScript exporter, and others that do not say what their weights were."""

import re
from collections import defaultdict

import numpy as np
import onnx_ir as ir

from graphshard.graph.op import Op
from graphshard.training.plain_export.repair import Repair, numbers

_SAMPLE = 1 << 14
_CORNER = slice(8), slice(8)  # of a matrix; a look at it maps few pages


def part_merged(repair: Repair) -> None:
    """In the place of a weight that equals another, the exporter puts an Identity of that one."""
    aliases = [
        (Op(node).input(), node.outputs[0])
        for node in repair.graph
        if node.op_type == "Identity" and re.fullmatch(r"Identity_\d+", node.name or "")
        if repair.is_weight(Op(node).input()) and not node.outputs[0].is_graph_output()
    ]
    named = [(source, alias) for source, alias in aliases if not _is_folded(alias)]
    has_copied_layers = any(_is_varied(numbers(source)) for source, _ in named)
    for source, alias in named:
        _replace(repair, alias, repair.add("parted", numbers(source), {}))
    # A folded weight has lost its name, and is there once for each call of its layer.
    distinct = {source: [source] for source, _ in aliases}
    for source, alias in (pair for pair in aliases if _is_folded(pair[1])):
        known, varied = distinct[source], _is_varied(numbers(source))
        if same := [each for each in known if _is_same_parameter(each, alias, varied)]:
            _replace(repair, alias, same[0])
            continue
        in_one_layer = any(_layer(each) == _layer(alias) for each in known)
        known.append(own := repair.add("parted", numbers(source), {}))
        _replace(repair, alias, own)
        if in_one_layer or (varied and not has_copied_layers):
            cause = f"not recorded whether {source.name!r} and {own.name!r} are tied or just equal"
            repair.note_fault(cause, [own])


def _is_same_parameter(first: ir.Value, second: ir.Value, varied: bool) -> bool:
    biases = _bias(first), _bias(second)
    if biases[0] and biases[1] and not any(map(_is_folded, filter(None, biases))):
        # A layer that was copied would have an equal bias too.
        differ = not np.array_equal(numbers(biases[0]), numbers(biases[1]))
        return biases[0] is biases[1] or (varied and differ)
    return re.fullmatch(rf"{re.escape(_layer(first))}_\d+", _layer(second)) is not None


def _layer(weight: ir.Value) -> str:
    """The scope of the first node that reads it. A layer's later calls end in _1, _2, ..."""
    name = next((user.name or "" for user in weight.consumers() if user.op_type != "Identity"), "")
    return name.rpartition("/")[0] if "/" in name else name


def _bias(weight: ir.Value) -> ir.Value | None:
    products = (user for user in weight.consumers() if user.op_type == "MatMul")
    sums = (after for user in products for after in user.successors() if after.op_type == "Add")
    return next((x for node in sums for x in node.inputs if x and x.is_initializer()), None)


def _replace(repair: Repair, alias: ir.Value, weight: ir.Value) -> None:
    is_new, identity = not weight.uses(), alias.producer()
    assert identity is not None
    alias.replace_all_uses_with(weight)
    repair.graph.remove(identity, safe=True)
    if is_new:
        weight.name = alias.name


def _is_folded(weight: ir.Value) -> bool:
    return re.fullmatch(r"(onnx::\w+_)?\d+", weight.name or "") is not None


def _is_varied(array: np.ndarray) -> bool:
    """Zeros, ones and unit matrices are equal by chance."""
    return len(np.unique(array.flat[:_SAMPLE])) > 2


def tie_transposed(repair: Repair) -> None:
    """A tied matrix is stored again, transposed, for a MatMul that reads it."""
    matrices = [
        weight
        for weight in repair.graph.initializers.values()
        if repair.is_weight(weight) and weight.const_value and len(weight.const_value.shape) == 2
    ]
    originals = defaultdict(list)
    for weight in matrices:
        uses = {(user.op_type, position) for user, position in weight.uses()}
        if uses & {("Gather", 0), ("Gemm", 1), ("EmbedLayerNormalization", 2)}:
            originals[numbers(weight).shape, numbers(weight)[_CORNER].tobytes()].append(weight)
    for copy in matrices:
        if {(user.op_type, position) for user, position in copy.uses()} != {("MatMul", 1)}:
            continue
        array = numbers(copy).T
        alike = originals.get((array.shape, array[_CORNER].tobytes()), [])
        equal = [weight for weight in alike if np.array_equal(numbers(weight), array)]
        if equal and _is_varied(array):
            repair.tie(copy, equal[0], "Transpose")
