"""Stock onnxruntime, with its defaults: all graph optimizations, an arena, threads that spin."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime import OrtValue

from tools.bench.peers.prompts import prompts
from tools.bench.row import Feed, Run


def open_session(
    model: Path, threads: int = 1, patterns: bool = True
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = patterns
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


@contextmanager
def forward(model: Path, feed: Feed, **options: Any) -> Iterator[Run]:
    session = open_session(model, **options)
    yield lambda: session.run(None, feed)


@contextmanager
def decode(model: Path, prompt: list[int], count: int, threads: int = 1) -> Iterator[Run]:
    """With I/O binding, so that the cache stays in onnxruntime's own memory."""
    session = open_session(model, threads)
    outputs, fresh = [output.name for output in session.get_outputs()], prompts(prompt)
    empty = {
        each.name: OrtValue.ortvalue_from_numpy(np.zeros((1, each.shape[1], 0, each.shape[3]), "f"))
        for each in session.get_inputs()
        if each.name.startswith("past")
    }

    def run() -> list[Any]:
        tokens, seen, past = next(fresh), 0, empty
        for _ in range(count):
            binding = session.io_binding()
            binding.bind_cpu_input("input_ids", np.array([tokens[seen:]]))
            binding.bind_cpu_input("attention_mask", np.ones((1, len(tokens)), np.int64))
            binding.bind_cpu_input("position_ids", np.arange(seen, len(tokens))[None])
            for name, value in past.items():
                binding.bind_ortvalue_input(name, value)
            for name in outputs:
                binding.bind_output(name)
            session.run_with_iobinding(binding)
            logits, *present = binding.get_outputs()
            past, seen = dict(zip(past, present, strict=True)), len(tokens)
            tokens.append(int(logits.numpy()[0, -1].argmax()))
        return [tokens[len(prompt) :]]

    yield run
