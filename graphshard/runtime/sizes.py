"""Size arithmetic, taken out of a graph: constants are folded, the rest is cached by shapes."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import onnx

from graphshard.runtime.scope import Scope, reads, writes
from graphshard.runtime.segment import Segment
from graphshard.runtime.values import DTYPES, Array, Value, read_only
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


class Sizes:
    """Takes from `nodes` what depends only on constants and on the shapes of `inputs`."""

    def __init__(
        self, scope: Scope, nodes: Sequence[onnx.NodeProto], inputs: set[str], exposed: set[str]
    ) -> None:
        self._scope = scope
        self._measures: list[onnx.NodeProto] = []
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
        self._fold(fixed, wanted | set(reads(varying)))
        self._segment = Segment(scope, varying, wanted, on_host=True) if varying else None
        self.measured = list(dict.fromkeys(node.input[0] for node in self._measures))
        self.names = [name for name in writes([*self._measures, *varying]) if name in wanted]
        self._cached = lru_cache(_CACHED_SHAPES)(self._compute)

    def __call__(self, shapes: Shapes) -> dict[str, Value]:
        """The sizes that vary, given the shapes of the `measured` inputs."""
        return self._cached(*(shapes[name] for name in self.measured))

    def _compute(self, *shapes: tuple[int, ...]) -> dict[str, Value]:
        by_input = dict(zip(self.measured, shapes, strict=True))
        values = {n.output[0]: _measure(n, by_input[n.input[0]]) for n in self._measures}
        if self._segment:
            self._segment.run(values)
        return {name: read_only(values[name]) for name in self.names}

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
        if dims is not None and min(_measured_dims(node, dims), default=0) >= 0:
            scope.constants[name] = onnx.numpy_helper.from_array(_measure(node, dims), name)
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


def _measured_dims(node: onnx.NodeProto, shape: Sequence[int]) -> Sequence[int]:
    bounds = {attribute.name: attribute.i for attribute in node.attribute}
    return shape[bounds.get("start") : bounds.get("end")]


def _measure(node: onnx.NodeProto, shape: Sequence[int]) -> Array:
    dims = _measured_dims(node, shape)
    return np.array(dims if node.op_type == "Shape" else math.prod(dims), np.int64)
