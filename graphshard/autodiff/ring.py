"""The backward pass of ring attention: keys and values go round again, with their gradients.

A block's probabilities are computed again, from each query's peak and total. Those are its
log-sum-exp in two parts: as one number, a row of hugely negative scores would lose its total.
A rank takes its own block last, so that each gradient's last hop brings it home.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from graphshard.autodiff.walk import pull_back
from graphshard.graph.builder import Builder
from graphshard.graph.facts import known_shape
from graphshard.rules.labels import labels_in
from graphshard.rules.local import Local
from graphshard.rules.ops.attention_parts import KEY, VALUE
from graphshard.rules.ops.ring import TOKEN, Ring, Stop
from graphshard.rules.rule import Rule
from graphshard.sharding.size import product

RING_GRADIENT = "RingAttentionGrad"


def backward_rule(ring: Ring, operands: int, wanted: Sequence[int]) -> Rule:
    """The rule of a node that gives the gradients of the `wanted` among a ring's `operands`.

    It reads those operands, and then the result, the peak, the total and the result's gradient.
    """
    forward = ring.rule(statistics=True)
    return replace(
        forward,
        operands=[*forward.operands[:operands], *forward.results, forward.results[0]],
        results=[forward.operands[at] for at in wanted],
        reduced=[label for dim in ring.column for label in labels_in(dim)],
        local=lambda local: _WayBack(ring, local, wanted).gradients(),
        flops=(forward.flops or 0) * 5 // 2,  # five products, for the forward pass's two
        heads=(),
        queries=(),
    )


class _WayBack:
    def __init__(self, ring: Ring, local: Local, wanted: Sequence[int]) -> None:
        self._ring, self._local, self._wanted = ring, local, wanted
        self._y, self._peak, self._total, self._dy = map(local.input, range(-4, 0))
        self._operands = ring.operands(local)
        self._wide = self._total.dtype

    def gradients(self) -> list[ir.Value]:
        ring, local, b = self._ring, self._local, self._local.b
        ranks, sums = local.group(TOKEN).size, dict[int, ir.Value]()
        held = own = {at: local.input(at) for at in (KEY, VALUE)}
        # onnxruntime cannot know this 0. It would else inline the If of a block whose size is
        # fixed, and then keep the forward pass's scores in place of computing them again.
        flat = b.reshape(self._dy, [product(known_shape(self._dy))])
        zero = b.ReduceSum(b.cast(b.Slice(flat, [0], [0]), self._wide), keepdims=0)
        for step in range(1, ranks + 1):
            stop = ring.stop(local, step)
            # The Identity holds a block back until its turn.
            held = own if step == ranks else {
                at: ring.pass_on(local, b.Identity(x), at, stop) for at, x in held.items()
            }  # fmt: skip
            sums |= {at: ring.pass_on(local, sums[at], at, stop) for at in own if at in sums}
            self._operands[KEY], self._operands[VALUE] = held.values()
            scores = b.number(product(known_shape(self._total)) * stop.length, zero)
            terms = b.branch(
                b.Greater(scores, zero), partial(self._terms, stop), partial(self._zeros, stop)
            )
            for at, term in zip(self._wanted, terms, strict=True):
                term = self._among_all_keys(term, stop) if at in ring.by_key else term
                sums[at] = b.Add(sums[at], term) if at in sums else term
        return [b.cast(sums[at], local.input(at).dtype) for at in self._wanted]

    def _terms(self, stop: Stop, b: Builder) -> list[ir.Value]:
        """What one block adds to each gradient."""
        ring, view = self._ring, self._ring.at(b, self._local, self._operands, stop)
        y, dy = (b.cast(ring.by_head(b, view, x), self._wide) for x in (self._y, self._dy))
        # Dividing these rows by the total spares dividing the whole block of weights.
        dy = b.where(b.Greater(self._total, b.number(0, dy)), b.Div(dy, self._total), 0)
        for at in self._wanted:  # one value may be several operands
            view.inputs[at] = b.Identity(view.input(at))
        wrt = list(map(view.input, self._wanted))

        block, first = ring.block(b, view, stop), len(b.nodes)
        scores, scoring = block.scores(b), b.nodes[first:]
        weights, first = b.Exp(b.Sub(scores, self._peak)), len(b.nodes)
        weighted, weighing = block.weigh(b, weights), b.nodes[first:]

        found = dict(pull_back(b.program, weighing, weighted, dy, [weights, *wrt]))
        centered = b.Sub(found[weights], b.ReduceSum(b.Mul(dy, y), [-1]))
        found |= pull_back(b.program, scoring, scores, b.Mul(weights, centered), wrt)
        return [b.cast(found[x], self._wide) for x in wrt]

    def _zeros(self, stop: Stop, b: Builder) -> list[ir.Value]:
        view = self._ring.at(b, self._local, self._operands, stop)
        return [b.full(view.shape(at), 0, self._wide) for at in self._wanted]

    def _among_all_keys(self, columns: ir.Value, stop: Stop) -> ir.Value:
        b, (*rows, _), keys = self._local.b, known_shape(columns), self._ring.keys
        margins = stop.start, keys - stop.start - stop.length
        before, after = (b.full([*rows, count], 0, self._wide) for count in margins)
        like = [(self._wide, (*rows, keys))]
        return b.node("Concat", [before, columns, after], {"axis": -1}, like=like)[0]
