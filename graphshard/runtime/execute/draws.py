"""A random op whose draws can be taken back.

onnxruntime keeps a generator inside each kernel, out of reach. So the op has a small session of its
own. To go back, that is made anew, and repeats the draws before.
"""

import zlib
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from graphshard.format import ops
from graphshard.lowering.calls import Call
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Array, borrow, to_host

# After so many draws or numbers the op starts on a new seed, so that going back stays quick.
_MOST_DRAWS, _MOST_NUMBERS = 1024, 1 << 24


class _Position(NamedTuple):
    epoch: int = 0
    draws: tuple[Sequence[Array], ...] = ()  # of each one's operands, only scalars and shapes
    numbers: int = 0


class Draw:
    def __init__(self, rank: Rank, call: Call, header: onnx.ModelProto) -> None:
        self._rank, self._node, self._header = rank, call.node, header
        self._inputs, self._outputs = (
            list(filter(None, names)) for names in (call.node.input, call.node.output)
        )
        self._types = dict(zip([*self._inputs, *self._outputs], call.element_types, strict=True))
        self._position = _Position()
        self._open()

    def __call__(self, operands: Sequence[Array]) -> list[Array]:
        self._rank.undo.append(partial(self._go_to, self._position))
        epoch, draws, numbers = self._position
        if len(draws) >= _MOST_DRAWS or numbers >= _MOST_NUMBERS:
            epoch, draws, numbers = self._go_to(_Position(epoch + 1))
        if self._is_stale:
            self._open()
        results = self._draw(operands)
        outlines = [
            x.copy() if x.size == 1 else np.broadcast_to(x.dtype.type(0), x.shape) for x in operands
        ]
        self._position = _Position(epoch, (*draws, outlines), numbers + results[0].size)
        return results

    def _go_to(self, position: _Position) -> _Position:
        self._position, self._is_stale = position, True
        return position

    def _open(self) -> None:
        model, epoch = ops.copy(self._header), self._position.epoch
        model.graph.node.append(self._node)
        for seed in model.graph.node[0].attribute if epoch else ():
            if seed.name == "seed":
                # Three bytes, which a float attribute holds exactly.
                number = zlib.crc32(repr((epoch, seed.i, seed.f)).encode()) >> 8
                setattr(seed, "f" if seed.type == seed.FLOAT else "i", number)
        for side, names in (model.graph.input, self._inputs), (model.graph.output, self._outputs):
            side.extend(helper.make_tensor_value_info(n, self._types[n], None) for n in set(names))
        self._session, self._is_stale = self._rank.engine.open(model, on_host=True), False
        for outlines in self._position.draws:
            self._draw([np.array(x, order="C") for x in outlines])

    def _draw(self, operands: Sequence[Array]) -> list[Array]:
        feeds = dict(zip(self._inputs, map(borrow, operands), strict=True))
        options = self._rank.engine.run_options
        results = self._session._sess.run_with_ort_values(feeds, self._outputs, options)
        return [to_host(results[at]) for at in range(len(self._outputs))]
