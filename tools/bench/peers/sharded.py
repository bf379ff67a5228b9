"""graphshard as a plain script uses it: whole inputs in, whole outputs out."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import graphshard
from tools.bench.peers.prompts import prompts
from tools.bench.row import Feed, Run


@contextmanager
def forward(model: Path, feed: Feed) -> Iterator[Run]:
    with graphshard.Session(model, threads=1) as session:
        yield lambda: session.run(None, feed)


@contextmanager
def decode(model: Path, prompt: list[int], count: int, **options: Any) -> Iterator[Run]:
    with graphshard.Session(model, threads=1, **options) as session:
        fresh = prompts(prompt)
        yield lambda: [graphshard.generate(session, next(fresh), max_new_tokens=count).tokens]
