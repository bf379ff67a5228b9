"""LSTM, GRU and RNN, by backpropagation through time.

The forward kernel has given every hidden state, so all steps' gates are computed again at once.
Only what one step hands to the next is left to a Loop.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphshard.autodiff.backward import Backward, BackwardBuilder, gradient, known_shape
from graphshard.autodiff.rules.contraction import as_matrix
from graphshard.graph.facts import set_shape
from graphshard.graph.op import NoRule
from graphshard.sharding.size import static

_BIAS, _LENGTHS, _HIDDEN, _CELL, _PEEPHOLES = range(3, 8)
_USUAL = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}
# An activation's slope, from its result.
_SLOPES: dict[str, Callable[[BackwardBuilder, ir.Value], ir.Value]] = {
    "Relu": lambda b, y: b.Sign(y),
    "Sigmoid": lambda b, y: b.Mul(y, b.Sub(1.0, y)),
    "Tanh": lambda b, y: b.Sub(1.0, b.Mul(y, y)),
}


class _Unrolled(NamedTuple):
    """The gradients that a cell finds for one direction."""

    by_input: ir.Value  # of the input's term in each gate, at each step
    by_hidden: ir.Value  # and of the hidden state's
    recurrence: ir.Value
    states: Sequence[ir.Value]


class _Direction:
    """One direction of a layer. Its sequences are [steps, batch, ...], in its own order of time."""

    def __init__(self, op: Backward, y: ir.Value, index: int, activations: Sequence[str]) -> None:
        b = self.b = op.b
        self.op, self._index, self._activations = op, index, activations
        self._reverses = index == 1 or op.attribute("direction") == "reverse"
        x = b.widen(op.x)
        self.steps, self.batch, _ = known_shape(x)
        self._dtype, self.width = x.dtype, op.shape(2)[2]
        self._lengths = b.cast(op.input(_LENGTHS), ir.DataType.INT64) if op.has(_LENGTHS) else None
        self.x = self._unpadded(self.in_time(x))
        self.w, self.r = (self._own(op.input(at)) for at in (1, 2))
        self.y = self._sequence(y)
        self.before = self.shifted(self.y, self.initial(_HIDDEN))
        self.of_input, self.of_hidden = (
            self.project(self.x, self.w),
            self.project(self.before, self.r),
        )
        if op.has(_BIAS):
            input_bias, hidden_bias = self.split(self._own(op.input(_BIAS)), 2)
            self.of_input = b.Add(self.of_input, input_bias)
            self.of_hidden = b.Add(self.of_hidden, hidden_bias)
        self.dy = self.final_gradient(1)
        if op.has_gradient(0):
            self.dy = b.Add(self.dy, self._unpadded(self._sequence(op.dy)))

    def in_time(self, sequence: ir.Value) -> ir.Value:
        """To this direction's order from the op's, or back. Padding stays at the end."""
        if not self._reverses:
            return sequence
        if self._lengths is None:
            return self._flip(sequence)
        shape = known_shape(sequence)
        return self.b.shaped(shape, "ReverseSequence", sequence, self._lengths)

    def initial(self, at: int) -> ir.Value:
        if not self.op.has(at):
            return self.b.full([self.batch, self.width], 0, self._dtype)
        return self._own(self.op.input(at))

    def final_gradient(self, at: int) -> ir.Value:
        """That of a final state, at each row's last step, and zero elsewhere."""
        b, shape = self.b, [self.steps, self.batch, self.width]
        if not self.op.has_gradient(at):
            return b.full(shape, 0, self._dtype)
        last = b.Equal(b.Add(b.positions(self.steps, 0, 3), 1), self._ends())
        return b.where(last, b.expand(self._own(self.op.gradient(at)), shape), 0)

    def shifted(self, states: ir.Value, first: ir.Value) -> ir.Value:
        """The state before each step."""
        b, row = self.b, [self.batch, self.width]
        joined = b.shaped(
            [self.steps + 1, *row], "Concat", b.reshape(first, [1, *row]), states, axis=0
        )
        return b.shaped([self.steps, *row], "Slice", joined, [0], [self.steps], [0])

    def split(self, value: ir.Value, count: int, axis: int = -1) -> Sequence[ir.Value]:
        return self.b.node("Split", [value], {"axis": axis, "num_outputs": count}, results=count)

    def activate(self, which: int, value: ir.Value) -> tuple[ir.Value, ir.Value]:
        """One of the op's activations, and its slope."""
        (y,) = self.b.node(self._activations[which], [value])
        return y, self.slope(which, y)

    def slope(self, which: int, y: ir.Value) -> ir.Value:
        return _SLOPES[self._activations[which]](self.b, y)

    def outer(self, d_gates: ir.Value, operand: ir.Value) -> ir.Value:
        """A weight's gradient, over all steps and rows."""
        return self.b.Gemm(as_matrix(self.b, d_gates), as_matrix(self.b, operand), transA=1)

    def scan(
        self,
        step: Callable[..., Sequence[ir.Value]],
        states: Sequence[ir.Value],
        sequences: Sequence[ir.Value],
        back: bool = False,
    ) -> Sequence[ir.Value]:
        """The last states, and a sequence. `step` gives the next states and one element of it."""
        b, program = self.b, self.b.program
        time, going = (
            ir.val(program.name(name), dtype, [])
            for name, dtype in (("step", ir.DataType.INT64), ("going", ir.DataType.BOOL))
        )
        carried = [ir.Value(name=program.name("state"), type=state.type) for state in states]
        for value, shape in zip(
            [time, going, *carried], [(), (), *map(known_shape, states)], strict=True
        ):
            set_shape(value, shape)
        body = ir.Graph([time, going, *carried], [], nodes=[], name=program.name("steps"))
        inner = BackwardBuilder(program, body, body.name)
        inner.origin = b.origin
        at = inner.Sub(b.value(self.steps - 1), time) if back else time
        results = step(inner, *carried, *(inner.Gather(each, at) for each in sequences))
        body.outputs.extend([inner.Identity(value) for value in (going, *results)])
        shapes = [*map(known_shape, states), (self.steps, *known_shape(results[-1]))]
        like = [(self._dtype, shape) for shape in shapes]
        return b.node("Loop", [self.steps, np.array(True), *states], {"body": body}, like=like)

    def scan_back(
        self, step: Callable[..., Sequence[ir.Value]], count: int, sequences: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        """As `scan`, from the last step to the first, with `count` states that start at zero."""
        zeros = self.b.full([self.batch, self.width], 0, self._dtype)
        *states, found = self.scan(step, [zeros] * count, sequences, back=True)
        return [*states, self._flip(found)]

    def _own(self, value: ir.Value, dim: int = 0) -> ir.Value:
        return self.b.widen(self.b.Gather(value, self._index, axis=dim))

    def _sequence(self, result: ir.Value) -> ir.Value:
        return self.in_time(self._own(result, 1))

    def project(self, sequence: ir.Value, weight: ir.Value) -> ir.Value:
        rows = self.b.Gemm(as_matrix(self.b, sequence), weight, transB=1)
        return self.b.reshape(rows, [self.steps, self.batch, known_shape(weight)[0]])

    def _flip(self, sequence: ir.Value) -> ir.Value:
        return self.b.Gather(sequence, self.b.Sub(self.steps - 1, self.b.positions(self.steps)))

    def _ends(self) -> ir.Value:
        return (
            self.b.value(self.steps) if self._lengths is None else self.b.along(self._lengths, 1, 3)
        )

    def _unpadded(self, sequence: ir.Value) -> ir.Value:
        if self._lengths is None:
            return sequence
        return self.b.where(
            self.b.Less(self.b.positions(self.steps, 0, 3), self._ends()), sequence, 0
        )


def _rnn(layer: _Direction) -> _Unrolled:
    def back(b: BackwardBuilder, dh: ir.Value, dy: ir.Value, slope: ir.Value) -> list[ir.Value]:
        d_gate = b.Mul(b.Add(dh, dy), slope)
        return [b.MatMul(d_gate, layer.r), d_gate]

    dh, d_gates = layer.scan_back(back, 1, [layer.dy, layer.slope(0, layer.y)])
    return _Unrolled(d_gates, d_gates, layer.outer(d_gates, layer.before), [dh])


def _lstm(layer: _Direction) -> _Unrolled:
    b, gates = layer.b, layer.split(layer.b.Add(layer.of_input, layer.of_hidden), 4)
    (i, i_slope), (o, o_slope), (f, f_slope) = (layer.activate(0, gate) for gate in gates[:3])
    (g, g_slope), first = layer.activate(1, gates[3]), layer.initial(_CELL)

    def advance(b: BackwardBuilder, c: ir.Value, kept: ir.Value, new: ir.Value) -> list[ir.Value]:
        return [b.Add(b.Mul(c, kept), new)] * 2

    def back(b: BackwardBuilder, dh: ir.Value, dc: ir.Value, *step: ir.Value) -> list[ir.Value]:
        dy, d_final, kept, by_cell, by_i, by_o, by_f, by_g = step
        dh = b.Add(dh, dy)
        dc = b.Add(b.Add(dc, d_final), b.Mul(dh, by_cell))
        d_gates = b.Concat(*map(b.Mul, (dc, dh, dc, dc), (by_i, by_o, by_f, by_g)), axis=1)
        return [b.MatMul(d_gates, layer.r), b.Mul(dc, kept), d_gates]

    _, cells = layer.scan(advance, [first], [f, b.Mul(i, g)])
    shown, shown_slope = layer.activate(2, cells)
    slopes = map(
        b.Mul,
        (o, g, shown, layer.shifted(cells, first), i),
        (shown_slope, i_slope, o_slope, f_slope, g_slope),
    )
    *states, d_gates = layer.scan_back(back, 2, [layer.dy, layer.final_gradient(2), f, *slopes])
    return _Unrolled(d_gates, d_gates, layer.outer(d_gates, layer.before), states)


def _gru(layer: _Direction) -> _Unrolled:
    """The reset gate multiplies either the hidden state, or its product with the weight."""
    b, resets_product = layer.b, layer.op.attribute("linear_before_reset")
    of_input, of_hidden = layer.split(layer.of_input, 3), layer.split(layer.of_hidden, 3)
    (z, z_slope), (r, r_slope) = (
        layer.activate(0, b.Add(of_input[at], of_hidden[at])) for at in (0, 1)
    )
    r_z, r_r, r_n = layer.split(layer.r, 3, axis=0)
    r_gates, reset = b.Concat(r_z, r_r, axis=0), of_hidden[2] if resets_product else layer.before
    if resets_product:
        recurrent = b.Mul(r, reset)
    else:  # `of_hidden` has the bias, and the product of all of the state
        recurrent = b.Add(of_hidden[2], layer.project(b.Mul(b.Sub(r, 1.0), reset), r_n))
    n, n_slope = layer.activate(1, b.Add(of_input[2], recurrent))

    def back(b: BackwardBuilder, dh: ir.Value, dy: ir.Value, *step: ir.Value) -> list[ir.Value]:
        z, r, by_z, by_r, by_n = step
        dh = b.Add(dh, dy)
        dn = b.Mul(dh, by_n)
        d_reset = dn if resets_product else b.MatMul(dn, r_n)
        d_gates = b.Concat(b.Mul(dh, by_z), b.Mul(d_reset, by_r), axis=1)
        by_reset = b.MatMul(b.Mul(dn, r), r_n) if resets_product else b.Mul(d_reset, r)
        earlier = b.Add(b.Add(b.Mul(dh, z), by_reset), b.MatMul(d_gates, r_gates))
        return [earlier, b.Concat(d_gates, dn, axis=1)]

    slopes = map(b.Mul, (b.Sub(layer.before, n), reset, b.Sub(1.0, z)), (z_slope, r_slope, n_slope))
    dh, by_input = layer.scan_back(back, 1, [layer.dy, z, r, *slopes])
    dz, dr, dn = layer.split(by_input, 3)
    if resets_product:
        by_hidden = b.Concat(dz, dr, b.Mul(dn, r), axis=2)
        return _Unrolled(by_input, by_hidden, layer.outer(by_hidden, layer.before), [dh])
    parts = map(layer.outer, (dz, dr, dn), (layer.before, layer.before, b.Mul(r, layer.before)))
    return _Unrolled(by_input, by_input, b.Concat(*parts, axis=0), [dh])


_CELLS = {"GRU": _gru, "LSTM": _lstm, "RNN": _rnn}


@gradient("GRU LSTM RNN")
def _recurrent(op: Backward) -> list[ir.Value | None]:
    b, directions, count = op.b, static(op.shape(1))[0], len(_USUAL[op.type])
    given = op.attribute("activations") or _USUAL[op.type] * directions
    activations = [name.capitalize() for name in given]
    if unknown := [name for name in given if name.capitalize() not in _SLOPES]:
        raise NoRule(f"its activation is {unknown[0]}")
    if op.has(_PEEPHOLES):
        raise NoRule("it has peepholes")
    for name in ("clip", "input_forget", "layout"):  # onnxruntime runs no layout but the usual one
        if op.attribute(name):
            raise NoRule(f"it has the attribute {name}")
    y = op.y if op.has_result(0) else b.node(op.type, op.inputs, op.node.attributes)[0]
    inputs, stacked = [], []
    for index in range(directions):
        layer = _Direction(op, y, index, activations[index * count :])
        found = _CELLS[op.type](layer)
        dx = b.reshape(b.Gemm(as_matrix(b, found.by_input), layer.w), known_shape(layer.x))
        inputs.append(layer.in_time(dx))
        sums = (b.sum(each, [0, 1], keep=False) for each in (found.by_input, found.by_hidden))
        dw = layer.outer(found.by_input, layer.x)
        stacked.append([dw, found.recurrence, b.Concat(*sums, axis=0), *found.states])
    dw, dr, d_bias, *d_states = (
        b.Concat(*(b.Unsqueeze(part, [0]) for part in parts), axis=0)
        for parts in zip(*stacked, strict=True)
    )
    return [reduce(b.Add, inputs), dw, dr, d_bias, None, *d_states]
