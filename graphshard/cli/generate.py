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
    system: Annotated[
        str | None, Option(metavar="TEXT", help="A system message to go first. Implies --chat.")
    ] = None,
    max_new_tokens: Annotated[int, Option(metavar="N", help="Stop after this many.")] = 128,
    temperature: Annotated[float, Option(metavar="T", help="0 is greedy; more samples.")] = 0.0,
    top_k: Annotated[
        int | None, Option(metavar="K", help="Sample among the K likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None, Option(metavar="P", help="Sample among the likeliest that add up to P.")
    ] = None,
    min_p: Annotated[
        float | None, Option(metavar="P", help="Drop tokens under P times the likeliest's chance.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(metavar="X", help="Above 1, tokens already seen are less likely.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Sample the same text each time.")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End before this text. Repeatable.")
    ] = None,
    eos: Annotated[
        list[int] | None,
        Option(metavar="ID", help="End at this token, not at the tokenizer's. Repeatable."),
    ] = None,
    decoder_start: Annotated[
        int | None, Option(metavar="ID", help="An encoder-decoder's first token, if not its own.")
    ] = None,
    max_context: Annotated[
        int | None, Option(metavar="N", help="Stop at this many tokens, with the prompt's.")
    ] = None,
    no_generation_config: Annotated[
        bool,
        Option("--no-generation-config", help="Take only end-of-text tokens from that file."),
    ] = False,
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
                system=system,
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                top_k=top_k,
                top_p=top_p,
                min_p=min_p,
                repetition_penalty=repetition_penalty,
                seed=seed,
                stop=stop,
                eos=eos or None,
                decoder_start=decoder_start,
                max_context=max_context,
                generation_config=not no_generation_config,
                on_text=write,
                **shared,
            )
    finally:
        if started:
            echo()
