"""The sizes of a model's inputs, as the user gives them, and seeded inputs of those sizes."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.sharded import ShardedModel
from graphshard.input_sizes import Arrays, Inputs, input_lengths
from graphshard.sharding.size import DEFAULT_SIZE, Shape, Size, evaluate, parse, symbol, symbols
from graphshard.sharding.spec import COORDINATE_PREFIX

MAX_MADE_ELEMENTS = 1 << 31
# For each op that looks ids up: the position of the ids, and of their table.
_LOOKUPS = {
    "Gather": [(1, 0)],
    "GatherElements": [(1, 0)],
    "GatherBlockQuantized": [(1, 0)],
    "EmbedLayerNormalization": [(0, 2), (1, 4), (8, 3)],
    "QEmbedLayerNormalization": [(0, 2), (1, 4)],
    "RotaryEmbedding": [(1, 2), (3, 1)],  # onnxruntime's, and ONNX's
}
# For each op whose result has its operands' values, or nearly: which operands.
_PASSES_ON = {
    **dict.fromkeys(("Cast", "CastLike", "Expand", "Flatten", "Identity", "Reshape"), slice(1)),
    **dict.fromkeys(("Slice", "Split", "Squeeze", "Unsqueeze", "Tile", "Transpose"), slice(1)),
    **dict.fromkeys(("Abs", "Clip", "Compress", "Gather", "Mod", "Pad", "Relu"), slice(1)),
    **dict.fromkeys(("Concat", "Max", "Min"), slice(None)),
    "Where": slice(1, None),
}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
_KEEPS_TABLE = {"Cast", "DequantizeLinear", "Identity", *_ARITHMETIC}
_PRODUCT = re.compile("MatMul|Gemm|Conv|Einsum")
_CACHE_SCALE = 0.05  # larger random keys and values make a decoder chaotic
_LEVELS = 256  # of integers that are numbers to compute with, such as pixels


def given_sizes(
    model: ShardedModel, dims: Mapping[str, int] | None, inputs: Inputs | None
) -> dict[str, int]:
    """The manifest's symbols, as far as `inputs` and, above them, `dims` give their sizes."""
    weights = {weight.name for weight in model.manifest.weights}
    declared = {
        value.name: [dim.dim_param for dim in value.type.tensor_type.shape.dim]
        for value in model.proto.graph.input
        if value.name not in weights and not value.name.startswith(COORDINATE_PREFIX)
    }
    places = model.manifest.symbols
    lengths = input_lengths(declared, places, dims, inputs)
    return {name: lengths[place] for name, place in places.items() if place in lengths}


