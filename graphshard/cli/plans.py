"""Commands for writing plans."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument

import graphshard
from graphshard.cli import options
from graphshard.cli.console import complain, progress, show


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
    cp_attention: options.AttentionOption = None,
    rules: options.RulesOption = None,
) -> None:
    """Store a plan in a model, and change nothing else."""
    with progress("annotating"):
        result = graphshard.annotate(
            source,
            output,
            mesh=",".join(mesh) if mesh else None,
            shard=shard,
            plan=plan,
            cp_attention=cp_attention,
            rules=rules,
        )
    for warning in result.warnings:
        complain(f"warning: {warning}")
    show(f"wrote {output}: mesh {result.mesh}, {len(result.specs):,} values annotated")
