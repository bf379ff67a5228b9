"""The tensors of a checkpoint: a safetensors file for each rank that has shards."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy

from graphshard.errors import InputError, RunError
from graphshard.format.files import writing
from graphshard.format.manifest import spec_from_json, spec_to_json
from graphshard.runtime.execute.shards import holders
from graphshard.runtime.values import Array, to_host
from graphshard.sharding import Mesh, ShardingSpec
from graphshard.sharding.size import static
from graphshard.training.checkpoint.folders import damaged, sync
from graphshard.training.worker.tensors import Tensors
from graphshard.training.worker.windows import ShardWindow, pieces_of

# The mesh, and for each rank the spec and checksum of each shard in its file.
Contents: TypeAlias = Mapping[str, Any]
_LENGTH_BYTES = 8


def write_shards(folder: Path, tensors: Tensors, keys: Sequence[str]) -> dict[str, Any]:
    """Write the shards that no earlier rank has. Returns this rank's entry in the contents."""
    number = tensors.rank.number
    own = {key: to_host(tensors[key]) for key in keys if number in tensors.writers(key)}
    for key, shard in own.items():
        if not all(np.isfinite(shard.reshape(-1)[run]).all() for run in pieces_of(shard.size)):
            raise RunError(f"{key!r} is no longer finite, so no checkpoint is written: lower --lr")
    if own:
        path = _file(folder, number)
        with writing(path):
            try:
                safetensors.numpy.save_file(own, path)
            except safetensors.SafetensorError as error:
                raise OSError(error) from None
            sync(path)
    return {
        key: {"spec": spec_to_json(tensors.specs[key]), "crc32": _crc(shard)}
        for key, shard in own.items()
    }


def read_shards(folder: Path, contents: Contents, tensors: Tensors, keys: Sequence[str]) -> None:
    """A piece at a time. On the mesh that wrote them, a rank reads only its own shards."""
    mesh, ranks = Mesh(contents["mesh"]), contents["ranks"]
    firsts = {key: rank for rank in reversed(range(len(ranks))) for key in ranks[rank]}
    if differing := sorted(set(keys) ^ set(firsts)):
        raise InputError(
            f"the checkpoint {folder} and this run differ in whether they train {differing[0]!r}: "
            "use the same --freeze, --unfreeze and --momentum"
        )
    file_of = cache(lambda rank: _File(_file(folder, rank), ranks[rank]))
    for key in filter(tensors.__contains__, keys):
        saved = spec_from_json(ranks[firsts[key]][key]["spec"], mesh)
        sources = holders(saved, firsts[key])
        if saved == tensors.specs[key]:
            own = mesh.coordinates(tensors.rank.number)
            position = {axis: own[axis] for axis in saved.axes}
            sources = (mesh.rank(mesh.coordinates(firsts[key]) | position),)
        _restore(tensors, key, saved, {rank: file_of(rank) for rank in sources})


class _File:
    """Reads runs of shards. safetensors itself would map the file, and cut only whole rows."""

    def __init__(self, path: Path, entries: Mapping[str, Any]) -> None:
        self._path, self._entries = path, entries
        with self._reading(), safetensors.safe_open(path, "np"), path.open("rb") as file:
            self._header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
            self._start = file.tell()

    def read(self, key: str, run: slice, dtype: np.dtype[Any]) -> Array:
        with self._reading():
            offset = self._start + self._header[key]["data_offsets"][0] + run.start * dtype.itemsize
            length = run.stop - run.start
            return np.fromfile(self._path, dtype, length, offset=offset).reshape(length)

    def check(self, key: str, crc: int) -> None:
        if crc != self._entries[key]["crc32"]:
            raise damaged(self._path, ValueError(f"the checksum of {key!r} is wrong"))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
            raise damaged(self._path, error) from None


def _restore(tensors: Tensors, key: str, saved: ShardingSpec, files: Mapping[int, _File]) -> None:
    windows, crcs = {rank: ShardWindow(saved, rank) for rank in files}, dict.fromkeys(files, 0)
    for span in pieces_of(math.prod(static(saved.shape))):
        piece = np.empty(span.stop - span.start, tensors.dtypes[key])
        for rank, window in windows.items():
            run = files[rank].read(key, window.run(piece, span.start), piece.dtype)
            crcs[rank] = _crc(run, crcs[rank])
            window.give(run, piece, span.start)
        tensors.fill(key, piece, span.start)
    for rank, crc in crcs.items():
        files[rank].check(key, crc)


def _file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.safetensors"


def _crc(array: Array, earlier: int = 0) -> int:
    return zlib.crc32(array.ravel().view(np.uint8).data, earlier)
