"""`serve`: a sharded model behind an HTTP API like OpenAI's."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from graphshard.dropin.session import Session
from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.generation.batcher import check_limits
from graphshard.runtime.launch.launcher import find_launcher

KEY_VARIABLE = "GRAPHSHARD_API_KEY"
_PLANS = "mesh", "shard", "plan", "ranks"


def serve(
    model: PathLike,
    *,
    tokenizer: PathLike,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    max_batch: int | None = None,
    max_context: int | None = None,
    max_queue: int = 128,
    pooling: str | None = None,
    generation_config: bool = True,
    dims: Mapping[str, int] | None = None,
    on_ready: Callable[[str], object] = lambda url: None,
    **options: Any,
) -> None:
    """Answer requests until SIGTERM or Ctrl-C, and then finish those that have begun.

    A language model gives completions, and an encoder embeddings. `options` are those of `Session`,
    so with a `mesh` the model may be unsharded. `on_ready` is called with the server's URL.
    """
    try:
        from graphshard.generation.vocabulary import Vocabulary
        from graphshard.serving import access, app, completions, embeddings, server
    except ImportError as missing:
        raise InputError(f"serve needs {missing.name}: run `pip install '.[serve]'`") from None

    if find_launcher():
        raise InputError("serve starts its own ranks: run it without a launcher, with --hostfile")
    check_limits(1 if max_batch is None else max_batch, max_context)
    if max_queue < 0:
        raise InputError(f"--max-queue is {max_queue}: give 0 or more")
    key = os.environ.get(KEY_VARIABLE) if api_key is None else api_key
    address = access.Address.resolve(host, port)
    policy = access.AccessPolicy(address, key)
    if dims and any(options.get(name) for name in _PLANS):
        options["dims"] = dims
    with address.bind() as listener:
        vocabulary = Vocabulary(tokenizer)
        name = Path(model).stem if vocabulary.files.folder else os.fspath(tokenizer)
        with Session(model, **options) as session:
            service: app.Service
            if pooling or embeddings.is_encoder(session, vocabulary):
                service = embeddings.EmbeddingService(
                    name, session, vocabulary, max_batch, max_context, pooling
                )
            else:
                service = completions.CompletionService(
                    name, session, vocabulary, max_batch, max_context, dims, generation_config
                )
            server.run(service, session.ping, policy, max_queue, listener, on_ready)
