"""The rows that train a model."""

from functools import partial

import numpy as np

import models
from tools.bench.peers import trainer
from tools.bench.row import GRAPHSHARD, Contender, Feed, Row, Target
from tools.bench.workspace import Workspace

DDP, FSDP, OWN_DP = "PyTorch DDP", "PyTorch FSDP2", "graphshard, dp=2"
ROWS_A_STEP, TOKENS, VOCABULARY = 4, 128, 50257
ADAMW = {"lr": 5e-5, "weight_decay": 0.01}
STEPS_COMPARED = 3


def batches() -> list[Feed]:
    """Enough of them that no contender sees one twice."""
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(64, ROWS_A_STEP, TOKENS))
    return [{"input_ids": x, "attention_mask": np.ones_like(x), "labels": x} for x in ids]


def own(mesh: str) -> Contender:
    source = models.build("distilgpt2") / "model.onnx"
    return Contender(partial(trainer.steps, source, mesh, batches(), ADAMW))


def data_parallel(workspace: Workspace) -> dict[str, Contender]:
    from tools.bench.peers import torch_training

    return {
        DDP: Contender(partial(torch_training.ddp, batches(), ADAMW), processes=2),
        GRAPHSHARD: own("dp=2"),
    }


def fully_sharded(workspace: Workspace) -> dict[str, Contender]:
    from tools.bench.peers import torch_training

    return {
        FSDP: Contender(partial(torch_training.fsdp, batches(), ADAMW), processes=2),
        GRAPHSHARD: own("fsdp=2"),
        OWN_DP: own("dp=2"),
    }


ROWS = [
    Row(
        "train-dp",
        f"distilgpt2, dp=2, a step of AdamW on {ROWS_A_STEP} x {TOKENS} tokens",
        data_parallel,
        [Target(DDP, 1.1)],
        rounds=5,
        warm_up=STEPS_COMPARED,
    ),
    Row(
        "train-fsdp",
        f"distilgpt2, fsdp=2, a step of AdamW on {ROWS_A_STEP} x {TOKENS} tokens",
        fully_sharded,
        [
            Target(FSDP, 1.1),
            Target(FSDP, at_most=1, measure="peak memory"),
            Target(OWN_DP, at_most=0.65, measure="peak memory"),
        ],
        rounds=5,
        warm_up=STEPS_COMPARED,
    ),
]
