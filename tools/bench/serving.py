"""The rows that go through `graphshard serve`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer

import models
from tools.bench.decoding import NEW_TOKENS, PROMPT_TOKENS, Contenders, prompt_of
from tools.bench.peers import genai, served, sharded
from tools.bench.row import GRAPHSHARD, Contender, Row, Run, Target
from tools.bench.workspace import Workspace

MODEL, CLIENTS, FEW_TOKENS = "genai_fp32", 8, 16
ONE_CLIENT, GENERATE = "one client", "`generate`"
GENAI_BATCH = f"onnxruntime-genai, a batch of {CLIENTS}"


def _work(workspace: Workspace) -> tuple[Path, Path, list[int]]:
    folder = models.build(MODEL)
    return workspace.sharded(folder / "model.onnx", "tp=2"), folder, prompt_of(MODEL, PROMPT_TOKENS)


@contextmanager
def in_text(start: Callable[[], AbstractContextManager[Run]], folder: Path) -> Iterator[Run]:
    """A contender that gives tokens, with the text that the server would send for them."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    with start() as run:
        yield lambda: [tokenizer.decode(list(tokens)) for tokens in run()]


def many_clients(workspace: Workspace) -> Contenders:
    model, folder, prompt = _work(workspace)
    ask = partial(served.decode, model, folder, prompt, NEW_TOKENS, CLIENTS)
    batch = partial(genai.decode, folder, prompt, NEW_TOKENS, rows=CLIENTS)
    return {
        GENAI_BATCH: Contender(partial(in_text, batch, folder)),
        GRAPHSHARD: Contender(partial(ask, clients=CLIENTS)),
        ONE_CLIENT: Contender(partial(ask, clients=1)),
    }


def one_client(workspace: Workspace) -> Contenders:
    model, folder, prompt = _work(workspace)
    direct = partial(sharded.decode, model, prompt, NEW_TOKENS)
    return {
        GENERATE: Contender(partial(in_text, direct, folder)),
        GRAPHSHARD: Contender(partial(served.decode, model, folder, prompt, NEW_TOKENS, 1, 1)),
    }


def latency(wait: served.Wait, workspace: Workspace) -> Contenders:
    ask = partial(served.decode, *_work(workspace), FEW_TOKENS, wait=wait)
    return {
        ONE_CLIENT: Contender(partial(ask, 1, 1)),
        GRAPHSHARD: Contender(partial(ask, CLIENTS, CLIENTS)),
    }


ROWS = [
    Row(
        "serve-8",
        f"SmolLM2 in float32, tp=2, {CLIENTS} HTTP clients at once, {NEW_TOKENS} tokens each",
        many_clients,
        [Target(ONE_CLIENT, 3.5), Target(GENAI_BATCH, 0.85)],
        rounds=3,
        warm_up=1,
    ),
    Row("serve-1", "the same for one client", one_client, [Target(GENERATE, 0.95)], rounds=7),
    Row(
        "serve-first",
        f"the mean time to the first token, for {CLIENTS} clients that ask at once",
        partial(latency, served.to_first_token),
        [Target(ONE_CLIENT)],
        rounds=5,
        tolerance=None,
    ),
    Row(
        "serve-between",
        "the mean time between their tokens",
        partial(latency, served.between_tokens),
        [Target(ONE_CLIENT)],
        rounds=3,
        tolerance=None,
    ),
]
