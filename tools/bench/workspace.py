"""The files that rows make: generated models and sharded ones."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import graphshard


class Workspace:
    """Makes each folder once. With `reuse`, those that an earlier command made are kept."""

    def __init__(self, root: Path, reuse: bool = False) -> None:
        self._root, self._reuse = root, reuse
        self._fresh: set[str] = set()

    def folder(self, name: str, fill: Callable[[Path], object]) -> Path:
        folder = self._root / name
        finished = folder / ".finished"
        if not (finished.exists() and (self._reuse or name in self._fresh)):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            fill(folder)
            finished.touch()
            self._fresh.add(name)
        return folder

    def sharded(self, source: Path, mesh: str, **options: Any) -> Path:
        """The model at `source`, whose folder names it, after `graphshard.rewrite`."""

        def rewrite(folder: Path) -> None:
            graphshard.rewrite(source, folder / "out.onnx", mesh=mesh, **options)

        name = "-".join([source.parent.name, mesh, *map(str, options.values())])
        return self.folder(name, rewrite) / "out.onnx"
