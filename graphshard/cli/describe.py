"""Commands that read models and run nothing."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

import graphshard
from graphshard.cli import options
from graphshard.cli.console import progress, show


def explain(
    sharded: options.Sharded,
    as_json: options.JsonOption = False,
    dim: options.DimOption = None,
    inputs: options.SizesOption = None,
) -> None:
    """Show what each rank holds, computes and sends."""
    from graphshard.report.text import full_text

    report = graphshard.explain(sharded, dims=options.parse_dims(dim), inputs=inputs)
    show(json.dumps(report.to_dict()) if as_json else full_text(report))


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
