"""Commands for writing plans."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

import graphshard
from graphshard.cli import options
from graphshard.cli.console import complain, progress, show

if TYPE_CHECKING:
    from graphshard.planner.candidate import Choice


def inspect(
    source: options.Source, as_json: options.JsonOption = False, rules: options.RulesOption = None
) -> None:
    """Show what can be sharded, and under which names."""
    from graphshard.report.inspect_text import inspection_text

    with progress("inspecting"):
        report = graphshard.inspect(source, rules=rules)
    show(json.dumps(report.to_dict()) if as_json else inspection_text(report))


def annotate(
    source: options.Source,
    output: Annotated[Path, Argument(metavar="OUT", help="The annotated model to write.")],
    mesh: options.MeshOption = None,
    shard: options.ShardOption = None,
    plan: options.PlanOption = None,
    ranks: options.RanksOption = None,
    memory: options.MemoryOption = None,
    objective: options.ObjectiveOption = None,
    cluster: options.ClusterOption = None,
    save_plan: options.SavePlanOption = None,
    cp_attention: options.AttentionOption = None,
    rules: options.RulesOption = None,
    dim: options.DimOption = None,
    inputs: options.SizesOption = None,
) -> None:
    """Store a plan in a model, and change nothing else."""
    with progress("annotating"):
        result = graphshard.annotate(
            source,
            output,
            mesh=",".join(mesh) if mesh else None,
            shard=shard,
            plan=plan,
            ranks=ranks,
            memory=memory,
            objective=objective,
            cluster=cluster,
            save_plan=save_plan,
            cp_attention=cp_attention,
            rules=rules,
            dims=options.parse_dims(dim),
            inputs=inputs,
        )
    show_planning(result.choice, result.warnings)
    show(f"wrote {output}: mesh {result.mesh}, {len(result.specs):,} values annotated")


def plan(
    source: options.Source,
    ranks: options.RanksOption = None,
    memory: options.MemoryOption = None,
    objective: options.ObjectiveOption = None,
    cluster: options.ClusterOption = None,
    save_plan: options.SavePlanOption = None,
    mesh: options.MeshOption = None,
    shard: options.ShardOption = None,
    plan: options.PlanOption = None,
    strict: options.StrictOption = False,
    cp_attention: options.AttentionOption = None,
    rules: options.RulesOption = None,
    dim: options.DimOption = None,
    inputs: options.SizesOption = None,
) -> None:
    """Show the planner's candidates and its choice, and write no model."""
    with progress("loading") as update:
        choice = graphshard.choose_plan(
            source,
            ranks=ranks,
            memory=memory,
            objective=objective,
            cluster=cluster,
            save_plan=save_plan,
            mesh=",".join(mesh) if mesh else None,
            shard=shard,
            plan=plan,
            strict=strict,
            cp_attention=cp_attention,
            rules=rules,
            dims=options.parse_dims(dim),
            inputs=inputs,
            progress=update,
        )
    show_planning(choice, choice.warnings)


def show_planning(choice: "Choice | None", warnings: list[str]) -> None:
    from graphshard.report.choice import choice_text

    for warning in warnings:
        complain(f"warning: {warning}")
    if choice:
        show(choice_text(choice) + "\n")
