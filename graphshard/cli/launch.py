"""The command that runs a user's script on many ranks."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import graphshard
from graphshard.cli import options

# Whatever follows the script's name is the script's, flags too.
SETTINGS = {"allow_interspersed_args": False}


@options.takes(options.TRANSPORT, options.HOSTFILE)
def launch(
    script: Annotated[Path, Argument(metavar="SCRIPT", help="A Python script.")],
    ranks: Annotated[int, Option("-n", "--ranks", metavar="N", help="How many ranks to start.")],
    args: Annotated[list[str] | None, Argument(metavar="ARGS", help="Its arguments.")] = None,
    **shared: Any,
) -> None:
    """Run a script on N ranks, which its Sessions join."""
    graphshard.launch(script, args or [], ranks=ranks, **shared)
