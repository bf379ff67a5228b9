"""The row that trades time for memory in training."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import graphshard
from tools.bench import stack
from tools.bench.inference import generated
from tools.bench.row import GRAPHSHARD, Contender, Feed, Row, Run, Target
from tools.bench.workspace import Workspace

KEEPING = "graphshard, keeping all"
BLOCKS, TOKENS = 12, 1024


def batch(tokens: int) -> Feed:
    feed = stack.feed(tokens)
    return feed | {"labels": feed["x0"][:, ::-1].copy()}


@contextmanager
def steps(model: Path, recompute: bool) -> Iterator[Run]:
    """A run is a step, and gives its loss and its gradient's norm."""
    with graphshard.Trainer(
        model, mesh="tp=2", loss="mse", lr=5e-5, threads=1, recompute=recompute
    ) as trainer:
        trainer.step(batch(1))  # gradients and the optimizer's state now count as loaded

        def step() -> list[float]:
            result = trainer.step(batch(TOKENS))
            return [result.loss, result.grad_norm]

        yield step


def both_ways(workspace: Workspace) -> dict[str, Contender]:
    model = generated(BLOCKS, workspace)
    return {
        KEEPING: Contender(partial(steps, model, recompute=False)),
        GRAPHSHARD: Contender(partial(steps, model, recompute=True)),
    }


ROWS = [
    Row(
        "train-recompute",
        f"{BLOCKS} blocks, tp=2, a step of AdamW on {TOKENS:,} tokens with `--recompute`",
        both_ways,
        [Target(KEEPING, at_most=1.4), Target(KEEPING, at_most=0.4, measure="activation memory")],
        rounds=2,
        warm_up=1,
    )
]
