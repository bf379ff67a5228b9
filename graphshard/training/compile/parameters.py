"""Which weights are trained, and why the others are not."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from graphshard.errors import InputError
from graphshard.graph.facts import is_floating, reached, reads
from graphshard.graph.marks import FROZEN, Role, role_of, updates
from graphshard.graph.op import Op, op_name
from graphshard.graph.quantized import holds_codes, is_dynamic_scale, is_quantized_operand
from graphshard.passes.results import Original
from graphshard.plan.names import Names
from graphshard.training.compile.stored import read_pieces
from graphshard.training.plain_export.repair import KIND, SIGNATURE, numbers, sources_of

_MASKED = -1e4
STATISTIC = "running statistic"

# Ops whose result is their first operand in another arrangement.
_REARRANGING = {
    *("Cast", "CastLike", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
# The operands that hold what is learnt in no usual layer, by op.
_FIXED_OPERANDS: dict[str, Collection[int]] = {
    "BatchNormalization": (3, 4),
    "RotaryEmbedding": (1, 2, 3),
    "Attention": (3,),
    "GroupQueryAttention": (7, 8),
    "Dropout": (1,),
    "Pad": (2,),
    "Resize": (1, 2),
    "Upsample": (1,),
    "Clip": (1, 2),
    "OneHot": (1, 2),
    "CastLike": (1,),
    "SoftmaxCrossEntropyLoss": (2,),
    "NegativeLogLikelihoodLoss": (2,),
    **dict.fromkeys(("Div", "Max", "Min", "Pow", "Range", "Sub"), (0, 1, 2)),
}


@dataclass(frozen=True)
class ModelWeight:
    """A weight of the model. `frozen` says why it is not trained, if it is not."""

    name: str
    shape: tuple[int, ...]
    frozen: str | None


def choose_weights(
    graph: ir.Graph,
    original: Original,
    stored: Collection[str],
    freeze: Sequence[str],
    unfreeze: Sequence[str],
    head: Collection[str] = (),
) -> list[ModelWeight]:
    """The weights that the loss reads, among the initializers that the file has `stored`.

    Those of an added `head` train, unless a pattern that spares some other weight freezes them.
    """
    candidates = (value for name, value in graph.initializers.items() if name in stored)
    updated = updates(graph)
    weights = [w for w in candidates if is_floating(w) or _is_quantized(w) or w in updated]
    names = Names(graph, original.names)
    matches = [matching("--freeze", [pattern], names, weights) for pattern in freeze]
    frozen = set[ir.Value]().union(*matches)
    singled_out = set[ir.Value]().union(*(each for each in matches if len(each) < len(weights)))
    thawed = matching("--unfreeze", unfreeze, names, weights)
    thawed |= {weight for weight in weights if weight.name in head} - singled_out
    kinds = _torch_kinds(graph)
    custom = [Op(node).input(1) for node in graph if role_of(node) == Role.OUTGOING]
    reaching, angles = _upstream([*graph.outputs, *custom]), _angles(graph)

    def why_frozen(weight: ir.Value) -> str | None:
        uses = _uses(weight)
        if weight in updated or uses & {("BatchNormalization", 3), ("BatchNormalization", 4)}:
            return STATISTIC
        if weight in frozen - thawed:
            return "on request"
        if FROZEN in weight.metadata_props and weight not in thawed:
            return "requires no gradient"
        if _is_quantized(weight) or (_is_scale(weight, uses) and weight not in thawed):
            return "quantized"
        if weight not in reaching:
            return "no effect on the loss"
        if weight in thawed:
            return None
        is_parameter = _is_torch_parameter(weight, kinds)
        if is_parameter is None:
            is_parameter = weight not in angles and _looks_learnt(weight, uses)
        return None if is_parameter else "constant"

    found = [ModelWeight(w.name or "", _shape(w), why_frozen(w)) for w in weights]
    if all(weight.frozen for weight in found):
        raise InputError(
            "no weight is left to train: --freeze less, or name a weight with --unfreeze"
        )
    return found


def matching(
    flag: str,
    patterns: Sequence[str],
    names: Names,
    weights: Collection[ir.Value],
    kind: str = "weight that the loss reads",
) -> set[ir.Value]:
    """A pattern is a NAME as in plans. A module stands for all weights in it."""
    found: set[ir.Value] = set()
    for pattern in patterns:
        try:
            matched = names.match(pattern).names
        except InputError as error:
            raise InputError(f"{flag} {error}") from None
        inside = (target for name in matched for target in names.parameters(name))
        own = {target.value for target in (*names.tensors(matched), *inside)}.intersection(weights)
        if not own:
            raise InputError(f"{flag} {pattern!r} matches no {kind}")
        if flag == "--unfreeze" and all(map(_is_quantized, own)):
            raise InputError(
                f"{flag} {pattern!r} matches only quantized weights, which cannot be trained: "
                "use --lora, or the model in floating point"
            )
        found |= own
    return found


def _torch_kinds(graph: ir.Graph) -> dict[str, str]:
    listed = re.findall(r": (\w+) target='([^']+)'", graph.metadata_props.get(SIGNATURE, ""))
    return {name: kind for kind, name in listed}


def _is_torch_parameter(weight: ir.Value, kinds: dict[str, str]) -> bool | None:
    """None unless the exporter has left word."""
    if kind := weight.metadata_props.get(KIND) or kinds.get(weight.name or ""):
        return kind == "PARAMETER"
    if kinds and (sources := sources_of(weight)):
        return any(kinds.get(source) == "PARAMETER" for source in sources)
    return None


def _looks_learnt(weight: ir.Value, uses: set[tuple[str, int]]) -> bool:
    if all(at in _FIXED_OPERANDS.get(op, ()) for op, at in uses):
        return False
    array = numbers(weight)
    if array.size <= 1:
        return array.size == 1 and _is_single_parameter(weight, uses)
    assert weight.const_value is not None
    masks = any(piece.min() <= _MASKED for piece in read_pieces(weight.const_value))
    return not (masks or _is_triangle(array.squeeze()) or _is_sinusoid(array.squeeze()))


def _is_single_parameter(weight: ir.Value, uses: set[tuple[str, int]]) -> bool:
    """A lone number is a scale or an epsilon, unless it belongs to a layer with one output."""
    layers = {"Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu"}
    added_to = {
        source.op_type
        for user in weight.consumers()
        for value in user.inputs
        if user.op_type == "Add" and value and (source := value.producer())
    }
    in_layer = any(op in layers or op.endswith("Normalization") for op, _ in uses)
    return in_layer or bool(_shape(weight) and added_to & layers)


def _is_triangle(table: NDArray[Any]) -> bool:
    square = table.ndim == 2 and len(table) == len(table.T) and table[0, 0] == table[-1, 0] == 1
    return square and np.array_equal(table, np.tri(len(table)))


def _is_sinusoid(table: NDArray[Any]) -> bool:
    """Rotary and positional tables start with the wave that turns one radian a position."""
    if table.ndim != 2 or len(table) < 3:
        return False
    first, positions = table[:8, 0].astype(float), np.arange(len(table))[:8]
    return any(np.allclose(first, wave(positions), atol=1e-2) for wave in (np.sin, np.cos))


def _angles(graph: ir.Graph) -> set[ir.Value]:
    """The vectors that reach a sine or cosine with no other weight: rotary frequencies."""
    found = set()
    for node in graph:
        if op_name(node) in ("Sin", "Cos"):
            tables = [v for v in _upstream(list(reads(node))) if _is_table(v)]
            if len(tables) == 1 and sum(size > 1 for size in _shape(tables[0])) == 1:
                found.update(tables)
    return found


def _is_table(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.size > 1


def _upstream(ends: Sequence[ir.Value]) -> set[ir.Value]:
    """The values that `ends` depend on through values that may be floating-point."""

    def operands(value: ir.Value) -> list[ir.Value]:
        source = value.producer()
        if not source or op_name(source) in ("Shape", "Size") or role_of(source) == Role.DETACH:
            return []
        return [v for v in reads(source) if not v.dtype or is_floating(v) or holds_codes(v)]

    return reached(ends, operands)


def _uses(weight: ir.Value) -> set[tuple[str, int]]:
    """The ops that read a weight or a rearrangement of it, and as which operand."""

    def follow(start: ir.Value) -> Iterator[tuple[str, int]]:
        stack = [start]
        while stack:
            for user, position in stack.pop().uses():
                if op_name(user) in _REARRANGING and not position:
                    stack += user.outputs
                else:
                    yield user.op_type, position

    return set(follow(weight))


def _is_quantized(weight: ir.Value) -> bool:
    if weight.dtype in (None, ir.DataType.BOOL, ir.DataType.STRING) or len(_shape(weight)) < 2:
        return False
    looked_up = [
        out for user in weight.consumers() if user.op_type == "Gather" for out in user.outputs
    ]
    quantized = (is_quantized_operand(*use) for v in (weight, *looked_up) for use in _uses(v))
    return ir.DataType(weight.dtype or 0).bitwidth <= 8 and any(quantized)


def _is_scale(weight: ir.Value, uses: set[tuple[str, int]]) -> bool:
    """Or a zero point. In dynamic int8, a weight's scale is multiplied by the activation's."""
    beside = (
        value for user in weight.consumers() for value in user.inputs if user.op_type == "Mul"
    )
    return any(is_quantized_operand(*use) for use in uses) or any(map(is_dynamic_scale, beside))


def _shape(weight: ir.Value) -> tuple[int, ...]:
    assert weight.const_value is not None
    return tuple(weight.const_value.shape.numpy())
