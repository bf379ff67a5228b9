"""Ops that keep elements in order, or only relabel or repeat dimensions."""

import math
from collections import deque
from collections.abc import Sequence

import onnx_ir as ir

from graphshard.graph.op import Op
from graphshard.rules.labels import Dim, Label, dims, trailing
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import Shape, Size, divide, product


@rule("Reshape Flatten Squeeze Unsqueeze")
def _reshape(op: Op) -> Rule:
    old, new, sizes = common_factors(op.shape(), op.result_shape())
    return Rule(
        [old],
        [new],
        sizes,
        whole=[label for label in sizes if isinstance(label, str)],
        linear=[0],
        local=lambda local: local.b.reshape(local.input(), local.result_shape()),
    )


def common_factors(old: Shape, new: Shape) -> tuple[list[Dim], list[Dim], dict[Label, Size]]:
    """Two shapes of one tensor as products of the factors that they share.

    Factors are matched from both ends. What is left in the middle gets labels of its own,
    which are strings.
    """
    sizes: dict[Label, Size] = {}
    if 0 in old or 0 in new:
        return [None] * len(old), [None] * len(new), sizes
    left = [deque((dim, size) for dim, size in enumerate(s) if size != 1) for s in (old, new)]
    found: list[list[tuple[list[Label], list[Label]]]] = [[([], []) for _ in s] for s in (old, new)]
    for end in 0, -1:
        while all(left) and (shared := _shared(left[0][end][1], left[1][end][1])):
            sizes[label := len(sizes)] = shared
            for side, labels in zip(left, found, strict=True):
                dim, size = side[end]
                labels[dim][end].append(label)
                side[end] = dim, size // shared
                if size == shared:
                    del side[end]
    for side, labels in zip(left, found, strict=True):
        for dim, size in side:
            sizes[unmatched := f"unmatched {len(sizes)}"] = size
            labels[dim][0].append(unmatched)
    old_dims, new_dims = ([(*front, *reversed(back)) for front, back in side] for side in found)
    return list(old_dims), list(new_dims), sizes


def _shared(a: Size, b: Size) -> Size | None:
    if isinstance(a, int) and isinstance(b, int):
        return common if (common := math.gcd(a, b)) > 1 else None
    return a if divide(b, a) is not None else b if divide(a, b) is not None else None


@rule("Transpose")
def _transpose(op: Op) -> Rule:
    order = op.attribute("perm") or range(op.rank())[::-1]
    return Rule([dims(op.rank())], [list(order)], linear=[0])


@rule("Expand")
def _expand(op: Op) -> Rule:
    labels = dims(len(op.result_shape()))

    def expand_own_part(local: Local) -> Sequence[ir.Value]:
        # onnxruntime takes an Expand to a constant length of 0 for one that changes nothing.
        shape, totals = local.result_shape(), op.result_shape()
        fixed = [own for own, total in zip(shape, totals, strict=True) if isinstance(total, int)]
        return local.unless_empty(product(fixed), lambda: local.same(local.input(), shape))

    return Rule([trailing(labels, op.rank())], [labels], linear=[0], local=expand_own_part)


@rule("ConstantOfShape")
def _constant_of_shape(op: Op) -> Rule:
    labels = dims(len(op.result_shape()))
    return Rule([], [labels], local=lambda local: local.same(local.result_shape()))


@rule("Range")
def _range(op: Op) -> Rule:
    """Every rank counts through the whole range, and keeps its part for free."""
    return Rule([], [None])
