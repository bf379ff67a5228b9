"""Weights that stay on disk, and reading any weight's shard in pieces of bounded size.

Mapped pages count as resident, so each piece has a mapping of its own, which ends with it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from graphshard.format.manifest import Weight
from graphshard.format.save import ShardReader
from graphshard.format.source_file import SourceFile

PIECE_ELEMENTS = 1 << 22
_OPEN_FILES = 128

Array = NDArray[Any]
# Gives a tensor's elements from a start to a stop, in row-major order.
Run = Callable[[int, int], Array]


class FileTensor(ir.LazyTensor):
    """A tensor whose bytes lie at `offset` in `file`."""

    def __init__(self, file: Path, offset: int, like: ir.TensorProtocol) -> None:
        super().__init__(self._whole, like.dtype, ir.Shape(like.shape.numpy()), name=like.name)
        self.file, self._offset = SourceFile(file), offset

    def run(self, start: int, stop: int) -> Array:
        if self.dtype.bitwidth >= 8:
            width = self.dtype.bitwidth // 8
            return self._map(start * width, stop * width).view(self.dtype.numpy())
        per_byte = 8 // self.dtype.bitwidth
        first, skipped = divmod(start, per_byte)
        data = self._map(first, -(-stop // per_byte))
        packed = ir.PackedTensor(data, self.dtype, shape=[data.size * per_byte])
        return packed.numpy()[skipped : skipped + stop - start]

    def _whole(self) -> ir.TensorProtocol:
        return ir.Tensor(self.run(0, self.size).reshape(self.shape.numpy()), self.dtype)

    def _map(self, start: int, stop: int) -> Array:
        if start == stop:
            return np.empty(0, np.uint8)
        with self.file.opened() as file:
            return np.asarray(np.memmap(file, np.uint8, "r", self._offset + start, stop - start))


class SlicedTensor(ir.LazyTensor):
    """The elements from `start` to `stop` of one dimension of another tensor."""

    def __init__(self, whole: ir.TensorProtocol, dim: int, start: int, stop: int) -> None:
        shape = whole.shape.numpy()
        own = ir.Shape([*shape[:dim], stop - start, *shape[dim + 1 :]])
        super().__init__(self._sliced, whole.dtype, own)
        inner = math.prod(shape[dim + 1 :])
        self.source = whole
        self._view = math.prod(shape[:dim]), shape[dim] * inner
        self._columns = range(start * inner, stop * inner)

    def run(self, read_source: Run, start: int, stop: int) -> Array:
        parts = [np.empty(0, self.dtype.numpy())]
        while start < stop:  # the rest of a row, whole rows, and the start of a row
            row, column = divmod(start, len(self._columns))
            columns = self._columns[column : column + stop - start]
            rows = 1 if column else (stop - start) // len(columns)
            box = slice(row, row + rows), slice(columns.start, columns.stop)
            parts += (piece.flatten() for piece in _boxed(read_source, self._view, box))
            start += rows * len(columns)
        return np.concatenate(parts)

    def _sliced(self) -> ir.TensorProtocol:
        return ir.Tensor(_runs_of(self)(0, self.size).reshape(self.shape.numpy()), self.dtype)


def keep_readable(model: ir.Model) -> ExitStack:
    """Until the result is closed, the model's data outlives a file that is replaced or removed."""
    files: dict[Path, SourceFile] = {}
    with ExitStack() as holder:
        for tensor in _file_tensors(model):
            if tensor.file.path not in files:
                tensor.file.keep(holder if len(files) < _OPEN_FILES else None)
            tensor.file = files.setdefault(tensor.file.path, tensor.file)
        return holder.pop_all()


def check_unchanged(model: ir.Model) -> None:
    """Comes after the last read, since a mapped piece may change after it was checked."""
    for file in {tensor.file.path: tensor.file for tensor in _file_tensors(model)}.values():
        file.check()


def _file_tensors(model: ir.Model) -> Iterator[FileTensor]:
    bodies = model.graph, *(function.graph for function in model.functions.values())
    nodes = (node for body in bodies for node in body.all_nodes())
    attributes = (attribute.value for node in nodes for attribute in node.attributes.values())
    weights = (w.const_value for graph in model.graphs() for w in graph.initializers.values())
    for tensor in *weights, *attributes:
        while isinstance(tensor, SlicedTensor):
            tensor = tensor.source
        if isinstance(tensor, FileTensor):
            yield tensor


def _runs_of(tensor: ir.TensorProtocol) -> Run:
    """A reader for `tensor`. It holds the elements only if they are not in a file."""
    if isinstance(tensor, FileTensor):
        return tensor.run
    if isinstance(tensor, SlicedTensor):
        return partial(tensor.run, _runs_of(tensor.source))
    flat = tensor.numpy().reshape(-1)
    return lambda start, stop: flat[start:stop]


def shard_reader(graph: ir.Graph) -> ShardReader:
    """Gives the bytes of the shards of the initializers of `graph`, as ONNX stores them."""

    @lru_cache(1)  # the shards of one weight are asked for together
    def runs(name: str) -> Run:
        tensor = graph.initializers[name].const_value
        assert tensor is not None
        return lru_cache(1)(_runs_of(tensor))

    def read(weight: Weight, rank: int) -> Iterator[bytes | memoryview]:
        view, box = weight.spec.window(rank)
        if any(run.start == run.stop for run in box):
            return iter(())
        # Every rank's reader is under way at once, so none may hold on to a piece.
        pieces = map(np.ravel, _boxed(runs(weight.name), (1, *view), (slice(0, 1), *box)))
        dtype = ir.DataType(weight.dtype)
        if dtype.bitwidth < 8:
            return _packed(pieces, dtype)
        return map(_as_bytes, pieces)

    return read


def _boxed(
    read: Run, view: tuple[int, ...], box: tuple[slice, ...], base: int = 0
) -> Iterator[Array]:
    """The elements in `box`, in order, of a tensor of shape `view` that starts at `base`."""
    rows, length = range(box[0].start, box[0].stop), math.prod(view[1:])
    if length > PIECE_ELEMENTS:
        for row in rows:
            yield from _boxed(read, view[1:], box[1:], base + row * length)
        return
    for start in rows[:: PIECE_ELEMENTS // length]:
        stop = min(start + PIECE_ELEMENTS // length, rows.stop)
        yield read(base + start * length, base + stop * length).reshape(-1, *view[1:])[:, *box[1:]]


def _as_bytes(piece: Array) -> memoryview:
    return piece.view(np.uint8).data


def _packed(pieces: Iterable[Array], dtype: ir.DataType) -> Iterator[bytes]:
    """A piece may end inside a byte, which the next one then fills."""
    rest = np.empty(0, dtype.numpy())

    def pack(piece: Array) -> bytes:
        nonlocal rest
        joined = np.concatenate([rest, piece])
        whole = joined.size - joined.size % (8 // dtype.bitwidth)
        rest = joined[whole:].copy()
        return ir.Tensor(joined[:whole], dtype).tobytes()

    yield from map(pack, pieces)
    yield ir.Tensor(rest, dtype).tobytes()
