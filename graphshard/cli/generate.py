"""The command that streams text from a sharded language model."""

from contextlib import ExitStack
from typing import Annotated, Any

from typer import Option, echo

import graphshard
from graphshard.cli import options
from graphshard.cli.console import on_ranks
from graphshard.runtime.launch.launcher import is_writer


@options.takes(options.DIMS, *options.RUNTIME)
def generate(
    sharded: options.Sharded,
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue.")],
    tokenizer: Annotated[
        str, Option(metavar="NAME_OR_FOLDER", help="Where tokenizer.json is, or a Hub name.")
    ],
    chat: Annotated[bool, Option("--chat", help="Put the prompt in the chat template.")] = False,
    max_new_tokens: Annotated[int, Option(metavar="N", help="Stop after this many.")] = 128,
    temperature: Annotated[float, Option(metavar="T", help="0 is greedy; more samples.")] = 0.0,
    top_k: Annotated[
        int | None, Option(metavar="K", help="Sample among the K likeliest tokens.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="The seed for sampling.")] = 0,
    eos: Annotated[
        list[int] | None,
        Option(metavar="ID", help="End at this token, not at the tokenizer's. Repeatable."),
    ] = None,
    **shared: Any,
) -> None:
    """Stream text from a sharded language model."""
    started = False

    def write(text: str) -> None:
        nonlocal started
        if is_writer():
            if not started:
                loading.close()  # the progress line gives way to the text
            started = True
            echo(text, nl=False)

    try:
        with ExitStack() as loading:
            loading.enter_context(on_ranks("loading"))
            graphshard.generate(
                sharded,
                prompt,
                tokenizer=tokenizer,
                chat=chat,
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                top_k=top_k,
                seed=seed,
                eos=eos or None,
                on_text=write,
                **shared,
            )
    finally:
        if started:
            echo()
