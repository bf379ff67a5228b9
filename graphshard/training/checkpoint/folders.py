"""Checkpoints: a folder for each step, with a safetensors file for each rank that has shards.

The folder is written under a scratch name and renamed when it is whole.
"""

import json
import os
import re
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphshard.errors import InputError
from graphshard.format.files import writing

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
KEPT = 2
_SCRATCH = ".partial"
_DISCARDED = ".discarded"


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
        sync(scratch / MANIFEST, scratch)
        if target.exists():
            _discard(target)
        scratch.rename(target)
        sync(root)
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
        raise damaged(path, error) from None
    return state


def damaged(path: Path, error: Exception) -> InputError:
    return InputError(
        f"the checkpoint file {path} is damaged ({error}): copy it again, or remove "
        f"{path.parent} to resume from an earlier step"
    )


def _checksum_of(state: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())


def _discard(folder: Path) -> None:
    """Rename it first, so that no half of a checkpoint ever has a step's name."""
    aside = folder.with_name(_DISCARDED)
    shutil.rmtree(aside, ignore_errors=True)
    shutil.rmtree(folder.rename(aside))


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
