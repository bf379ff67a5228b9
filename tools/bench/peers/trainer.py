"""graphshard's Trainer as a plain script uses it. A run is a step, and gives all losses so far."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import graphshard
from tools.bench.row import Feed, Run


@contextmanager
def steps(model: Path, mesh: str, batches: list[Feed], options: dict[str, Any]) -> Iterator[Run]:
    losses, coming = [], itertools.cycle(batches)
    with graphshard.Trainer(model, mesh=mesh, loss="causal-lm", threads=1, **options) as trainer:

        def step() -> list[list[float]]:
            losses.append(trainer.step(next(coming)).loss)
            return [losses]

        yield step
