"""The rows that generate text."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np

import graphshard
import models
from tools.bench.inference import ONE_THREAD, TWO_THREADS
from tools.bench.peers import genai, llama_cpp, sharded, stock, two_hosts
from tools.bench.row import GRAPHSHARD, BenchError, Contender, Row, Target
from tools.bench.workspace import Workspace
from tools.hosts import NEEDS, can_make_hosts

GENAI, GENAI_ALONE = "onnxruntime-genai, 2 threads", "onnxruntime-genai, 1 thread"
LLAMA_CPP = "llama.cpp without AVX, 2 threads"  # as conda-forge builds it
PROMPT_TOKENS, LONG_PROMPT_TOKENS, NEW_TOKENS = 16, 512, 64
Contenders = dict[str, Contender]


def prompt_of(model: str, tokens: int) -> list[int]:
    """Some of the model's own tokens, repeated to that many."""
    with np.load(models.build(model) / "inputs.npz") as inputs:
        return list(map(int, np.resize(inputs["input_ids"], tokens)))


def split(model: str, workspace: Workspace) -> Path:
    """A row split moves int4's logits, and so its tokens. `verify` stands in for comparing them."""
    folder = models.build(model)
    path = workspace.sharded(folder / "model.onnx", "tp=2")

    def verify(_: Path) -> None:
        if not (found := graphshard.verify(folder / "model.onnx", path, folder / "inputs_odd.npz")):
            raise BenchError(f"the sharded {model} is wrong: {found}")

    workspace.folder(f"{model}-verified", verify)
    return path


def distilgpt2(workspace: Workspace) -> Contenders:
    source = models.build("distilgpt2_kv") / "model.onnx"
    work = prompt_of("distilgpt2_kv", PROMPT_TOKENS), NEW_TOKENS
    return {
        ONE_THREAD: Contender(partial(stock.decode, source, *work)),
        GRAPHSHARD: Contender(partial(sharded.decode, workspace.sharded(source, "tp=2"), *work)),
        TWO_THREADS: Contender(partial(stock.decode, source, *work, threads=2)),
    }


def built(model: str, tokens: int, count: int, workspace: Workspace) -> Contenders:
    folder, work = models.build(model), (prompt_of(model, tokens), count)
    contenders = {
        GENAI: Contender(partial(genai.decode, folder, *work)),
        GRAPHSHARD: Contender(partial(sharded.decode, split(model, workspace), *work)),
    }
    if model == "genai_int4" and shutil.which("micromamba"):
        from models.decoders import smollm2_snapshot

        program = workspace.folder("llama.cpp", llama_cpp.install)
        converted = workspace.folder(
            f"{model}-gguf", partial(llama_cpp.convert, smollm2_snapshot())
        )
        contenders[LLAMA_CPP] = Contender(partial(llama_cpp.decode, program, converted, *work))
    return contenders


def on_hosts(workspace: Workspace) -> Contenders:
    if not can_make_hosts():
        raise BenchError(f"two hosts need {NEEDS}")
    model = "genai_llama1b"
    work = prompt_of(model, PROMPT_TOKENS), NEW_TOKENS
    return {
        GENAI_ALONE: Contender(partial(genai.decode, models.build(model), *work, threads=1)),
        GRAPHSHARD: Contender(partial(two_hosts.decode, split(model, workspace), *work)),
    }


ROWS = [
    Row(
        "decode-int4",
        f"SmolLM2 in int4, tp=2, {NEW_TOKENS} tokens",
        partial(built, "genai_int4", PROMPT_TOKENS, NEW_TOKENS),
        [Target(GENAI, 0.85), Target(LLAMA_CPP)],
        rounds=9,
        tolerance=None,
    ),
    Row(
        "decode-fp32",
        f"SmolLM2 in float32, tp=2, {NEW_TOKENS} tokens",
        partial(built, "genai_fp32", PROMPT_TOKENS, NEW_TOKENS),
        [Target(GENAI, 1)],
    ),
    Row(
        "decode-gpt2",
        f"distilgpt2, tp=2, {NEW_TOKENS} tokens",
        distilgpt2,
        [Target(ONE_THREAD, 1.5), Target(TWO_THREADS, 1.05)],
    ),
    Row(
        "decode-1b",
        f"a Llama of 1.07 B weights in int4, tp=2, {NEW_TOKENS} tokens",
        partial(built, "genai_llama1b", PROMPT_TOKENS, NEW_TOKENS),
        [Target(GENAI, 1)],
        rounds=5,
        tolerance=None,
    ),
    Row(
        "decode-hosts",
        "the same on two hosts of one core, over TCP",
        on_hosts,
        [Target(GENAI_ALONE), Target(GENAI_ALONE, at_most=1, measure="peak memory")],
        rounds=3,
        warm_up=1,
        tolerance=None,
    ),
    Row(
        "first-token",
        f"SmolLM2 in int4, tp=2, the first token after {LONG_PROMPT_TOKENS}",
        partial(built, "genai_int4", LONG_PROMPT_TOKENS, 1),
        [Target(GENAI), Target(LLAMA_CPP)],
        tolerance=None,
    ),
]
