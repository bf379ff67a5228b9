"""onnxruntime's mixtures of experts, split by token, by expert or by width.

By expert, every rank knows each token's choice among all experts, and runs the fused kernel on the
tokens that chose any of its own. By width, it has a slice of each expert. Both give a partial sum.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import set_shape, shape_of
from graphshard.graph.op import Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.labels import Dim
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import Size, clamp, product, static

_OPS = "com.microsoft.MoE com.microsoft.QMoE"
_ROUTER = 1
_MIXING = 14  # a QMoE's weights for the chosen experts; later inputs are of other number formats
_ROW_UNIT = 32  # kernels repack a row that has one scale into blocks of this length
_ABSENT = 99
_UNCHOSEN = -60000.0  # a logit whose exponential is 0, and that float16 holds


class _MatrixInputs(NamedTuple):
    weights: int
    bias: int
    scales: int = _ABSENT
    zero_points: int = _ABSENT


_INPUTS = {
    "MoE": {f"fc{n + 1}": _MatrixInputs(2 + 2 * n, 3 + 2 * n) for n in range(3)},
    "QMoE": {
        f"fc{n + 1}": _MatrixInputs(2 + 3 * n, 4 + 3 * n, 3 + 3 * n, 11 + n) for n in range(3)
    },
}


@size_rule(_OPS)
def _sizes(op: Op, symbols: Symbols) -> list[Dims]:
    symbols.equate(product(op.shape()[:-1]), op.shape(_ROUTER)[0])
    return [op.shape()]


@rule(_OPS)
def _mixture_of_experts(op: Op) -> Rule:
    tokens, experts = tuple(range(op.rank() - 1)), op.shape(_ROUTER)[1]
    operands: list[list[Dim] | None] = [[*tokens, "hidden"], [tokens, None]]
    operands += [
        ["expert", *[None] * (op.rank(at) - 1)] if op.has(at) else None
        for at in range(2, min(len(op.inputs), _MIXING))
    ]
    operands += [[tokens, None]] if op.has(_MIXING) else []
    units = _width_units(op)
    rests = _label_width(op, operands) if units > 1 else []
    unusual = any(map(op.has, range(_MIXING + 1, len(op.inputs))))
    # Providers differ on whether a QMoE that is not asked to normalize does so.
    vague = op.type == "QMoE" and not op.attribute("normalize_routing_weights")
    own_routing = unusual or vague or op.has(_MIXING) or op.attribute("use_sparse_mixer")
    parameters = sum(
        _parameters(op, name) for name, at in _INPUTS[op.type].items() if op.has(at[0])
    )

    def run(local: Local) -> Sequence[ir.Value]:
        if op.has(bias := _INPUTS[op.type]["fc2"].bias):
            local.inputs[bias] = local.once(local.input(bias), "width")
        return _with_own_experts(op, local) if local.axes("expert") else local.same()

    return Rule(
        operands,
        [[*tokens, "hidden"]],
        {"width": units, "gate": 2} if rests else {},
        reduced=["expert", "width"],
        whole=["hidden", "gate", *rests, *["expert"] * bool(own_routing), *tokens * unusual],
        local=run,
        fragile=True,
        flops=2 * op.attribute("k", 1) * parameters // (experts * units),
        uncounted=["hidden", "gate", *rests],
        heads=["expert"],  # like heads, they are independent, and what `tp` prefers
    )


def _bits(op: Op, matrix: str) -> int:
    """Of a stored element, where a MoE's counts as a byte."""
    if op.type == "MoE":
        return 8
    return int(op.attribute(f"{matrix}_expert_weight_bits", op.attribute("expert_weight_bits", 4)))


def _parameters(op: Op, matrix: str) -> Size:
    """How many weights one expert has in a matrix."""
    return product(op.shape(_INPUTS[op.type][matrix].weights)[1:]) * 8 // _bits(op, matrix)


def _width(op: Op) -> Size:
    return _parameters(op, "fc2") // op.shape()[-1]


