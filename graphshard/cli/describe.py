"""Commands that read models and run nothing."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import graphshard
from graphshard.cli import options
from graphshard.cli.console import progress, show


@options.takes(*options.SIZES, options.CLUSTER)
def explain(
    sharded: options.Sharded,
    as_json: options.AsJson = False,
    html: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the report as a page that needs no network."),
    ] = None,
    why: Annotated[
        str | None, Option(metavar="VALUE", help="Trace a value's spec back to the plan.")
    ] = None,
    program: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the ONNX model that one rank runs, for Netron."),
    ] = None,
    rank: Annotated[int, Option(metavar="N", help="The rank of --program.")] = 0,
    **shared: Any,
) -> None:
    """Show what each rank holds, computes and sends."""
    from graphshard.report.text import full_text, why_text

    report = graphshard.explain(sharded, why=why, html=html, program=program, rank=rank, **shared)
    if as_json:
        show(json.dumps((report.why or report).to_dict()))
    elif report.why:
        show(why_text(report.why))
    else:
        written = [f"wrote {path}" for path in (html, program) if path]
        show("\n".join(written) or full_text(report))


def diff(
    a: Annotated[Path, Argument(metavar="A", help="A model: .onnx, sharded or not, or .onnxtxt.")],
    b: Annotated[Path, Argument(metavar="B", help="Another.")],
) -> None:
    """Compare two graphs, ignoring generated names and node order."""
    with progress("comparing"):
        result = graphshard.diff(a, b)
    if not result:
        show("the graphs are the same")
        return
    counts = f"{result.added} added, {result.removed} removed, {result.changed} changed"
    show(f"--- {a}\n+++ {b}\n{result}{counts}")
    raise Exit(1)
