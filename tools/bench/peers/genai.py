"""onnxruntime-genai, on the folder that its own builder wrote."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxruntime_genai as genai

from tools.bench.peers.prompts import prompts
from tools.bench.row import Run

_UNUSED_TOKEN = 3  # of SmolLM2; as the end of text, it lets every run go to its length


def open_model(folder: Path, threads: int) -> Any:
    config = genai.Config(str(folder))
    decoder = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": decoder, "eos_token_id": _UNUSED_TOKEN}}))
    return genai.Model(config)


def continue_batch(model: Any, batch: list[list[int]], count: int) -> list[Any]:
    """The `count` greedy tokens after each of the prompts, which are equally long."""
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=len(batch[0]) + count, batch_size=len(batch))
    generator = genai.Generator(model, settings)
    generator.append_tokens(batch)
    for _ in range(count):
        generator.generate_next_token()
    return [generator.get_sequence(row)[-count:].copy() for row in range(len(batch))]


@contextmanager
def decode(
    folder: Path, prompt: list[int], count: int, threads: int = 2, rows: int = 1
) -> Iterator[Run]:
    model, fresh = open_model(folder, threads), prompts(prompt)
    yield lambda: continue_batch(model, [next(fresh) for _ in range(rows)], count)
