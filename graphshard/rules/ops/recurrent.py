"""Recurrent layers, which split on the batch."""

from typing import TypeVar

from graphshard.graph.op import Op
from graphshard.graph.shapes.size_rules import Dims, size_rule
from graphshard.graph.shapes.symbols import Symbols
from graphshard.rules.labels import Dim
from graphshard.rules.rule import Rule, rule
from graphshard.sharding.size import product

_T = TypeVar("_T")
_LENGTHS, _STATES = 4, (5, 6)


def _arranged(op: Op, steps: _T, directions: _T, batch: _T, hidden: _T) -> list[list[_T]]:
    """The dimensions of the three results. The last two are also those of the initial states."""
    if op.attribute("layout"):
        return [[batch, steps, directions, hidden], *[[batch, directions, hidden]] * 2]
    return [[steps, directions, batch, hidden], *[[directions, batch, hidden]] * 2]


@size_rule("GRU LSTM RNN")
def _recurrent_sizes(op: Op, symbols: Symbols) -> list[Dims]:
    at = 0 if op.attribute("layout") else 1
    batch, steps, (directions, _, hidden) = op.shape()[at], op.shape()[1 - at], op.shape(2)
    for index, dim in {_LENGTHS: 0, **dict.fromkeys(_STATES, at)}.items():
        if op.has(index):
            batch = symbols.equate(batch, op.shape(index)[dim])
    return list(_arranged(op, steps, directions, batch, hidden))


@rule("GRU LSTM RNN")
def _recurrent(op: Op) -> Rule:
    batch: Dim = "batch"
    results = _arranged(op, None, None, batch, None)
    x = [batch, None, None] if op.attribute("layout") else [None, batch, None]
    steps = op.shape()[1 if op.attribute("layout") else 0]
    flops = 2 * steps * (product(op.shape(1)) + product(op.shape(2)))
    return Rule([x, None, None, None, [batch], *results[1:]], results, fragile=True, flops=flops)
