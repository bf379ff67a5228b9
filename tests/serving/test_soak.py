"""Many mixed requests, with cancellations and bad ones: answers stay right, and memory flat."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from tests.serving.running import CHAT, COMPLETIONS, events
from tests.serving.tiny import TEXT

CLIENTS, WARM_UP, SECONDS = 6, 250, 900
KNOWN = {"prompt": "the lazy dog", "temperature": 0, "max_tokens": 6}
BAD = [b"{", {"prompt": [999]}, {"prompt": "a", "best_of": 3}, {"prompt": [1] * 600}]


def one_request(server, seed, known):
    draw = random.Random(seed)
    # Of few words: the tokenizer caches up to 10,000, which takes it 5 MB.
    text = " ".join(draw.choices(TEXT.split(), k=draw.randint(1, 10)))
    body = {"max_tokens": draw.randint(1, 6), "n": draw.randint(1, 2), "seed": seed, "stop": "o"}
    kind = draw.choice(["known", "whole", "scored", "chat", "bad", "leaves", "leaves early"])
    if kind == "known":
        assert server.ask(COMPLETIONS, KNOWN)[1]["choices"] == known
    elif kind == "bad":
        assert server.ask(COMPLETIONS, draw.choice(BAD))[0] == 400
    elif kind == "chat":
        messages = [{"role": "user", "content": text}]
        chunks = events(server.ask(CHAT, body | {"messages": messages, "stream": True})[1])
        assert sum(bool(each["choices"][0]["finish_reason"]) for each in chunks) == body["n"]
    elif kind in ("whole", "scored"):
        scores = {"echo": True, "logprobs": 3} if kind == "scored" else {}
        _, answer = server.ask(COMPLETIONS, body | scores | {"prompt": text})
        assert len(answer["choices"]) == body["n"]
    else:
        long = {"prompt": text, "max_tokens": 400, "stream": kind == "leaves"}
        with closing(server.send(COMPLETIONS, json.dumps(long))) as connection:
            if kind == "leaves":
                with connection.getresponse() as response:
                    assert response.readline().startswith(b"data: ")
    return kind


@pytest.mark.parametrize("count", [200, pytest.param(5000, marks=pytest.mark.full)])
def test_soak(server, count):
    known = server.ask(COMPLETIONS, KNOWN)[1]["choices"]
    processes = [psutil.Process(server.process.pid), *server.ranks()]
    deadline = time.monotonic() + SECONDS

    def in_time(seed):
        assert time.monotonic() < deadline
        return one_request(server, seed, known)

    def sizes_after(seeds):
        with ThreadPoolExecutor(CLIENTS) as pool:
            assert len(Counter(pool.map(in_time, seeds))) == 7
        server.await_idle()
        return [(each.memory_info().rss, each.num_fds(), each.num_threads()) for each in processes]

    before, after = sizes_after(range(WARM_UP)), sizes_after(range(WARM_UP, WARM_UP + count))
    print(before, after)
    for (memory, files, threads), now in zip(before, after, strict=True):
        assert now[0] < memory + 4e6 and now[1] <= files + 2 and now[2] <= threads + 4
