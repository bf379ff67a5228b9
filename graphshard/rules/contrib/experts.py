"""onnxruntime's mixtures of experts, split by token or by expert.

Every rank knows each token's choice among all experts. It runs the fused kernel on the tokens that
chose any of its own, so the result is a partial sum.
"""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import set_shape, shape_of
from graphshard.graph.op import Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.labels import Labels
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import Size, clamp, product

_OPS = "com.microsoft.MoE com.microsoft.QMoE"
_ROUTER = 1
_MATRICES = ("fc1", "fc2", "fc3")
_LAST_BY_EXPERT = 13  # of a QMoE's inputs; later ones change the routing or the number format
_UNCHOSEN = -60000.0  # a logit whose exponential is 0, and that float16 holds


@size_rule(_OPS)
def _sizes(op: Op, symbols: Symbols) -> list[Dims]:
    symbols.equate(product(op.shape()[:-1]), op.shape(_ROUTER)[0])
    return [op.shape()]


@rule(_OPS)
def _mixture_of_experts(op: Op) -> Rule:
    tokens, experts = tuple(range(op.rank() - 1)), op.shape(_ROUTER)[1]
    by_expert: list[Labels] = [
        ["expert", *[None] * (op.rank(at) - 1)] if op.has(at) else None
        for at in range(2, min(len(op.inputs), _LAST_BY_EXPERT + 1))
    ]
    unusual = any(map(op.has, range(_LAST_BY_EXPERT + 1, len(op.inputs))))
    # Providers differ on whether a QMoE that is not asked to normalize does so.
    vague = op.type == "QMoE" and not op.attribute("normalize_routing_weights")
    whole = ["expert"] if unusual or vague or op.attribute("use_sparse_mixer") else []
    matrices = dict(zip(_MATRICES, (2, 4, 6) if op.type == "MoE" else (2, 5, 8), strict=True))
    parameters = sum(_parameters(op, at, name) for name, at in matrices.items() if op.has(at))
    return Rule(
        [[*tokens, "hidden"], [tokens, None], *by_expert],
        [[*tokens, "hidden"]],
        reduced=["expert"],
        whole=["hidden", *whole, *(tokens if unusual else ())],
        local=lambda local: _with_own_experts(op, local) if local.axes("expert") else local.same(),
        fragile=True,
        flops=2 * op.attribute("k", 1) * parameters // experts,
        uncounted=["hidden"],
        heads=["expert"],  # like heads, they are independent, and what `tp` splits first
    )


def _parameters(op: Op, at: int, name: str) -> Size:
    """How many weights one expert has in a matrix, which a QMoE packs into bytes."""
    stored = product(op.shape(at)[1:])
    bits: int = op.attribute(f"{name}_expert_weight_bits", op.attribute("expert_weight_bits", 4))
    return stored * 8 // bits if op.type == "QMoE" else stored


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
