"""The command that puts a model behind an HTTP API like OpenAI's."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import graphshard
from graphshard.cli import options
from graphshard.cli.console import progress, show

_PLANNER = [flag for flag in options.PLANNER if flag.keyword != "save_plan"]


@options.takes(*options.PLAN, *_PLANNER, options.OBJECTIVE, options.DIMS, *options.RUNTIME)
def serve(
    model: Annotated[Path, Argument(metavar="OUT", help="A sharded model, or one to shard.")],
    tokenizer: Annotated[
        str, Option(metavar="NAME_OR_FOLDER", help="Where tokenizer.json is, or a Hub name.")
    ],
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. Beyond loopback it needs a key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", help="What clients must send; or GRAPHSHARD_API_KEY.")
    ] = None,
    max_batch: Annotated[
        int | None, Option(metavar="N", help="Sequences at a time: 8, or 32 for an encoder.")
    ] = None,
    max_context: Annotated[
        int | None, Option(metavar="N", help="Tokens of a sequence, with its prompt's.")
    ] = None,
    max_queue: Annotated[int, Option(metavar="N", help="Requests that may wait.")] = 128,
    pooling: Annotated[
        Literal["mean", "first", "cls", "max", "last"] | None,
        Option(help="How an encoder's tokens become one embedding.", case_sensitive=False),
    ] = None,
    no_generation_config: Annotated[
        bool,
        Option("--no-generation-config", help="Take only end-of-text tokens from that file."),
    ] = False,
    **shared: Any,
) -> None:
    """Serve completions or embeddings to OpenAI's clients."""

    def announce(url: str) -> None:
        loading.close()
        show(f"serving {model} at {url}/v1")

    with ExitStack() as loading:
        loading.enter_context(progress("loading"))
        graphshard.serve(
            model,
            tokenizer=tokenizer,
            host=host,
            port=port,
            api_key=api_key,
            max_batch=max_batch,
            max_context=max_context,
            max_queue=max_queue,
            pooling=pooling,
            generation_config=not no_generation_config,
            on_ready=announce,
            **shared,
        )
