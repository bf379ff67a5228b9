"""Stock onnxruntime, with its defaults: all graph optimizations, an arena, threads that spin."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnxruntime

from tools.bench.row import Feed, Run


def open_session(model: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


@contextmanager
def forward(model: Path, feed: Feed, threads: int = 1) -> Iterator[Run]:
    session = open_session(model, threads)
    yield lambda: session.run(None, feed)
