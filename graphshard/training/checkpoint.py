"""Checkpoints: a folder for each step, with a safetensors file for each rank that has shards.

The folder is written under a scratch name and renamed when it is whole.
"""

import json
import os
import re
import shutil
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy

from graphshard.errors import InputError, RunError
from graphshard.format.files import writing
from graphshard.format.manifest import spec_from_json, spec_to_json
from graphshard.runtime.shards import assemble, holders
from graphshard.runtime.values import Array, to_host
from graphshard.sharding import Mesh
from graphshard.training.tensors import Tensors

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
KEPT = 2
_SCRATCH = ".partial"
_DISCARDED = ".discarded"
# The mesh, and for each rank the spec and checksum of each shard in its file.
Contents: TypeAlias = Mapping[str, Any]


def saved_steps(root: Path) -> dict[int, Path]:
    """The checkpoints in `root`, the earliest first."""
    found = (re.fullmatch(r"step-(\d+)", path.name) for path in root.glob("step-*"))
    return dict(sorted((int(match[1]), root / match[0]) for match in found if match))


def scratch_in(root: Path) -> Path:
    return root.absolute() / _SCRATCH


def begin(root: Path, step: int, model: str) -> None:
    """Make an empty scratch folder, in place of any that a killed run has left."""
    if (latest := max(saved_steps(root), default=0)) > step:
        raise InputError(f"{root} has a later checkpoint, of step {latest}: use another folder")
    for folder in saved_steps(root).values():  # `commit` removes the old ones
        if not (folder / MANIFEST).exists() or _model_of(folder) not in (None, model):
            raise InputError(f"{folder} is no checkpoint of this model: use another folder")
    with writing(root):
        shutil.rmtree(scratch_in(root), ignore_errors=True)
        scratch_in(root).mkdir(parents=True)


def _model_of(folder: Path) -> str | None:
    try:
        return str(read_manifest(folder)["model"])
    except InputError:  # damaged, and so of no use to anyone
        return None


def commit(root: Path, step: int, state: Mapping[str, Any]) -> None:
    scratch, target = scratch_in(root), root / f"step-{step:08}"
    document = {"version": FORMAT_VERSION, "checksum": _checksum_of(state), "state": state}
    with writing(target):
        (scratch / MANIFEST).write_text(json.dumps(document))
        _sync(scratch / MANIFEST, scratch)
        if target.exists():
            _discard(target)
        scratch.rename(target)
        _sync(root)
        for old in list(saved_steps(root).values())[:-KEPT]:
            _discard(old)


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        document = json.loads(path.read_bytes())
        if (version := document["version"]) != FORMAT_VERSION:
            raise InputError(
                f"the checkpoint {folder} has format version {version}, and this graphshard reads "
                f"version {FORMAT_VERSION}: upgrade graphshard"
            )
        state: dict[str, Any] = document["state"]
        if document["checksum"] != _checksum_of(state):
            raise ValueError("its checksum is wrong")
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise _damaged(path, error) from None
    return state


def write_shards(folder: Path, tensors: Tensors, keys: Sequence[str]) -> dict[str, Any]:
    """Write the shards that no earlier rank has. Returns this rank's entry in the contents."""
    number = tensors.rank.number
    own = {key: to_host(tensors[key]) for key in keys if number in tensors.writers(key)}
    for key, shard in own.items():
        if not np.isfinite(shard).all():
            raise RunError(f"{key!r} is no longer finite, so no checkpoint is written: lower --lr")
    if own:
        path = _file(folder, number)
        with writing(path):
            try:
                safetensors.numpy.save_file(own, path)
            except safetensors.SafetensorError as error:
                raise OSError(error) from None
            _sync(path)
    return {
        key: {"spec": spec_to_json(tensors.specs[key]), "crc32": _crc(shard)}
        for key, shard in own.items()
    }


def read_shards(folder: Path, contents: Contents, tensors: Tensors, keys: Sequence[str]) -> None:
    """On the mesh that wrote it, a rank reads its own shards; on another, a tensor at a time."""
    mesh, ranks, number = Mesh(contents["mesh"]), contents["ranks"], tensors.rank.number
    firsts = {key: rank for rank in reversed(range(len(ranks))) for key in ranks[rank]}
    if differing := sorted(set(keys) ^ set(firsts)):
        raise InputError(
            f"the checkpoint {folder} and this run differ in whether they train {differing[0]!r}: "
            "use the same --freeze, --unfreeze and --momentum"
        )
    with ExitStack() as files:
        opened = cache(lambda path: files.enter_context(safetensors.safe_open(path, "np")))

        def read(key: str, rank: int) -> Array:
            try:
                shard: Array = opened(_file(folder, rank)).get_tensor(key)
                if _crc(shard) != ranks[rank][key]["crc32"]:
                    raise ValueError(f"the checksum of {key!r} is wrong")
            except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
                raise _damaged(_file(folder, rank), error) from None
            return shard

        for key in filter(tensors.__contains__, keys):
            first, spec = firsts[key], tensors.specs[key]
            saved = spec_from_json(ranks[first][key]["spec"], mesh)
            if saved == spec:
                position = {a: at for a, at in mesh.coordinates(number).items() if a in spec.axes}
                shard = read(key, mesh.rank(mesh.coordinates(first) | position))
            else:
                dtype = to_host(tensors[key]).dtype
                shard = spec.shard(
                    assemble(saved, holders(saved, first), partial(read, key), dtype), number
                )
            tensors.put(key, spec, tensors.stages[key], shard)


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(
        f"the checkpoint file {path} is damaged ({error}): copy it again, or remove "
        f"{path.parent} to resume from an earlier step"
    )


def _file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.safetensors"


def _crc(array: Array) -> int:
    described = f"{array.dtype} {array.shape}".encode()
    return zlib.crc32(array.ravel().view(np.uint8).data, zlib.crc32(described))


def _checksum_of(state: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())


def _discard(folder: Path) -> None:
    """Rename it first, so that no half of a checkpoint ever has a step's name."""
    aside = folder.with_name(_DISCARDED)
    shutil.rmtree(aside, ignore_errors=True)
    shutil.rmtree(folder.rename(aside))


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
