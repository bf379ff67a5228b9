"""Sharded models that were rewritten on demand, each in a folder that is named by its key.

A folder appears whole, by a rename. A lock lets one process rewrite while the others wait.
"""

import fcntl
import hashlib
import json
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from graphshard.dropin.cache_key import CacheKey, cache_key
from graphshard.errors import InputError
from graphshard.format.files import PathLike, atomic, parse_model, writing
from graphshard.format.sharded import ShardedModel

VARIABLE = "GRAPHSHARD_CACHE"
_MODEL, _WARNINGS = "model.onnx", "warnings.json"


def cached_rewrite(source: PathLike, **request: Any) -> Path:
    """The sharded model that `rewrite` makes with these keywords. Its warnings become Python's."""
    if (rules := request.pop("rules", None)) is not None:
        from graphshard.rules.custom import load_rules

        load_rules(rules)
    key = cache_key(source := Path(source), request)
    entry = _folder() / key.digest
    if not _is_whole(entry):
        with writing(entry.parent), _locked(entry):
            if not _is_whole(entry):
                entry = _fill(entry, key, source, request)
    for warning in json.loads((entry / _WARNINGS).read_bytes()):
        warnings.warn(f"{source.name}: {warning}", stacklevel=3)
    return entry / _MODEL


def forget(model: Path) -> None:
    """Remove what `cached_rewrite` gave."""
    with _locked(model.parent):
        shutil.rmtree(model.parent, ignore_errors=True)


def as_file(content: bytes) -> Path:
    """A model that was given as bytes."""
    parse_model(content, "the model's bytes")
    path = _folder() / f"{hashlib.sha256(content).hexdigest()[:32]}.onnx"
    if not path.is_file() or path.read_bytes() != content:
        with atomic(path) as scratch:
            scratch.write_bytes(content)
    return path


def _folder() -> Path:
    """Nobody else may read the weights in it, or put a model there."""
    root = Path(os.environ.get(VARIABLE) or user_cache_path("graphshard")).expanduser()
    folder, advice = root.absolute() / "rewrites", f"name a folder of your own in {VARIABLE}"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.stat().st_uid != os.geteuid():
            raise InputError(f"the cache {folder} belongs to another user: {advice}")
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)
    except OSError as error:
        raise InputError(f"cannot use the cache {folder}: {error.strerror}; {advice}") from None
    return folder


@contextmanager
def _locked(entry: Path) -> Iterator[None]:
    """The system releases it when a process dies."""
    with entry.with_suffix(".lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _is_whole(entry: Path) -> bool:
    try:
        json.loads((entry / _WARNINGS).read_bytes())
        model = ShardedModel.load(entry / _MODEL)
        for rank in range(model.manifest.mesh.size):
            model.shards(rank)
    except (InputError, OSError, ValueError):
        return False
    return True


def _fill(entry: Path, key: CacheKey, source: Path, request: Mapping[str, Any]) -> Path:
    from graphshard.api.rewrite import rewrite

    scratch = entry.with_suffix(".partial")
    shutil.rmtree(scratch, ignore_errors=True)  # a killed process may have left it
    scratch.mkdir()
    try:
        result = rewrite(source, scratch / _MODEL, **request)
        if cache_key(source, request) != key:
            raise InputError(f"{source} or its plan was changed while in use: start again")
        (scratch / _WARNINGS).write_text(json.dumps(result.warnings))
        if not key.complete:  # so it is rewritten each time, and only its copy is shared
            entry = entry.with_name(f"{entry.name}-{result.manifest.digest}")
        if not _is_whole(entry):
            shutil.rmtree(entry, ignore_errors=True)
            scratch.rename(entry)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return entry
