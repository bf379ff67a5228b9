"""Commands for writing plans."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import graphshard
from graphshard.cli import options
from graphshard.cli.console import progress, show, warn

if TYPE_CHECKING:
    from graphshard.planner.candidate import Choice


@options.takes(options.RULES)
def inspect(source: options.Source, as_json: options.AsJson = False, **shared: Any) -> None:
    """Show what can be sharded, and under which names."""
    from graphshard.report.inspect_text import inspection_text

    with progress("inspecting"):
        report = graphshard.inspect(source, **shared)
    show(json.dumps(report.to_dict()) if as_json else inspection_text(report))


@options.takes(*options.PLAN, *options.PLANNER, options.OBJECTIVE, *options.SIZES, options.RULES)
def annotate(
    source: options.Source,
    output: Annotated[Path, Argument(metavar="OUT", help="The annotated model to write.")],
    **shared: Any,
) -> None:
    """Store a plan in a model, and change nothing else."""
    with progress("annotating"):
        result = graphshard.annotate(source, output, **shared)
    show_planning(result.choice, result.warnings)
    show(f"wrote {output}: mesh {result.mesh}, {len(result.specs):,} values annotated")


@options.takes(
    *options.PLANNER,
    options.OBJECTIVE,
    *options.PLAN,
    *options.SIZES,
    options.STRICT,
    options.RULES,
)
def plan(source: options.Source, **shared: Any) -> None:
    """Show the planner's candidates and its choice, and write no model."""
    with progress("loading") as update:
        choice = graphshard.choose_plan(source, progress=update, **shared)
    show_planning(choice, choice.warnings)


def show_planning(choice: "Choice | None", warnings: list[str]) -> None:
    from graphshard.report.choice import choice_text

    warn(*warnings)
    if choice:
        show(choice_text(choice) + "\n")
