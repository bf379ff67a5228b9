"""The `doctor` command."""

from typing import Annotated, Any

from typer import Exit, Option

import graphshard
from graphshard.cli import options
from graphshard.cli.console import on_ranks, show
from graphshard.runtime.launch.launcher import is_writer


@options.takes(options.PROVIDER, options.TRANSPORT, options.TIMEOUT)
def doctor(
    ranks: Annotated[int | None, Option(metavar="N", help="How many ranks; by default 2.")] = None,
    **shared: Any,
) -> None:
    """Check this machine's providers and transports on real ranks."""
    with on_ranks("checking") as update:
        diagnosis = graphshard.doctor(ranks=ranks, progress=update, **shared)
    if is_writer() or not diagnosis:  # after a failure, rank 0 may know nothing, or be ended
        show(diagnosis)
    if not diagnosis:
        raise Exit(1)
