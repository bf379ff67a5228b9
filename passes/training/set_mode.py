"""Make random ops and BatchNormalization train, or evaluate, in a way that no mesh changes.

    y = Dropout (x, 0.1, true)           →     y = Mul (x, mask (random, node, index) / 0.9)

onnxruntime's own Dropout would give every rank the same mask. A training BatchNormalization becomes
plain reductions, which span the ranks like any others. Updated buffers join its statistics.
"""

import math
import zlib
from contextlib import suppress

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from graphshard.analysis.trunk import sources
from graphshard.errors import InputError
from graphshard.graph.builder import Builder
from graphshard.graph.facts import set_shape
from graphshard.graph.marks import updates
from graphshard.graph.modes import stop_training, trains
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.program import remove_node, replace_value
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.training.added import add_input, mark_added
from graphshard.passes.training.results import RunningStatistics, TrainingSetup
from graphshard.sharding.size import Shape, Size, maximum, product

_WORD = ir.DataType.UINT32
_MULTIPLIERS = 0x85EBCA6B, 0xC2B2AE35  # of MurmurHash3's finalizer
_DRAWS = {"Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


class SetMode(Pass):
    name = "set_mode"
    requires = GraphState.SIZED

    setup: TrainingSetup

    def run(self) -> RunningStatistics:
        self._random: ir.Value | None = None
        self._updated = {buffer: node.outputs[0] for buffer, node in updates(self.graph).items()}
        if self._updated:
            self._update_early()
        if not self.setup.evaluates:
            self.replace_draws()
        for node in filter(trains, list(self.graph.all_nodes())):
            try:
                if self.setup.evaluates:
                    stop_training(node)
                elif node.graph is not self.graph:
                    raise NoRule("it stands inside an If or a Loop")
                elif node.op_type == "Dropout":
                    self._drop_out(Builder(self.program, node), Op(node))
                else:
                    self._normalize(Builder(self.program, node), Op(node))
            except NoRule as reason:
                raise InputError(
                    f"cannot train node {node.name!r} ({node.op_type}): {reason}"
                ) from None
        for node in self.graph.all_nodes():
            if op_name(node) == "Dropout" and not any(mask.uses() for mask in node.outputs[1:]):
                _make_identity(node)
        return RunningStatistics(self._updated)

    def _update_early(self) -> None:
        """Exporters update buffers last, and each layer's activations would be held until then."""
        self.program.sort()
        for_outputs = {value.producer() for value in self.graph.outputs}
        for node in reversed(self.graph):
            if node in for_outputs:
                for_outputs.update(sources(node))
        places: dict[ir.Node, int] = {}
        for at, node in enumerate(self.graph):
            earlier = () if node in for_outputs else sources(node)
            places[node] = max(map(places.__getitem__, earlier), default=at)
        self.graph.remove(list(places))
        self.graph.extend(sorted(places, key=places.__getitem__))

    def replace_draws(self) -> None:
        for node in [node for node in self.graph if op_name(node) in _DRAWS]:
            with suppress(NoRule):
                self._draw(Builder(self.program, node), Op(node))

    def words(self, b: Builder, salt: str, shape: Shape) -> ir.Value:
        """A uniform 32-bit word for each element of `shape`."""
        if self._random is None:
            self._random = add_input(self.program, "random", _WORD, [2])
            set_shape(self._random, (2,))
        return _random_words(b, self._random, salt, shape)

    def _draw(self, b: Builder, op: Op) -> None:
        def uniform(salt: str) -> ir.Value:
            """In [0, 1), and small where Dropout would keep an element."""
            words = self.words(b, f"{op.node.name}{salt}", op.result_shape())
            bits = b.BitShift(b.BitwiseXor(words, _word(2**32 - 1)), _word(8), direction="RIGHT")
            return b.Mul(b.cast(bits, ir.DataType.FLOAT), _real(2**-24))

        if op.type == "Bernoulli":
            drawn = b.Less(uniform(""), b.cast(op.input(), ir.DataType.FLOAT))
        elif op.type.startswith("RandomUniform"):
            low, high = op.attribute("low", 0.0), op.attribute("high", 1.0)
            drawn = b.Add(b.Mul(uniform(""), _real(high - low)), _real(low))
        else:  # the Box-Muller transform
            radius = b.Sqrt(b.Mul(b.Log(b.Sub(_real(1), uniform(""))), _real(-2)))
            normal = b.Mul(radius, b.Cos(b.Mul(uniform("/angle"), _real(math.tau))))
            scaled = b.Mul(normal, _real(op.attribute("scale", 1.0)))
            drawn = b.Add(scaled, _real(op.attribute("mean", 0.0)))
        replace_value(op.outputs[0], b.cast(drawn, op.outputs[0].dtype))
        mark_added(b.nodes)
        remove_node(op.node)

    def _drop_out(self, b: Builder, op: Op) -> None:
        ratio = float(op.constant(1).item()) if op.has(1) else 0.5
        if not 0 <= ratio <= 1:
            raise NoRule(f"its ratio is {ratio}")
        if not ratio:
            stop_training(op.node)
            return
        words = self.words(b, op.node.name or "", op.shape())
        kept = b.Greater(words, _word(min(int(ratio * 2**32), 2**32 - 1)))
        gain = 1 / (1 - ratio) if ratio < 1 else 0
        mask = b.Mul(b.cast(kept, op.dtype()), b.number(gain, op.input()))
        mark_added(b.nodes)
        for old, new in zip(op.outputs, (b.Mul(op.input(), mask), kept), strict=False):
            if old.name:
                replace_value(old, new)
        remove_node(op.node)

    def _normalize(self, b: Builder, op: Op) -> None:
        if any(value.uses() for value in op.outputs[1:]):
            raise NoRule("the loss depends on its running statistics")
        x = b.widen(op.input())
        across = [0, *range(2, op.rank())]
        channels = [op.shape()[1], *[1] * (op.rank() - 2)]
        scale, bias = (b.reshape(b.cast(op.input(at), x.dtype), channels) for at in (1, 2))
        mean = b.ReduceMean(x, across)
        centered = b.Sub(x, mean)
        variance = b.ReduceMean(b.Mul(centered, centered), across)
        deviation = b.Sqrt(b.Add(variance, b.number(op.attribute("epsilon", 1e-5), x)))
        y = b.Add(b.Mul(centered, b.Div(scale, deviation)), bias)
        replace_value(op.outputs[0], b.cast(y, op.dtype()))

        b = Builder(self.program, op.node)
        count = product(op.shape()[dim] for dim in across)
        # As in torch, the running variance is unbiased. ONNX's is not.
        unbiased = b.Mul(variance, b.Div(b.number(count, x), b.number(maximum(count - 1, 1), x)))
        for at, seen in (3, mean), (4, unbiased):
            seen = b.reshape(seen, channels[:1])
            self._track(b, op.input(at), seen, op.attribute("momentum", 0.9))
        mark_added(b.nodes)
        remove_node(op.node)

    def _track(self, b: Builder, statistic: ir.Value, seen: ir.Value, momentum: float) -> None:
        if not statistic.is_initializer() or statistic in self.setup.trained:
            raise NoRule(
                f"its running statistic {statistic.name!r} is no weight of its own; export the "
                "model with `graphshard export`"
            )
        old = b.cast(self._updated.get(statistic, statistic), seen.dtype)
        new = b.Add(b.Mul(old, b.number(momentum, old)), b.Mul(seen, b.number(1 - momentum, old)))
        self._updated[statistic] = b.Identity(b.cast(new, statistic.dtype))


def _make_identity(node: ir.Node) -> None:
    node.op_type = "Identity"
    node.attributes.clear()
    node.resize_inputs(1)
    node.resize_outputs(1)


def _random_words(b: Builder, random: ir.Value, salt: str, shape: Shape) -> ir.Value:
    """A uniform word for each element, from `random`, `salt` and the element's global index.

    Rows and columns are hashed thoroughly and apart, so a whole tensor costs only three ops.
    """

    def index(size: Size) -> ir.Value:
        return b.cast(b.Range(0, size, 1), _WORD)

    keys = _mix(b, b.BitwiseXor(random, _word(zlib.crc32(salt.encode()))))
    rows, columns = (b.Gather(keys, at) for at in (0, 1))
    for size in shape[:-1]:
        rows = _mix(b, b.Add(b.Unsqueeze(rows, [-1]), _mix(b, index(size))))
    if shape:
        rows = b.Unsqueeze(rows, [-1])
        columns = _mix(b, b.Add(columns, _mix(b, index(shape[-1]))))
    return b.Mul(b.BitwiseXor(rows, columns), b.Add(rows, columns))


def _mix(b: Builder, x: ir.Value) -> ir.Value:
    def fold(x: ir.Value, bits: int) -> ir.Value:
        return b.BitwiseXor(x, b.BitShift(x, _word(bits), direction="RIGHT"))

    for bits, multiplier in zip((16, 13), _MULTIPLIERS, strict=True):
        x = b.Mul(fold(x, bits), _word(multiplier))
    return fold(x, 16)


def _real(number: float) -> NDArray[np.float32]:
    return np.array(number, np.float32)


def _word(number: int) -> NDArray[np.uint32]:
    return np.array(number, np.uint32)
