"""Work that starts from a model's file: loading it, or rewriting it."""

import functools
import gc
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import graphshard
from tools.bench.peers.stock import open_session
from tools.bench.row import Run

_LOAD = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"


@contextmanager
def load(model: Path) -> Iterator[Run]:
    def run() -> list[object]:
        open_session(model, threads=2)
        return []

    yield run


@contextmanager
def load_command(model: Path) -> Iterator[Run]:
    def run() -> list[object]:
        _python("-c", _LOAD, model)
        return []

    yield run


@contextmanager
def rewrite(model: Path, mesh: str) -> Iterator[Run]:
    """After the imports, but with nothing remembered from the run before."""
    call, kind = graphshard.rewrite, type(functools.cache(print))
    caches = [
        each
        for each in gc.get_objects()
        if isinstance(each, kind) and each.__module__.startswith("graphshard")
    ]

    def write(output: Path) -> None:
        for cache in caches:
            cache.cache_clear()
        call(model, output, mesh=mesh)

    yield _writing(write)


@contextmanager
def rewrite_command(model: Path, mesh: str) -> Iterator[Run]:
    command = "-m", "graphshard", "rewrite", model
    yield _writing(lambda output: _python(*command, output, "--mesh", mesh))


def _writing(write: Callable[[Path], None]) -> Run:
    """Removing the files counts in the time, as freeing a session does."""

    def run() -> list[object]:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder, "out.onnx"))
        return []

    return run


def _python(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