class MadeInputs:
    """Seeded inputs for a plain model. `inferred` shapes, which tie sizes, outrank the declared."""

    def __init__(
        self,
        graph: onnx.GraphProto,
        given: Mapping[str, int],
        batch: int,
        inferred: Mapping[str, Shape],
    ) -> None:
        defaults = {tensor.name for tensor in graph.initializer}
        values = [value for value in graph.input if value.name not in defaults]
        self._shapes = {v.name: inferred.get(v.name) or _declared_shape(v) for v in values}
        self._dtypes = {value.name: _dtype(value) for value in values}
        self._sizes = dict.fromkeys(self._symbols(self._shapes, 1), batch) | dict(given)
        self._masks = {name for name in self._shapes if "mask" in name.lower()}
        self._rows = _table_rows(graph, through_arithmetic=False)
        self._offset_rows = _table_rows(graph, through_arithmetic=True)
        self._factors = _factors(graph)

        discrete = {name for name, dtype in self._dtypes.items() if dtype.kind in "iub"}
        floats = self._symbols(self._shapes) - self._symbols(discrete)
        self._caches = floats - self._symbols(self._shapes, 1) if discrete else set()
        self._tokens = self._symbols(discrete - self._masks) - self._symbols(self._shapes, 1)
        # A decoder's mask is as long as its cache and its new tokens together.
        others = self._symbols(self._shapes.keys() - self._masks)
        self._totals = self._symbols(self._masks) - others - self._sizes.keys()

    def candidates(self) -> Iterator[Arrays]:
        """Inputs from the most searching down, for a model that rejects some or shows nothing."""
        empty = dict.fromkeys(self._caches, 0) | self._sizes
        return self._filled([self._tied(self._sizes), self._tied(empty), self._sizes])

    def decoding_steps(self) -> Iterator[Arrays]:
        """One token after a cache, which some models read only then."""
        if self._caches and self._totals and self._tokens - self._sizes.keys():
            yield from self._filled([self._tied(dict.fromkeys(self._tokens, 1) | self._sizes)])

    def _symbols(self, names: Iterable[str], stop: int | None = None) -> set[str]:
        return {each for n in names for size in self._shapes[n][:stop] for each in symbols(size)}

    def _tied(self, sizes: dict[str, int]) -> dict[str, int]:
        if not self._caches:
            return sizes
        past, new = (
            max((sizes[name] for name in names if name in sizes), default=DEFAULT_SIZE)
            for names in (self._caches, self._tokens)
        )
        return dict.fromkeys(self._totals, past + new) | sizes

    def _filled(self, choices: list[dict[str, int]]) -> Iterator[Arrays]:
        distinct = [sizes for at, sizes in enumerate(choices) if sizes not in choices[:at]]
        for positive, varied in (False, True), (True, True), (False, False), (True, False):
            for sizes in distinct:
                random = np.random.default_rng(0)
                yield {
                    name: self._array(random, name, self._shape(name, sizes), positive, varied)
                    for name in self._shapes
                }

    def _shape(self, name: str, sizes: Mapping[str, int]) -> list[int]:
        shape = [max(evaluate(size, sizes, DEFAULT_SIZE), 0) for size in self._shapes[name]]
        if math.prod(shape) > MAX_MADE_ELEMENTS:
            raise InputError(f"input {name!r} of shape {shape} is too large: lower --dim")
        return shape

    def _array(
        self, random: np.random.Generator, name: str, shape: list[int], positive: bool, varied: bool
    ) -> NDArray[Any]:
        """Integers that are not `varied` are ones or masks, unless they plainly are ids."""
        dtype = self._dtypes[name]
        if dtype.kind not in "iub":
            if name in self._masks:
                return _padding_mask(shape, dtype)
            values = random.random(shape) if positive else random.standard_normal(shape)
            is_cache = self._masks and self._caches & self._symbols([name])
            return np.asarray(values * (_CACHE_SCALE if is_cache else 1), dtype)
        if dtype.kind == "b":
            if varied and name in self._factors - self._masks:
                return np.asarray(random.random(shape) < 0.5)
            return _padding_mask(shape, dtype)
        guess = varied and name not in self._masks
        limits = np.iinfo(dtype)
        if rows := self._rows.get(name) or (guess and self._offset_rows.get(name)):
            # An unknown offset may be added to ids, so a second try leaves room for it.
            rows = rows if name in self._rows or not positive else -(-rows // 2)
            return _spread_ids(random, shape, min(rows, limits.max + 1)).astype(dtype)
        if guess and (
            name in self._factors or len(shape) > 2 or (dtype.itemsize == 1 and shape[1:])
        ):
            low = max(limits.min, -_LEVELS // 2) if dtype.itemsize == 1 else 0
            return np.asarray(random.integers(low, low + _LEVELS, shape), dtype)
        return _padding_mask(shape, dtype)


def _declared_shape(value: onnx.ValueInfoProto) -> Shape:
    def size(at: int, dim: onnx.TensorShapeProto.Dimension) -> Size:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        try:
            return parse(dim.dim_param)
        except ValueError:
            return symbol(dim.dim_param or f"dim_{at}")

    return tuple(itertools.starmap(size, enumerate(value.type.tensor_type.shape.dim)))


def _dtype(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape") or tensor.elem_type == onnx.TensorProto.STRING:
        raise InputError(f"cannot make up the input {value.name!r}: give --inputs")
    return onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)


def _padding_mask(shape: list[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Ones, where each row of a matrix ends in one more zero than the last."""
    array = np.ones(shape, dtype)
    for row in range(1, shape[0] if len(shape) > 1 else 0):
        array[row, ..., max(shape[-1] - row, 1) :] = 0
    return array


def _spread_ids(random: np.random.Generator, shape: list[int], rows: int) -> NDArray[Any]:
    """One id from each equal stretch of a table, so that every shard of it is read."""
    count = math.prod(shape)
    ids = (random.permutation(count) * rows + random.integers(rows, size=count)) // max(count, 1)
    return ids.reshape(shape)


def _sources(node: onnx.NodeProto, through_arithmetic: bool) -> list[str]:
    if through_arithmetic and node.op_type in _ARITHMETIC:
        return list(node.input)
    return node.input[_PASSES_ON.get(node.op_type, slice(0))]


def _factors(graph: onnx.GraphProto) -> set[str]:
    """The values that end up, perhaps scaled, as the first operand of a product."""
    found: set[str] = set()
    for node in reversed(list(ops.walk(graph.node))):
        if _PRODUCT.search(node.op_type):
            found.update(node.input[:1])
        elif found.intersection(node.output):
            found.update(_sources(node, through_arithmetic=True))
    return found


def _table_rows(graph: onnx.GraphProto, through_arithmetic: bool) -> dict[str, int]:
    """For each value that ends up as ids, the length of the shortest table that they index."""
    nodes = list(ops.walk(graph.node))
    tables = {t.name: list(t.dims) for part in ops.graphs(graph) for t in part.initializer}
    for node in nodes:
        if node.op_type == "Constant" and node.attribute[0].t.dims:
            tables[node.output[0]] = list(node.attribute[0].t.dims)
        elif node.op_type in _KEEPS_TABLE and node.input[0] in tables:
            tables[node.output[0]] = tables[node.input[0]]
    rows: dict[str, int] = {}

    def bound(name: str, length: int) -> None:
        rows[name] = min(length, rows.get(name, length))

    for node in reversed(nodes):
        for length in (rows[name] for name in node.output if name in rows):
            for name in _sources(node, through_arithmetic):
                bound(name, length)
        axis = next((each.i for each in node.attribute if each.name in ("axis", "gather_axis")), 0)
        for ids, table in _LOOKUPS.get(node.op_type, []):
            if max(ids, table) < len(node.input):
                for length in tables.get(node.input[table], [])[axis:][:1]:
                    bound(node.input[ids], length)
    return rows
