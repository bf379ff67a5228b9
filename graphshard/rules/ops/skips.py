"""Skip connections, where a length meets itself after strides have shrunk and enlarged it.

`h` and `2*((h + 1)//2)` are two sizes, but one length in any run that gets past the meeting.
"""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from graphshard.graph.op import Op
from graphshard.rules.labels import Labels
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule
from graphshard.sharding.size import Size, evaluate, is_static, symbols

# Every usual stride divides these.
_ROUND_LENGTHS = (2**10 * 3**3 * 5 * 7, 2**11 * 3**3 * 5 * 7)


def across_skips(op: Op, rule: Rule) -> Rule:
    """`rule`, which labels the result's dimensions by number, with such lengths split alike."""
    shapes, result = op.shapes(), op.result_shape()
    if is_static(result):
        return rule
    skips = {}
    for dim in range(len(result)):
        back = dim - len(result)
        lengths = list(dict.fromkeys(s[back] for s in shapes if len(s) >= -back and s[back] != 1))
        if len(lengths) > 1 and dim in (rule.results[0] or ()) and _differ_by_rounding(lengths):
            skips[dim] = lengths
    if not (skips := {dim: lengths for dim, lengths in skips.items() if dim not in rule.resized}):
        return rule

    def without_broadcast(at: int, labels: Labels) -> Labels:
        pairs = zip(labels or (), op.shape(at) if labels else (), strict=True)
        return labels and [None if dim in skips and size == 1 else dim for dim, size in pairs]

    def run(local: Local) -> ir.Value | Sequence[ir.Value | None]:
        for dim in filter(local.axes, skips):
            first, *others = skips[dim]
            for other in others:
                sentence = f"{first} equals {other}, for node {op.node.name!r}"
                local.b.require(local.b.Equal([first], [other]), sentence)
        return rule.local(local) if rule.local else local.same()

    operands = [without_broadcast(at, labels) for at, labels in enumerate(rule.operands)]
    return replace(rule, operands=operands, resized=[*rule.resized, *skips], local=run)


def _differ_by_rounding(lengths: Sequence[Size]) -> bool:
    first = lengths[0]
    return (
        all(
            symbols(other) == symbols(first) and evaluate(other - first, {}, length) == 0
            for other in lengths[1:]
            for length in _ROUND_LENGTHS
        )
        and len(symbols(first)) == 1
    )
