"""Stock onnxruntime, with its defaults: all graph optimizations, an arena, threads that spin."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxruntime

from tools.bench.peers import greedy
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
    outputs = [output.name for output in session.get_outputs()]

    def step(feed: Feed, past: dict[str, Any]) -> list[Any]:
        binding = session.io_binding()
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        for name, value in past.items():
            binding.bind_ortvalue_input(name, value)
        for name in outputs:
            binding.bind_output(name)
        session.run_with_iobinding(binding)
        logits, *present = binding.get_outputs()
        return [logits.numpy(), *present]

    arrays = greedy.empty_cache(session.get_inputs())
    empty = {name: onnxruntime.OrtValue.ortvalue_from_numpy(each) for name, each in arrays.items()}
    yield lambda: greedy.decode(step, empty, prompt, count)
