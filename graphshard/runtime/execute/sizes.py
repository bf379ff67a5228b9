"""Size arithmetic, taken out of a graph: constants are folded, the rest is cached by shapes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
import onnx

from graphshard.format import ops
from graphshard.runtime.execute.scope import Scope, reads, writes
from graphshard.runtime.execute.segment import Segment, unmet
from graphshard.runtime.values import DTYPES, Array, Value
from graphshard.sharding.mesh import MAX_RANKS

Shapes = Mapping[str, tuple[int, ...]]

_MAX_ELEMENTS = MAX_RANKS  # a vector with an entry for each rank is still a size
_CACHED_SHAPES = 256
_MEASURES = {"Shape", "Size"}
_ARITHMETIC = _MEASURES | {
    *("Abs", "Add", "Ceil", "Clip", "Div", "Floor", "Max", "Min", "Mod", "Mul", "Neg", "Pow"),
    *("Reciprocal", "Sign", "Sqrt", "Sub", "CumSum", "ReduceMax", "ReduceMin", "ReduceProd"),
    *("ReduceSum", "And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not"),
    *("Or", "Where", "Xor", "Cast", "CastLike", "Concat", "Constant", "Gather", "Identity"),
    *("Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}
# Their results can be of any size, so they count only where they are known to be small.
_GENERATORS = {"ConstantOfShape", "Expand", "Range", "Tile"}


class Measure(NamedTuple):
    """A Shape or Size node."""

    name: str
    source: str
    span: slice
    counts: bool

    @classmethod
    def of(cls, node: onnx.NodeProto) -> "Measure":
        bounds = {attribute.name: attribute.i for attribute in node.attribute}
        span = slice(bounds.get("start"), bounds.get("end"))
        return cls(node.output[0], node.input[0], span, node.op_type == "Size")

    def __call__(self, shape: Sequence[int]) -> Array:
        return np.array(math.prod(shape) if self.counts else shape[self.span], np.int64)


class Sizes:
    """Takes from `nodes` what depends only on constants and on the shapes of `inputs`."""

    def __init__(
        self, scope: Scope, nodes: Sequence[onnx.NodeProto], inputs: set[str], exposed: set[str]
    ) -> None:
        self._scope = scope
        self._measures: list[onnx.NodeProto] = []
        self._equalities: list[tuple[Measure, Measure, str]] = []
        self._copies: dict[str, str] = {}
        self.other_nodes: list[onnx.NodeProto] = []
        fixed: list[onnx.NodeProto] = []
        varying: list[onnx.NodeProto] = []
        known = {"": True}  # whether each size is constant
        known |= {name: True for name, tensor in scope.constants.items() if _is_small(tensor)}
        for node in nodes:
            source = node.input[0] if not node.domain and node.op_type in _MEASURES else None
            if source in inputs or source in scope.constants:
                known[node.output[0]] = self._fold_measure(node)
            elif self._is_arithmetic(node) and all(name in known for name in node.input):
                constant = all(known[name] for name in node.input)
                (fixed if constant else varying).append(node)
                known |= dict.fromkeys(writes([node]), constant)
            else:
                self.other_nodes.append(node)

        wanted = exposed | set(reads(self.other_nodes))
        self.names = [name for name in writes([*self._measures, *varying]) if name in wanted]
        self.measured = list(dict.fromkeys(node.input[0] for node in self._measures))
        varying = self._take_shortcuts(varying, wanted)
        wanted |= set(self._copies.values())
        read = wanted.union(reads(varying))
        self._read_measures = [Measure.of(n) for n in self._measures if n.output[0] in read]
        self._fold(fixed, wanted | set(reads(varying)))
        self._segment = Segment(scope, varying, wanted, on_host=True) if varying else None
        self._cached = lru_cache(_CACHED_SHAPES)(self._compute)

    def __call__(self, shapes: Shapes) -> dict[str, Value]:
        """The sizes that vary, given the shapes of the `measured` inputs."""
        return self._cached(*(shapes[name] for name in self.measured))

    def _compute(self, *shapes: tuple[int, ...]) -> dict[str, Value]:
        by_input = dict(zip(self.measured, shapes, strict=True))
        for left, right, sentence in self._equalities:
            if by_input[left.source][left.span] != by_input[right.source][right.span]:
                raise unmet(sentence)
        values = {each.name: each(by_input[each.source]) for each in self._read_measures}
        if self._segment:
            self._segment.run(values)
        for value in values.values():
            if isinstance(value, np.ndarray):
                value.setflags(write=False)
        return {name: values[self._copies.get(name, name)] for name in self.names}

    def _take_shortcuts(
        self, nodes: list[onnx.NodeProto], wanted: set[str]
    ) -> list[onnx.NodeProto]:
        """Take out the copies of sizes, and the checks that two inputs' dimensions are equal.

        Decoding has new shapes at every step, and some of both for each layer's cache.
        """
        measures = {n.output[0]: Measure.of(n) for n in self._measures if n.op_type == "Shape"}
        producers = {name: node for node in nodes for name in node.output}
        readers = Counter(chain(wanted, *(node.input for node in nodes)))
        taken: set[str] = set()
        for node in nodes:
            name = node.output[0]
            typed = name in self._scope.infos  # else only its session can tell its type
            if node.op_type == "Identity" and typed and name in wanted and readers[name] == 1:
                self._copies[name] = node.input[0]
                taken.add(name)
            elif (sentence := ops.metadata(node).get(ops.REQUIRES)) and not readers[name]:
                steps = _comparison(node, producers)
                private = all(readers[step.output[0]] == 1 for step in steps)
                if steps and private and set(steps[-1].input) <= measures.keys():
                    left, right = (measures[side] for side in steps[-1].input)
                    self._equalities.append((left, right, sentence))
                    taken.update([name, *writes(steps)])
        return [node for node in nodes if node.output[0] not in taken]

    def _is_arithmetic(self, node: onnx.NodeProto) -> bool:
        if node.domain or node.op_type not in _ARITHMETIC | _GENERATORS:
            return False
        for name in writes([node]):
            info = self._scope.infos.get(name)
            if info and info.type.tensor_type.elem_type not in DTYPES:
                return False
            dims = _declared_shape(info)
            if dims is None and node.op_type in _GENERATORS:
                return False
            if dims and (min(dims) < 0 or math.prod(dims) > _MAX_ELEMENTS):
                return False
        return True

    def _fold_measure(self, node: onnx.NodeProto) -> bool:
        """Make a Shape or Size a constant if it is one. Returns whether it is."""
        scope, (source,), (name,) = self._scope, node.input, node.output
        tensor = scope.constants.get(source)
        dims = list(tensor.dims) if tensor else _declared_shape(scope.infos.get(source))
        measure = Measure.of(node)
        if dims is not None and min(dims[measure.span], default=0) >= 0:
            scope.constants[name] = onnx.numpy_helper.from_array(measure(dims), name)
            return True
        self._measures.append(node)
        info = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, None)
        scope.infos.setdefault(name, info)
        return False

    def _fold(self, nodes: Sequence[onnx.NodeProto], wanted: set[str]) -> None:
        if not nodes:
            return
        values: dict[str, Value] = {}
        Segment(self._scope, nodes, wanted, on_host=True).run(values)
        for name, value in values.items():
            array = self._scope.rank.engine.to_python(value)
            self._scope.constants[name] = onnx.numpy_helper.from_array(array, name)


def _is_small(tensor: onnx.TensorProto) -> bool:
    inline = tensor.data_location != onnx.TensorProto.EXTERNAL
    return inline and tensor.data_type in DTYPES and math.prod(tensor.dims) <= _MAX_ELEMENTS


def _declared_shape(info: onnx.ValueInfoProto | None) -> list[int] | None:
    """A dimension that is not static is negative."""
    if info is None or not info.type.tensor_type.HasField("shape"):
        return None
    return [d.dim_value if d.HasField("dim_value") else -1 for d in info.type.tensor_type.shape.dim]


def _comparison(
    check: onnx.NodeProto, producers: Mapping[str, onnx.NodeProto]
) -> list[onnx.NodeProto]:
    """The nodes from a requirement back to its Equal, or none if it is of another kind."""
    steps, name = [], check.input[-1]
    for op_type in "Cast", "Not", "Equal":
        if name not in producers or producers[name].op_type != op_type:
            return []
        steps.append(producers[name])
        name = producers[name].input[0]
    return steps
