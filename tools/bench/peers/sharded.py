"""graphshard as a plain script uses it: whole inputs in, whole outputs out."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import graphshard
from tools.bench.row import Feed, Run


@contextmanager
def forward(model: Path, feed: Feed) -> Iterator[Run]:
    with graphshard.Session(model, threads=1) as session:
        yield lambda: session.run(None, feed)
