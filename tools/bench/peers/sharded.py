"""graphshard as a plain script uses it: whole inputs in, whole outputs out."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import graphshard
from tools.bench.peers import greedy
from tools.bench.row import Feed, Run


@contextmanager
def forward(model: Path, feed: Feed) -> Iterator[Run]:
    with graphshard.Session(model, threads=1) as session:
        yield lambda: session.run(None, feed)


@contextmanager
def decode(model: Path, prompt: list[int], count: int) -> Iterator[Run]:
    with graphshard.Session(model, threads=1) as session:

        def step(feed: Feed, past: dict[str, Any]) -> list[Any]:
            return session.run(None, feed | past, keep=["present.*"])

        empty = greedy.empty_cache(session.get_inputs())
        yield lambda: greedy.decode(step, empty, prompt, count)
