"""`graphshard serve` in a process of its own, and clients that stream from it over loopback."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from tools.bench.peers.prompts import prompts
from tools.bench.row import BenchError, Run, SelfTimed


class Streamed(NamedTuple):
    text: str
    tokens: int
    first: float  # seconds from the request to its first event
    last: float


Wait = Callable[[Streamed], float]


def to_first_token(answer: Streamed) -> float:
    return answer.first


def between_tokens(answer: Streamed) -> float:
    return (answer.last - answer.first) / (answer.tokens - 1)


@contextmanager
def decode(
    model: Path,
    tokenizer: Path,
    prompt: list[int],
    count: int,
    requests: int,
    clients: int,
    wait: Wait | None = None,
) -> Iterator[Run]:
    """`clients` share out the `requests`. With `wait`, its mean over them counts as the time."""
    fresh = prompts(prompt)
    with _server(model, tokenizer) as address, ThreadPoolExecutor(clients) as pool:

        def run() -> Sequence[str]:
            batch = [next(fresh) for _ in range(requests)]
            answers = list(pool.map(lambda each: _ask(address, each, count), batch))
            texts = [answer.text for answer in answers]
            return SelfTimed(texts, statistics.mean(map(wait, answers))) if wait else texts

        yield run


@contextmanager
def _server(model: Path, tokenizer: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "graphshard", "serve", str(model), "--port", "0"]
    command += ["--tokenizer", str(tokenizer), "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (announced := process.stdout and process.stdout.readline()):
                raise BenchError("the server did not start")
            yield urlsplit(announced.split()[-1]).netloc
        finally:
            process.terminate()


def _ask(address: str, prompt: list[int], count: int) -> Streamed:
    body = {
        "prompt": prompt,
        "max_tokens": count,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    start, events, times = time.perf_counter(), [], []
    with closing(HTTPConnection(address)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                events.append(json.loads(line.removeprefix(b"data: ")))
                times.append(time.perf_counter() - start)
    if not events or events[-1].get("usage", {}).get("completion_tokens") != count:
        raise BenchError(f"the server did not give {count} tokens: {events[-1:]}")
    text = "".join(event["choices"][0]["text"] for event in events[:-1])
    return Streamed(text, count, times[0], times[-1])
