"""The rows that train a model."""

from functools import partial
from pathlib import Path

import numpy as np

import graphshard
import models
from tools.bench.peers import trainer
from tools.bench.row import GRAPHSHARD, Contender, Feed, Row, Target
from tools.bench.workspace import Workspace

DDP, FSDP, OWN_DP = "PyTorch DDP", "PyTorch FSDP2", "graphshard, dp=2"
PEFT = "peft with DDP"
ROWS_A_STEP, TOKENS, VOCABULARY = 4, 128, 49152  # the smaller of the two models'
ADAMW = {"lr": 5e-5, "weight_decay": 0.01}
LORA = {"lora": 8, "lora_alpha": 16}
STEPS_COMPARED = 3


def batches() -> list[Feed]:
    """Enough of them that no contender sees one twice."""
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(64, ROWS_A_STEP, TOKENS))
    return [{"input_ids": x, "attention_mask": np.ones_like(x), "labels": x} for x in ids]


def own(mesh: str, model: str = "distilgpt2", **options: int) -> Contender:
    source = models.build(model) / "model.onnx"
    return Contender(partial(trainer.steps, source, mesh, batches(), ADAMW | options))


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


def adapted(model: str, workspace: Workspace) -> dict[str, Contender]:
    from tools.bench.peers import torch_training

    def save_start(folder: Path) -> None:
        source = models.build("smollm2") / "model.onnx"
        with graphshard.Trainer(source, mesh="dp=1", loss="causal-lm", lora=LORA["lora"]) as start:
            start.save(folder / "start.onnx", adapter=folder / "start.onnx_adapter")

    start = workspace.folder("lora-start", save_start) / "start.onnx_adapter"
    peer = partial(torch_training.lora, batches(), ADAMW, LORA, start)
    return {PEFT: Contender(peer, processes=2), GRAPHSHARD: own("dp=2", model, **LORA)}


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
    Row(
        "train-lora",
        f"SmolLM2, dp=2, a step of LoRA on {ROWS_A_STEP} x {TOKENS} tokens",
        partial(adapted, "smollm2"),
        [Target(PEFT, 1.2)],
        rounds=5,
        warm_up=STEPS_COMPARED,
    ),
    Row(
        "train-lora-int4",
        "the same on SmolLM2 in int4",
        partial(adapted, "genai_int4"),
        [Target(PEFT, at_most=0.5, measure="peak memory"), Target(PEFT)],
        rounds=3,
        warm_up=STEPS_COMPARED,
        tolerance=0.05,  # the peer has the weights from before they were quantized
    ),
]
