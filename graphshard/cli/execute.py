"""Commands that start ranks, or join those of a launcher."""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

import graphshard
from graphshard.cli import options
from graphshard.cli.console import on_ranks, show
from graphshard.runtime.launch.launcher import is_writer


@options.takes(*options.RUNTIME)
def run(
    sharded: options.Sharded,
    inputs: Annotated[Path, Option(metavar="FILE", help="The whole inputs, by name (.npz).")],
    outputs: Annotated[Path, Option(metavar="FILE", help="Where to write the whole outputs.")],
    adapter: Annotated[
        Path | None, Option(metavar="FILE", help="Feed this .onnx_adapter's parameters too.")
    ] = None,
    profile: Annotated[
        Path | None, Option(metavar="FILE", help="Write a Chrome trace of what each rank does.")
    ] = None,
    **shared: Any,
) -> None:
    """Run a sharded model on its ranks."""
    with on_ranks("running"):
        arrays = graphshard.run(
            sharded, inputs, outputs, adapter=adapter, profile=profile, **shared
        )
    if is_writer():
        show(f"wrote {outputs}: {', '.join(arrays)}")
        if profile:
            show(f"wrote {profile}: a trace for Perfetto or chrome://tracing")


@options.takes(options.DIMS, *options.RUNTIME)
def verify(
    source: options.Source,
    sharded: options.Sharded,
    inputs: Annotated[
        Path | None, Option(metavar="FILE", help="The inputs (.npz); by default seeded ones.")
    ] = None,
    expected: Annotated[
        Path | None, Option(metavar="FILE", help="IN's outputs (.npz), if it is too large to run.")
    ] = None,
    rtol: Annotated[
        float | None,
        Option(help="Allowed error, as a share of an output's scale; by default, measured."),
    ] = None,
    atol: Annotated[float | None, Option(help="Allowed error on top of that.")] = None,
    **shared: Any,
) -> None:
    """Check a sharded model against the original in stock onnxruntime."""
    with on_ranks("loading") as update:
        result = graphshard.verify(
            source,
            sharded,
            inputs,
            expected=expected,
            rtol=rtol,
            atol=atol,
            progress=update,
            **shared,
        )
    if is_writer():
        show(result)
    raise Exit(0 if result else 1)
