"""Checkpoints: a folder for each step, with a safetensors file for each rank that has shards.

The folder is written under a scratch name and renamed when it is whole.
"""

import json
import os
import re
import shutil
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from graphshard.errors import InputError
from graphshard.format.files import check_output, writing

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
KEPT = 2
_SCRATCH = ".partial"
_DISCARDED = ".discarded"
_OWN_FILES = re.compile(r"checkpoint\.json|rank-\d+\.safetensors|ort-training\.checkpoint")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint to resume, as its manifest has it."""

    folder: Path
    model: str
    engine: str
    step: int
    position: Any
    settings: Mapping[str, Any]  # as keywords of Trainer
    selection: Mapping[str, list[str]]  # and `freeze` and `unfreeze`
    engine_state: Mapping[str, Any]
    lineage: frozenset[int]  # its own mark, and those of the earlier ones beside it

    @classmethod
    def find(cls, root: Path) -> Self:
        """`root` is one checkpoint, or a folder of them."""
        folder = [root, *saved_steps(root).values()][-1]
        if folder is root and not (root / MANIFEST).exists():
            raise InputError(f"{root} holds no checkpoint to resume")
        state = read_manifest(folder := folder.absolute())
        earlier = (
            other
            for step, other in saved_steps(folder.parent).items()
            if step < state["step"] and _model_of(other) in (None, state["model"])
        )
        return cls(
            folder,
            state["model"],
            state["engine_name"],
            state["step"],
            state["position"],
            state["settings"],
            state["selection"],
            state["engine"],
            frozenset(mark for mark in map(_mark, (folder, *earlier)) if mark is not None),
        )


def saved_steps(root: Path) -> dict[int, Path]:
    """The checkpoints in `root`, the earliest first."""
    found = (re.fullmatch(r"step-(\d+)", path.name) for path in root.glob("step-*"))
    return dict(sorted((int(match[1]), root / match[0]) for match in found if match))


def scratch_in(root: Path) -> Path:
    return root.absolute() / _SCRATCH


def check_root(root: Path) -> None:
    """Make the folder, and refuse one that takes no files."""
    with writing(root):
        root.mkdir(parents=True, exist_ok=True)
    check_output(root / MANIFEST)


def begin(root: Path, step: int, own: Collection[int]) -> None:
    """Make an empty scratch folder, in place of any that a killed run has left.

    `own` has the marks of this run's checkpoints, which alone `commit` may remove.
    """
    _check_own(root, step, own)
    with writing(root):
        abandon(root)
        scratch_in(root).mkdir(parents=True)


def abandon(root: Path) -> None:
    shutil.rmtree(scratch_in(root), ignore_errors=True)


def commit(root: Path, step: int, state: Mapping[str, Any], own: set[int]) -> None:
    """Give the scratch folder its name, add it to `own`, and remove all but the last two."""
    scratch, target = scratch_in(root), root / f"step-{step:08}"
    _check_own(root, step, own)
    document = {"version": FORMAT_VERSION, "checksum": _checksum_of(state), "state": state}
    content = json.dumps(document).encode()
    with writing(target):
        (scratch / MANIFEST).write_bytes(content)
        sync(scratch / MANIFEST, scratch)
        if target.exists():
            _discard(target)
        scratch.rename(target)
        own.add(zlib.crc32(content))
        sync(root)
        for old in list(saved_steps(root).values())[:-KEPT]:
            if _is_untouched(old):
                _discard(old)


def _check_own(root: Path, step: int, own: Collection[int]) -> None:
    saved = saved_steps(root)
    if (latest := max(saved, default=0)) > step:
        raise InputError(f"{root} has a later checkpoint, of step {latest}: use another folder")
    for folder in saved.values():
        if _mark(folder) not in own:
            raise InputError(
                f"{folder} is no checkpoint of this run: resume from it, or use another folder"
            )
    if step in saved and not _is_untouched(saved[step]):
        raise InputError(f"{saved[step]} has files of yours in it: use another folder")


def _model_of(folder: Path) -> str | None:
    try:
        return str(read_manifest(folder)["model"])
    except InputError:  # damaged, and so of no use to anyone
        return None


def _mark(folder: Path) -> int | None:
    """Tells checkpoints apart, since a manifest has the checksums of all tensors."""
    try:
        return zlib.crc32((folder / MANIFEST).read_bytes())
    except OSError:
        return None


def _is_untouched(folder: Path) -> bool:
    """Whether it holds nothing that the user has put there."""
    return not folder.is_symlink() and all(_OWN_FILES.fullmatch(f.name) for f in folder.iterdir())


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        document = json.loads(path.read_bytes())
        if (version := document["version"]) not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"the checkpoint {folder} has format version {version}, and this graphshard reads "
                f"up to version {FORMAT_VERSION}: upgrade graphshard"
            )
        state: dict[str, Any] = document["state"]
        if document["checksum"] != _checksum_of(state):
            raise ValueError("its checksum is wrong")
        if version == 1:
            settings = {key: state.pop(key) for key in ("optimizer", "seed")}
            settings["amp"] = bool(state["engine"].get("scaler"))
            state |= {"settings": settings, "selection": {}}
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
