"""The `calibrate` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import graphshard
from graphshard.cli import options
from graphshard.cli.console import progress, show


@options.takes(options.PROVIDER, options.TRANSPORT, options.THREADS)
def calibrate(
    output: Annotated[Path, Argument(metavar="FILE", help="The cluster file to write.")] = Path(
        "cluster.toml"
    ),
    ranks: Annotated[
        int | None, Option(metavar="N", help="The ranks that share this host; by default, cores.")
    ] = None,
    **shared: Any,
) -> None:
    """Measure this machine and transport, for the planner's --cluster."""
    with progress("calibrating") as update:
        graphshard.calibrate(output, ranks=ranks, progress=update, **shared)
    show(f"{output.read_text(encoding='utf-8')}\nwrote {output}: give it to --cluster")
