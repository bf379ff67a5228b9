"""The rows that run a model once."""

from functools import partial
from pathlib import Path

import numpy as np

import models
from tools.bench import stack
from tools.bench.peers import sharded, stock
from tools.bench.row import GRAPHSHARD, Contender, Feed, Row, Target
from tools.bench.workspace import Workspace

ONE_THREAD, TWO_THREADS = "onnxruntime, 1 thread", "onnxruntime, 2 threads"
DTENSOR, JAX = "PyTorch DTensor", "JAX, 2 host devices"


def text(model: str, tokens: int) -> Feed:
    """The model's first example, repeated to that many tokens."""
    with np.load(models.build(model) / "inputs.npz") as inputs:
        return {name: np.resize(rows[0], (1, tokens)) for name, rows in inputs.items()}


def forward(source: Path, mesh: str, feed: Feed, workspace: Workspace) -> dict[str, Contender]:
    return {
        ONE_THREAD: Contender(partial(stock.forward, source, feed)),
        GRAPHSHARD: Contender(partial(sharded.forward, workspace.sharded(source, mesh), feed)),
    }


def exported(model: str, tokens: int, workspace: Workspace) -> dict[str, Contender]:
    return forward(models.build(model) / "model.onnx", "tp=2", text(model, tokens), workspace)


def bert(tokens: int, workspace: Workspace) -> dict[str, Contender]:
    from tools.bench.peers import dtensor

    source, feed = models.build("bert") / "model.onnx", text("bert", tokens)
    return forward(source, "tp=2", feed, workspace) | {
        TWO_THREADS: Contender(partial(stock.forward, source, feed, threads=2)),
        DTENSOR: Contender(partial(dtensor.bert, feed), processes=2),
    }


def generated(blocks: int, workspace: Workspace) -> Path:
    return workspace.folder(f"stack{blocks}", partial(stack.write, blocks)) / "model.onnx"


def twelve_blocks(tokens: int, workspace: Workspace) -> dict[str, Contender]:
    from tools.bench.peers import jax_stack

    source, feed = generated(12, workspace), stack.feed(tokens)
    return forward(source, "tp=2", feed, workspace) | {
        JAX: Contender(partial(jax_stack.forward, source, feed))
    }


def long_context(workspace: Workspace) -> dict[str, Contender]:
    source, feed = generated(2, workspace), stack.feed(4096)
    # A memory pattern's block comes on top of the first run's arena, and would double the peer's.
    return forward(source, "cp=2", feed, workspace) | {
        ONE_THREAD: Contender(partial(stock.forward, source, feed, patterns=False))
    }


ROWS = [
    Row(
        "bert-512",
        "BERT-base, tp=2, 512 tokens",
        partial(bert, 512),
        [Target(ONE_THREAD, 1.75), Target(TWO_THREADS, at_most=1.05), Target(DTENSOR, 1.4)],
    ),
    Row(
        "bert-16",
        "BERT-base, tp=2, 16 tokens",
        partial(bert, 16),
        [Target(ONE_THREAD, 1.5), Target(TWO_THREADS, 1), Target(DTENSOR, 2)],
    ),
    *(
        Row(
            f"stack-{tokens}",
            f"12 blocks, tp=2, {tokens} token{'s' * (tokens > 1)}",
            partial(twelve_blocks, tokens),
            [Target(JAX, 1), Target(ONE_THREAD)],
        )
        for tokens in (1, 128, 512)
    ),
    Row(
        "long-context",
        "2 blocks, cp=2, 4,096 tokens",
        long_context,
        [Target(ONE_THREAD, 1.7), Target(ONE_THREAD, at_most=0.6, measure="activation memory")],
        rounds=5,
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
