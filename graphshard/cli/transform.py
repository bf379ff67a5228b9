"""Commands that write a model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import graphshard
from graphshard.cli import options
from graphshard.cli.console import progress, show
from graphshard.cli.plans import show_planning


@options.takes(
    *options.PLAN,
    *options.PLANNER,
    options.OBJECTIVE,
    *options.SIZES,
    options.STRICT,
    options.RULES,
    options.DUMP,
)
def rewrite(
    source: options.Source,
    output: Annotated[Path, Argument(metavar="OUT", help="The sharded model to write.")],
    **shared: Any,
) -> None:
    """Shard a model over a mesh."""
    from graphshard.report.text import summary

    with progress("loading") as update:
        result = graphshard.rewrite(source, output, progress=update, **shared)
        report = graphshard.explain(result.path, dims=result.sizes)
    show_planning(result.choice, result.warnings)
    show(f"wrote {output}\n{summary(report)}")


def unroll(
    sharded: options.Sharded,
    plain: Annotated[Path, Argument(metavar="PLAIN", help="The standard model to write.")],
) -> None:
    """Write every rank's work as one standard ONNX model."""
    with progress("unrolling"):
        graphshard.unroll(sharded, plain)
    show(f"wrote {plain}")
