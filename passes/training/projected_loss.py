"""A projection, its cross-entropy and their gradients as one op, a piece of the classes at a time.

A first round over the pieces finds each row's softmax statistics. A second computes each piece's
logits again, and its part of the gradients. A rank whose logits are few keeps them instead.

No two nodes may be equal: onnxruntime would keep the later one, and pieces would wait for it.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

import onnx_ir as ir

from graphshard.analysis.projection import Projection
from graphshard.autodiff.backward import BackwardBuilder
from graphshard.autodiff.rules.quantization import dequantized
from graphshard.format import ops
from graphshard.graph.builder import Builder
from graphshard.graph.facts import known_shape
from graphshard.graph.op import Op
from graphshard.passes.training.add_loss import IGNORED_LABEL
from graphshard.rules.collectives import AxisGroup
from graphshard.rules.forms.shard_index import own_index
from graphshard.rules.labels import Labels, dims
from graphshard.rules.local import Local
from graphshard.rules.rule import Rule
from graphshard.sharding.size import Size, product, with_length

# The operands. A quantized weight is followed by its scales and zero points.
HIDDEN, LABELS, SCALE, BIAS, WEIGHT = range(5)
# The results are the loss's sum, and then the gradients of the hidden states, weight and bias.
_BY_WEIGHT = 2
CLASS, FEATURE = "class", "feature"
_OF_A_CLASS = "bytes", "scales", "zero points"  # their labels, where they are stored flat
PIECES = 16
KEPT_LOGITS = 1 << 24
_LEAST_BIAS = -1e30  # a piece whose classes are all barred by -inf would have no softmax


def projected_loss_rule(op: Op, projection: Projection, smoothing: float) -> Rule:
    rows = dims(op.rank(HIDDEN) - 1)
    hidden, weight = [*rows, FEATURE], [CLASS, FEATURE] if projection.by_class else [FEATURE, CLASS]
    stored: list[Labels] = [weight]
    if projection.is_quantized:
        ranks = (op.rank(at) for at in range(WEIGHT, len(op.inputs)))
        stored = [
            [CLASS, *[None] * (rank - 1)] if rank > 1 else [(CLASS, label)]
            for rank, label in zip(ranks, _OF_A_CLASS, strict=False)
        ]
    products = 1 + op.has_result(1) + op.has_result(2)
    return Rule(
        [hidden, rows, [], [CLASS], *stored],
        [[], hidden, weight, [CLASS]],
        reduced=[*range(len(rows)), CLASS],
        crossed=[CLASS],
        whole=[FEATURE, *_OF_A_CLASS],
        uncounted=_OF_A_CLASS,
        local=lambda local: _ProjectedLoss(op, local, projection, smoothing).build(),
        is_virtual=True,
        flops=2 * products,
    )


class _Span(NamedTuple):
    """Some of a rank's classes. `place` is where each row's label is among them, or else 0."""

    start: Size
    stop: Size
    has_label: ir.Value
    place: ir.Value


class _Piece(NamedTuple):
    product: Op
    logits: ir.Value
    chances: ir.Value  # the softmax over this piece alone
    slopes: list[ir.Value]  # the logits' derivative by the product is the product of these


class _Statistics(NamedTuple):
    """For each row, its largest logit and the sum of exp(logit - peak)."""

    peak: ir.Value
    total: ir.Value

    def total_under(self, b: Builder, peak: ir.Value) -> ir.Value:
        return b.Mul(self.total, b.Exp(b.Sub(self.peak, peak)))


@dataclass
class _ProjectedLoss:
    op: Op
    local: Local
    projection: Projection
    smoothing: float

    def build(self) -> list[ir.Value | None]:
        op, local, b = self.op, self.local, self.local.b
        *outer, width = local.shape(HIDDEN)
        self._rows = product(outer)
        self._hidden = b.reshape(local.input(HIDDEN), [self._rows, width])
        labels = b.reshape(local.input(LABELS), [self._rows, 1])
        self._counted = b.Not(b.Equal(labels, IGNORED_LABEL))
        self._labels = own_index(local, b.Where(self._counted, labels, 0), CLASS)
        self._weight, *rest = filter(None, local.inputs[WEIGHT:])
        self._quantization = [_by_class(b, each, local.size(CLASS)) for each in rest]
        self._wanted = [at for at in range(4) if op.has_result(at)]

        # Ranks that share the classes must choose alike, as they exchange statistics.
        first = dict.fromkeys(local.mesh, 0)
        logits = product(local.size(label, first) for label in (*range(len(outer)), CLASS))
        excess = logits - KEPT_LOGITS
        keeping = partial(self._rounds, count=PIECES if self.projection.is_quantized else 1)
        made = b.branch_on_size(
            excess, partial(self._rounds, count=PIECES, keeps=False), partial(keeping, keeps=True)
        )
        found = dict(zip(self._wanted, made, strict=True))
        if given := found.get(_BY_WEIGHT):
            (found[_BY_WEIGHT],) = b.branch_on_size(
                excess, lambda _: [given], lambda inner: [self._by_weight(inner, given)]
            )
        results = {
            at: b.reshape(b.cast(value, op.outputs[at].dtype), local.result_shape(at))
            for at, value in found.items()
        }
        return [results.get(at) for at in range(len(op.outputs))]

    def _rounds(self, outer: Builder, count: int, keeps: bool) -> list[ir.Value]:
        """If it `keeps` the logits, it gives their gradient in place of the weight's, so that a
        gathered weight is freed before that is made. What is not wanted is dropped later."""
        b = BackwardBuilder.at_place_of(outer)
        edges = [self.local.size(CLASS) * at // count for at in range(count + 1)]
        spans = [self._span(b, *each) for each in pairwise(edges)]
        pieces, statistics, terms = [], [], []
        for span in spans:
            pieces.append(piece := self._piece(b, span))
            peak, best = (b.ReduceMax(each, [1]) for each in (piece.logits, piece.chances))
            statistics.append(_Statistics(peak, b.Reciprocal(best)))
            terms.append(self._expected(b, piece.logits, peak, span))

        group = AxisGroup(b, self.local.mesh, self.local.axes(CLASS), self.op.outputs[0].name or "")
        peak = group.all_reduce(b.Max(*(each.peak for each in statistics)), "max")
        totals = [each.total_under(b, peak) for each in statistics]
        total = group.all_reduce(b.Sum(*totals))
        log_total = b.Log(total)
        losses = [
            b.Add(below, b.Mul(mass, b.Add(b.Sub(peak, own.peak), log_total)))
            for own, (mass, below) in zip(statistics, terms, strict=True)
        ]
        loss = b.ReduceSum(b.where(self._counted, b.Sum(*losses), 0), keepdims=0)
        if not self.op.has(SCALE):
            return [loss]

        scale = b.where(self._counted, b.cast(self.local.input(SCALE), total.dtype), 0)
        on_label, on_all = b.Mul(scale, self.smoothing - 1.0), b.Mul(scale, self._floor)
        # Zero, but known only now: onnxruntime would merge the second round with the first.
        late = b.cast(b.Less(b.ReduceSum(total, keepdims=0), 0.0), ir.DataType.INT64)
        by_hidden, by_weight, by_bias = None, [], []
        for piece, span, own in zip(pieces, spans, totals, strict=True):
            piece = piece if keeps else self._piece(b, span, late)
            errors = self._errors(b, piece, span, b.Mul(b.Div(own, total), scale), on_label, on_all)
            narrow = b.cast(errors, self._hidden.dtype)
            part = self._by_hidden(b, piece, narrow)
            by_hidden = part if by_hidden is None else b.Add(by_hidden, part)
            by_weight.append(narrow if keeps else self._by_weight(b, narrow))
            by_bias.append(b.sum(errors, [0], keep=False))
        assert by_hidden is not None
        joined = _joined(b, by_weight, 1 if keeps else self._class_dim), _joined(b, by_bias, 0)
        return [(loss, by_hidden, *joined)[at] for at in self._wanted]

    @property
    def _class_dim(self) -> int:
        return 0 if self.projection.by_class else 1

    def _piece(self, b: BackwardBuilder, span: _Span, late: ir.Value | None = None) -> _Piece:
        classes, count = self.local.size(CLASS), span.stop - span.start
        first = [span.start] if late is None else b.Add([span.start], late)

        def cut(value: ir.Value, dim: int = 0) -> ir.Value:
            if count == classes:
                return value
            shape = with_length(known_shape(value), dim, count)
            return b.shaped(shape, "Slice", value, first, [span.stop], [dim])

        operands, like = [self._hidden, cut(self._weight, self._class_dim)], [self._rows, count]
        if self.projection.is_quantized:
            node = self.projection.product
            operands += map(cut, self._quantization)
            attributes = {**node.attributes, "N": count if isinstance(count, int) else 0}
            typed = [(self._hidden.dtype, tuple(like))]
            (x,) = b.node(node.op_type, operands, attributes, domain=node.domain, like=typed)
            if not isinstance(count, int):
                b.nodes[-1].metadata_props[ops.RANK_ATTRIBUTES] = json.dumps({"N": str(count)})
        else:
            x = b.shaped(like, "Gemm", *operands, transB=int(self.projection.by_class))
        made, x, slopes = Op(b.nodes[-1]), b.widen(x), []
        if self.op.has(BIAS):
            x = b.Add(x, b.Max(b.cast(cut(self.local.input(BIAS)), x.dtype), _LEAST_BIAS))
        for factor in self.projection.steps:
            x = b.Tanh(x) if factor is None else b.Mul(x, float(factor))
            slopes.append(x if factor is None else b.number(factor, x))
        return _Piece(made, x, b.Softmax(x, axis=1), slopes)

    def _span(self, b: Builder, start: Size, stop: Size) -> _Span:
        inside = b.And(b.GreaterOrEqual(self._labels, start), b.Less(self._labels, stop))
        return _Span(start, stop, inside, b.Where(inside, b.Sub(self._labels, start), 0))

    def _expected(
        self, b: BackwardBuilder, logits: ir.Value, peak: ir.Value, span: _Span
    ) -> tuple[ir.Value, ir.Value]:
        """The targets' sum in a piece, and the sum of each times its logit's distance to `peak`."""
        mass = b.scale(b.cast(span.has_label, peak.dtype), 1 - self.smoothing)
        picked = b.GatherElements(logits, span.place, axis=1)
        below = b.where(span.has_label, b.Mul(mass, b.Sub(peak, picked)), 0)
        if not self.smoothing:
            return mass, below
        even = b.Mul(b.number(span.stop - span.start, peak), self._floor)
        return b.Add(mass, even), b.Add(below, b.Mul(even, b.Sub(peak, b.mean(logits, [1]))))

    @property
    def _floor(self) -> float:
        """What smoothing adds to each class's target."""
        classes = self.op.shape(WEIGHT)[self._class_dim]
        assert isinstance(classes, int)
        return self.smoothing / classes

    def _errors(
        self,
        b: BackwardBuilder,
        piece: _Piece,
        span: _Span,
        factor: ir.Value,
        on_label: ir.Value,
        on_all: ir.Value,
    ) -> ir.Value:
        """The gradient of the product: each row's chances less its targets, both scaled."""
        errors = b.Mul(piece.chances, factor)
        if self.smoothing:
            errors = b.Sub(errors, on_all)
        operands = errors, span.place, b.where(span.has_label, on_label, 0)
        shape = known_shape(piece.logits)
        errors = b.shaped(shape, "ScatterElements", *operands, axis=1, reduction="add")
        slopes = (s if not known_shape(s) else b.Sub(1.0, b.Mul(s, s)) for s in piece.slopes)
        return reduce(b.Mul, slopes, errors)

    def _by_hidden(self, b: BackwardBuilder, piece: _Piece, errors: ir.Value) -> ir.Value:
        weight = piece.product.input(1)
        if self.projection.is_quantized:
            weight = b.cast(dequantized(b, piece.product), errors.dtype)
        return b.widen(b.Gemm(errors, weight, transB=int(not self.projection.by_class)))

    def _by_weight(self, b: Builder, errors: ir.Value) -> ir.Value:
        pair = (errors, self._hidden) if self.projection.by_class else (self._hidden, errors)
        like = [(errors.dtype, tuple(known_shape(each)[1] for each in pair))]
        return b.node("Gemm", pair, {"transA": 1}, like=like)[0]


def _by_class(b: Builder, value: ir.Value, classes: Size) -> ir.Value:
    shape = known_shape(value)
    return value if len(shape) > 1 else b.reshape(value, [classes, shape[0] // classes])


def _joined(b: Builder, parts: Sequence[ir.Value], dim: int) -> ir.Value:
    return b.Concat(*parts, axis=dim) if len(parts) > 1 else parts[0]
