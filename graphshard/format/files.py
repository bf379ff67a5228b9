"""Reading a model file with clear errors, and writing any file atomically."""

import os
import secrets
import socket
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from graphshard.errors import InputError

PathLike = str | os.PathLike[str]
MAX_MODEL_BYTES = 2**31 - 1  # protobuf's limit; larger models keep their weights as external data
LFS_POINTER = b"version https://git-lfs"


def read_model(path: PathLike) -> onnx.ModelProto:
    """The model at `path`, without its external data."""
    path = _as_path(path)
    try:
        if path.stat().st_size > MAX_MODEL_BYTES:
            raise InputError(f"{path} is over ONNX's 2 GB limit: save it with external data")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not content:
        raise InputError(f"{path} is empty: download or export the model again")
    if content.startswith(LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer, not a model: run `git lfs pull`")
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.ir_version and model.graph.output and model.opset_import):
        raise InputError(f"{path} is truncated or not an ONNX model: download or export it again")
    return model


def check_output(path: PathLike, *sources: PathLike) -> None:
    """Refuse, before any work, an output that cannot be written or that would replace a source."""
    path = _as_path(path)
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
    for source in map(_as_path, sources):
        both_exist = path.exists() and source.exists()
        if path.samefile(source) if both_exist else path.resolve() == source.resolve():
            raise InputError(f"the output {path} is the same file as {source}: choose another name")


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        hint = ": save it with onnx.save first" if isinstance(path, onnx.ModelProto) else ""
        raise InputError(f"give a file's path, not a value of type {type(path).__name__}{hint}")
    return Path(path)


def scratch_beside(path: Path) -> Path:
    return path.with_name(f"{_scratch_prefix(path)}{os.getpid()}-{secrets.token_hex(6)}.partial")


def _scratch_prefix(path: Path) -> str:
    return f".graphshard-{zlib.crc32(os.fsencode(socket.gethostname() + path.name)):08x}-"


def _remove_abandoned(path: Path) -> None:
    """Remove the scratch files of a process of this host that was killed while it wrote `path`."""
    prefix = _scratch_prefix(path)
    for scratch in path.parent.glob(f"{prefix}*.partial"):
        with suppress(OSError, ValueError, OverflowError):
            if _has_ended(int(scratch.name.removeprefix(prefix).partition("-")[0])):
                scratch.unlink()


def _has_ended(process: int) -> bool:
    try:
        os.kill(process, 0)  # sends nothing
    except ProcessLookupError:
        return True
    return False


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn a failure to write `path`, such as a full disk, into a clear error."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """A scratch path to write, which replaces `path` only if the block succeeds."""
    with atomic_together([Path(path)]) as (scratch,):
        yield scratch


@contextmanager
def atomic_together(paths: list[Path], earlier: Iterable[Path] = ()) -> Iterator[list[Path]]:
    """A scratch path for each of `paths`: the files that a model names, and last the model.

    Unless the model is put in place, no new file stays. The block may still change `paths`.
    Once it is in place, the `earlier` model's other files are removed.
    """
    scratches = [scratch_beside(paths[-1]) for _ in paths]
    new: list[Path] = []
    with writing(paths[-1]):
        _remove_abandoned(paths[-1])
        try:
            yield scratches
            new = [path for path in paths if not path.exists()]
            for scratch, path in zip(scratches, paths, strict=True):
                scratch.replace(path)
        finally:
            if scratches[-1].exists():
                scratches += new
            for scratch in scratches:
                scratch.unlink(missing_ok=True)
        for stale in set(earlier).difference(paths):
            stale.unlink(missing_ok=True)
