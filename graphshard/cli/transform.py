"""Commands that write a model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import graphshard
from graphshard.cli import options
from graphshard.cli.console import progress, show
from graphshard.cli.plans import show_planning


def rewrite(
    source: options.Source,
    output: Annotated[Path, Argument(metavar="OUT", help="The sharded model to write.")],
    mesh: options.MeshOption = None,
    shard: options.ShardOption = None,
    plan: options.PlanOption = None,
    ranks: options.RanksOption = None,
    memory: options.MemoryOption = None,
    objective: options.ObjectiveOption = None,
    cluster: options.ClusterOption = None,
    save_plan: options.SavePlanOption = None,
    strict: options.StrictOption = False,
    cp_attention: options.AttentionOption = None,
    rules: options.RulesOption = None,
    dim: options.DimOption = None,
    inputs: options.SizesOption = None,
    dump: Annotated[
        Path | None, Option(metavar="DIR", help="Write the graph after each pass.")
    ] = None,
) -> None:
    """Shard a model over a mesh."""
    from graphshard.report.text import summary

    dims = options.parse_dims(dim)
    with progress("loading") as update:
        result = graphshard.rewrite(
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
            strict=strict,
            cp_attention=cp_attention,
            rules=rules,
            dims=dims,
            inputs=inputs,
            dump=dump,
            progress=update,
        )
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
