"""The sizes of a model's inputs, as the user gives them, and seeded inputs of those sizes."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.sharded import ShardedModel
from graphshard.input_sizes import DEFAULT_SIZE, Arrays, Inputs, input_lengths
from graphshard.sharding.size import Shape, Size, evaluate, parse, symbol, symbols
from graphshard.sharding.spec import COORDINATE_PREFIX

MAX_MADE_ELEMENTS = 1 << 31
# For each op that looks ids up: the position of the ids, and of their table.
_LOOKUPS = {
    "Gather": [(1, 0)],
    "GatherBlockQuantized": [(1, 0)],
    "EmbedLayerNormalization": [(0, 2), (1, 4), (8, 3)],
}
_KEEPS_IDS = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}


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


def made_inputs(
    graph: onnx.GraphProto, given: Mapping[str, int], batch: int, inferred: Mapping[str, Shape]
) -> Iterator[Arrays]:
    """Seeded inputs for a plain model, and others in case the model rejects the first.

    `inferred` shapes, which say how sizes are tied, outrank the declared ones.
    Floats are normal. Integers that index a table lie within it. Other integers and bools are
    ones; where they are matrices, rows end in zeros as a padding mask's do.
    """
    defaults = {tensor.name for tensor in graph.initializer}
    values = [value for value in graph.input if value.name not in defaults]
    shapes = {value.name: inferred.get(value.name) or _declared_shape(value) for value in values}
    dtypes = {value.name: _dtype(value) for value in values}

    def symbols_of(names: Iterable[str], stop: int | None = None) -> set[str]:
        return {each for name in names for size in shapes[name][:stop] for each in symbols(size)}

    sizes = dict.fromkeys(symbols_of(shapes, 1), batch) | dict(given)
    # A mask's length is that of the new tokens and the cache together: true of an empty cache.
    discrete = [name for name in shapes if dtypes[name].kind in "iub"]
    caches = symbols_of(shapes) - symbols_of(discrete) - sizes.keys() if discrete else set()
    rows = _table_rows(graph)
    for choice in [sizes, sizes | dict.fromkeys(caches, 0)][: 1 + bool(caches)]:
        random = np.random.default_rng(0)
        arrays = {}
        for name, shape in shapes.items():
            lengths = [max(evaluate(size, choice, DEFAULT_SIZE), 0) for size in shape]
            if math.prod(lengths) > MAX_MADE_ELEMENTS:
                raise InputError(f"input {name!r} of shape {lengths} is too large: lower --dim")
            arrays[name] = _array(random, lengths, dtypes[name], rows.get(name))
        yield arrays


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


def _array(
    random: np.random.Generator, shape: list[int], dtype: np.dtype[Any], rows: int | None
) -> NDArray[Any]:
    if dtype.kind not in "iub":
        return np.asarray(random.standard_normal(shape), dtype)
    if rows and dtype.kind != "b":
        return np.asarray(random.integers(min(rows, np.iinfo(dtype).max), size=shape), dtype)
    array = np.ones(shape, dtype)
    if len(shape) == 2:
        for row in range(1, shape[0]):
            array[row, max(shape[1] - row, 1) :] = 0
    return array


def _table_rows(graph: onnx.GraphProto) -> dict[str, int]:
    """For each value that ends up as ids, the length of the shortest table that they index."""
    tables = {tensor.name: tensor.dims for part in ops.graphs(graph) for tensor in part.initializer}
    rows: dict[str, int] = {}

    def bound(name: str, length: int) -> None:
        rows[name] = min(length, rows.get(name, length))

    for node in reversed(list(ops.walk(graph.node))):
        if node.op_type in _KEEPS_IDS and node.output[0] in rows:
            bound(node.input[0], rows[node.output[0]])
        axis = next((each.i for each in node.attribute if each.name in ("axis", "gather_axis")), 0)
        for ids, table in _LOOKUPS.get(node.op_type, []):
            if ids < len(node.input) and table < len(node.input) and node.input[table] in tables:
                bound(node.input[ids], tables[node.input[table]][axis])
    return rows
