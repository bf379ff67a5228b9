"""A `graphshard serve` in a process of its own, on loopback, and plain HTTP to it."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

COMPLETIONS, CHAT, EMBEDDINGS = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"
MAX_BATCH, MAX_QUEUE = 4, 8
# Takes many seconds, unless it is cancelled.
ENDLESS = {"prompt": "the", "max_tokens": 500, "n": 128, "ignore_eos": True}


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log
        found = re.search(r"http://127\.0\.0\.1:(\d+)", process.stdout.readline())
        assert found, log.read_text()
        self.url, self.port = found[0], int(found[1])
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def send(self, path, body=None, headers=(), connection=None):
        """Returns the connection, with the answer unread."""
        connection = connection or self.connect()
        content = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json", **dict(headers)}
        connection.request("GET" if body is None else "POST", path, content, headers)
        return connection

    def ask(self, path, body=None, headers=()):
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            content = response.read().decode()
            is_json = response.getheader("content-type") == "application/json"
            return response.status, json.loads(content) if is_json else content

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = (each for family in families for each in family.samples)
        named = (each for each in samples if each.name == f"graphshard_{name}")
        return sum(each.value for each in named if labels.items() <= each.labels.items())

    def await_idle(self):
        until(lambda: not self.metric("sequences_running"))

    def ranks(self):
        family = psutil.Process(self.process.pid).children(recursive=True)
        return [each for each in family if "graphshard.runtime.rpc.worker" in each.cmdline()]


@contextmanager
def served(model, tokenizer, scratch, *flags):
    command = [sys.executable, "-m", "graphshard", "serve", model, "--tokenizer", tokenizer]
    command += ["--port", "0", "--threads", "1", *map(str, flags)]
    environment = os.environ | {"GRAPHSHARD_CACHE": str(scratch / "cache")}
    environment.pop("GRAPHSHARD_API_KEY", None)
    with (
        (log := scratch / "server.log").open("w") as errors,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment
        ) as process,
    ):
        try:
            yield Server(process, log)
        finally:
            process.terminate()
            try:
                process.wait(20)
            finally:
                process.kill()


def events(text):
    *found, last = (line.removeprefix("data: ") for line in text.split("\n\n")[:-1])
    assert last == "[DONE]"
    return list(map(json.loads, found))


def until(holds, seconds=60):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)
