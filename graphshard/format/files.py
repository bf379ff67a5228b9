"""Reading a model file with clear errors, and writing any file atomically."""

import os
import secrets
import shutil
import socket
import stat
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from graphshard.errors import InputError

PathLike = str | os.PathLike[str]
MAX_MODEL_BYTES = 2**31 - 1  # protobuf's limit; larger models keep their weights as external data
LFS_POINTER = b"version https://git-lfs"
_EDIT_BYTES = 1 << 16  # what an edit may add to a small model


def read_model(path: PathLike) -> onnx.ModelProto:
    """The model at `path`, without its external data."""
    return parse_model(read_content(path), path)


def read_content(path: PathLike) -> bytes:
    """The bytes of an .onnx file."""
    path = _as_path(path)
    try:
        if path.stat().st_size > MAX_MODEL_BYTES:
            raise InputError(f"{path} is over ONNX's 2 GB limit: save it with external data")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def parse_model(content: bytes, path: PathLike) -> onnx.ModelProto:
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


def check_output(path: PathLike, *others: PathLike | None) -> None:
    """Refuse, before any work, an output that cannot be written or that would replace one of
    `others`, which the command reads or also writes."""
    path = _as_path(path)
    with writing(path), suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISDIR(path.stat().st_mode):
            raise InputError(f"cannot write {path}: it is a folder")
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"cannot write {path}: it is read-only")
    if is_stream(path):
        return
    folder = follow_link(path).parent
    if not folder.is_dir():
        raise InputError(f"cannot write {path}: the folder {folder} does not exist")
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {path}: the folder {folder} is read-only")
    for other in (_as_path(other) for other in others if other is not None):
        if is_same_file(path, other):
            raise InputError(f"the output {path} is the same file as {other}: choose another name")


def check_room_beside(model: Path) -> None:
    """Refuse an output that could not be opened together with the files beside it."""
    if is_stream(model):
        raise InputError(f"cannot write {model}: the weights go beside it, so give a plain file")
    if not is_same_file((target := follow_link(model)).parent, model.parent):
        raise InputError(
            f"{model} is a link into another folder, and its data can lie in only one: "
            f"give {target} as the output"
        )


def is_same_file(first: Path, second: Path) -> bool:
    """Neither need exist."""
    try:
        return first.samefile(second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)


def is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, which is written to and never replaced."""
    target = follow_link(path)
    return path.exists() and (target.is_symlink() or not target.is_file())


def follow_link(path: Path) -> Path:
    if not path.is_symlink():
        return path
    # The link to an open pipe, such as /dev/stdout, names no file.
    target = Path(os.path.realpath(path))
    return path if path.exists() and not target.exists() else target


def is_needed_by_a_copy(model: Path, files: Collection[Path]) -> bool:
    """Whether a copy of `model` in its folder, edited or not, reads one of its `files`."""
    content, names = model.read_bytes(), [os.fsencode(file.name) for file in files]
    for other in model.parent.iterdir():
        with suppress(OSError):
            if (
                other.is_file()
                and len(content) // 2 <= other.stat().st_size <= 2 * len(content) + _EDIT_BYTES
                and other.resolve() != model.resolve()
                and other not in files
                and not other.name.endswith(".partial")
            ):
                copy = other.read_bytes()
                if copy == content or any(name in copy for name in names):
                    return True
    return False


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

    Unless the model is put in place, no file changes. The block may still change `paths`.
    Once it is in place, the `earlier` model's other files are removed, unless a copy needs them.
    A link is followed, and all files get the permissions of the model that they replace.
    """
    given = paths[-1]
    with writing(given):
        if len(paths) > 1:
            check_room_beside(given)
        if is_stream(given):
            with tempfile.TemporaryDirectory(prefix="graphshard-") as folder:
                yield [whole := Path(folder, "output")]
                with whole.open("rb") as source, given.open("wb") as stream:
                    shutil.copyfileobj(source, stream)
            return
        model = follow_link(given)
        scratches = [scratch_beside(model) for _ in paths]
        new: list[Path] = []
        backups: dict[Path, Path] = {}
        _remove_abandoned(model)
        try:
            for scratch in scratches:  # a private file's successor is private from the start
                scratch.touch(0o600 if model.exists() else 0o666)
            default = (model if model.exists() else scratches[-1]).stat()
            yield scratches
            targets = [*paths[:-1], model]
            stale = set(earlier).difference(targets)
            if stale and is_needed_by_a_copy(model, stale):
                stale.clear()
            new = [path for path in targets if not path.exists()]
            for scratch, path in zip(scratches, targets, strict=True):
                _set_permissions(scratch, path.stat() if path.exists() else default)
            backups = {path: scratch_beside(model) for path in paths[:-1] if path.exists()}
            for path, backup in backups.items():
                with suppress(OSError):  # not every file system has hard links
                    backup.hardlink_to(path)
            for scratch, path in zip(scratches, targets, strict=True):
                scratch.replace(path)
        finally:
            if scratches[-1].exists():
                scratches += new
                for path, backup in backups.items():
                    with suppress(OSError):
                        backup.rename(path)
            for scratch in *scratches, *backups.values():
                scratch.unlink(missing_ok=True)
        for path in stale:
            path.unlink(missing_ok=True)


def _set_permissions(path: Path, like: os.stat_result) -> None:
    """As far as the user and the file system allow."""
    for owner in -1, like.st_uid:
        with suppress(OSError):
            os.chown(path, owner, like.st_gid)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(like.st_mode))
