"""`--dump`: a folder with the graph after each pass."""

from pathlib import Path

from graphshard.format.files import PathLike, atomic, check_output, writing
from graphshard.passes.finish import snapshot
from graphshard.passes.manager import Passes, PassManager


class Dump:
    """A watcher for a PassManager. Its files may replace none of `others`."""

    def __init__(self, folder: PathLike, passes: Passes, *others: PathLike | None) -> None:
        self._folder = Path(folder)
        names = "load", *(each.name for each in passes)
        self.files = [self._folder / f"{at:02}_{name}.onnx" for at, name in enumerate(names)]
        for file in self.files if self._folder.is_dir() else ():
            check_output(file, *others)

    def __call__(self, manager: PassManager) -> None:
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        with atomic(self.files[manager.done]) as file:
            file.write_bytes(snapshot(manager).SerializeToString())