def _width_units(op: Op) -> int:
    """Into how many pieces an expert's width can be cut, each of whole blocks and bytes."""
    inputs, hidden, width = _INPUTS[op.type], op.shape()[-1], _width(op)
    up, down = op.shape(inputs["fc1"].weights), op.shape(inputs["fc2"].weights)
    # An older form has the shapes transposed, and the same bytes.
    is_plain = down[1] == hidden and up[2] * 8 == hidden * _bits(op, "fc1")
    is_fused = op.attribute("swiglu_fusion") in (1, 2)
    if not isinstance(width, int) or not is_plain or up[1] != width * (2 if is_fused else 1):
        return 1
    if op.type == "MoE":
        return width
    # CUDA's weights may be interleaved with no attribute to say so, but it takes no float32.
    prepacked = op.attribute("weights_prepacked", -1)
    is_raw = prepacked == 0 or (prepacked == -1 and op.dtype() == ir.DataType.FLOAT)
    if not is_raw or op.attribute("quant_type", "int") != "int":
        return 1
    unit: int = _ROW_UNIT
    if op.rank(inputs["fc2"].scales) == 3:
        unit = width // max(static(op.shape(inputs["fc2"].scales)[2:])[0], 1)
        if unit != op.attribute("block_size"):
            return 1
        if op.has(inputs["fc2"].zero_points):
            unit *= 8 // math.gcd(8, _bits(op, "fc2"))
    return 1 if width % unit else width // unit


def _label_width(op: Op, operands: list[list[Dim] | None]) -> list[str]:
    """Returns the labels of what each unit of the width holds in each operand."""
    rests = []
    for matrix, inputs in _INPUTS[op.type].items():
        dim = 2 if matrix == "fc2" else 1
        halves = matrix == "fc1" and op.attribute("swiglu_fusion") == 2
        for at in filter(op.has, inputs):
            if (labels := operands[at]) and dim < len(labels):
                rests.append(f"unit {at}")
                labels[dim] = (*["gate"] * halves, "width", rests[-1])
    return rests


def _with_own_experts(op: Op, local: Local) -> Sequence[ir.Value]:
    b, own, dtype = local.b, local.positions("expert"), op.dtype()
    logits, (count, _) = b.widen(local.input(_ROUTER)), local.shape(_ROUTER)
    weights = b.Gather(_routing_weights(b, op, logits), own, axis=1)
    share, zero = b.ReduceSum(weights, [1]), b.number(0, weights)
    chosen = b.where(b.Greater(weights, zero), b.Gather(logits, own, axis=1), _UNCHOSEN)
    # The first token always goes, so that the kernel never meets an empty batch.
    going = b.Or(b.Greater(b.reshape(share, [count]), zero), b.Equal(b.Range(0, count, 1), 0))
    places = b.Transpose(b.NonZero(going))
    rows = [count, local.shape()[-1]]
    x = b.GatherND(b.reshape(local.input(), rows), places)
    (y,) = local.same(
        x,
        b.cast(b.GatherND(chosen, places), op.dtype(_ROUTER)),
        k=clamp(local.size("expert"), 1, op.attribute("k", 1)),
        normalize_routing_weights=1,
    )
    set_shape(y, shape_of(x))
    y = b.ScatterND(b.full(rows, 0, share.dtype), places, b.widen(y))
    y = b.where(b.Greater(share, zero), b.Mul(y, share), 0)
    return [b.reshape(b.cast(y, dtype), local.shape())]


def _routing_weights(b: Builder, op: Op, logits: ir.Value) -> ir.Value:
    """Each token's weight for each expert: 0 for all but the k that it chooses."""
    experts = op.shape(_ROUTER)[1]
    # Of equal logits the kernel takes the last, and TopK the first.
    backwards = b.Range(experts - 1, -1, -1)
    probabilities = b.Gather(b.Softmax(logits, axis=1), backwards, axis=1)
    top, chosen = b.node("TopK", [probabilities, [op.attribute("k", 1)]], {"axis": 1}, results=2)
    if op.attribute("normalize_routing_weights"):
        top = b.Div(top, b.ReduceSum(top, [1]))
    zeros = b.Mul(probabilities, b.number(0, top))
    return b.ScatterElements(zeros, b.Sub(experts - 1, chosen), top, axis=1)
