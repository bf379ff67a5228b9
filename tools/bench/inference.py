"""The rows that run a model."""

from functools import partial

import numpy as np

import models
from tools.bench.peers import sharded, stock
from tools.bench.row import GRAPHSHARD, Contender, Feed, Row, Target
from tools.bench.workspace import Workspace

ONE_THREAD, TWO_THREADS = "onnxruntime, 1 thread", "onnxruntime, 2 threads"


def text(model: str, tokens: int) -> Feed:
    """The model's first example, repeated to that many tokens."""
    with np.load(models.build(model) / "inputs.npz") as inputs:
        return {name: np.resize(rows[0], (1, tokens)) for name, rows in inputs.items()}


def exported(model: str, tokens: int, workspace: Workspace) -> dict[str, Contender]:
    source, feed = models.build(model) / "model.onnx", text(model, tokens)
    return {
        ONE_THREAD: Contender(partial(stock.forward, source, feed)),
        GRAPHSHARD: Contender(partial(sharded.forward, workspace.sharded(source, "tp=2"), feed)),
    }


def bert(tokens: int, workspace: Workspace) -> dict[str, Contender]:
    source, feed = models.build("bert") / "model.onnx", text("bert", tokens)
    return exported("bert", tokens, workspace) | {
        TWO_THREADS: Contender(partial(stock.forward, source, feed, threads=2)),
    }


ROWS = [
    Row(
        "bert-512",
        "BERT-base, tp=2, 512 tokens",
        partial(bert, 512),
        [Target(ONE_THREAD, 1.75), Target(TWO_THREADS, at_most=1.05)],
    ),
    Row(
        "bert-16",
        "BERT-base, tp=2, 16 tokens",
        partial(bert, 16),
        [Target(ONE_THREAD, 1.5), Target(TWO_THREADS, at_most=1.05)],
    ),
    Row(
        "minilm-512",
        "MiniLM, tp=2, 512 tokens",
        partial(exported, "minilm", 512),
        [Target(ONE_THREAD, 1.5)],
    ),
    Row(
        "distilgpt2-512",
        "distilgpt2, tp=2, 512 tokens",
        partial(exported, "distilgpt2", 512),
        [Target(ONE_THREAD, 1.5)],
    ),
]
