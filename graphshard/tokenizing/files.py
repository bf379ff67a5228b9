"""The small files that come with a Hugging Face model, from a folder or from the Hub."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub.errors

from graphshard.errors import InputError
from graphshard.format.files import PathLike


class ModelFiles:
    def __init__(self, source: PathLike) -> None:
        """`source` is a folder, the tokenizer.json in one, or a name on the Hugging Face Hub."""
        self._source, path = os.fspath(source), Path(source)
        self.folder = path.parent if path.is_file() else path if path.is_dir() else None
        self.tokenizer = path.name if path.is_file() else "tokenizer.json"
        self.read: set[Path] = set()
        if not self.folder and (path.is_absolute() or self._source.startswith(".")):
            raise InputError(f"cannot load the tokenizer {self._source}: no such file or folder")

    def path(self, name: str) -> Path | None:
        if self.folder:
            return self.folder / name if (self.folder / name).exists() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self._source, name))
        except (FileNotFoundError, huggingface_hub.errors.EntryNotFoundError):
            return None

    def text(self, name: str) -> str | None:
        if not (path := self.path(name)):
            return None
        self.read.add(path)
        return path.read_text("utf-8-sig")

    def json(self, name: str) -> dict[str, Any]:
        with self.failing(f"cannot read the {name} of"):
            return dict(json.loads(self.text(name) or "{}"))

    @contextmanager
    def failing(self, action: str) -> Iterator[None]:
        """The libraries that read these files raise errors of every class, Exception itself too."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            cause = str(error).strip().split("\n")[0]
            raise InputError(f"{action} {self._source}: {cause}") from None
