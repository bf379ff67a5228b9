"""The command that brings a model from torch."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import graphshard
from graphshard.cli import options
from graphshard.cli.console import progress, show, some, warn


@options.takes(options.DIMS._replace(help="Fix a size, such as sequence=64. Repeatable."))
def export(
    source: Annotated[
        str, Argument(metavar="NAME_OR_FOLDER", help="A Hugging Face model, with safetensors.")
    ],
    output: Annotated[Path, Argument(metavar="OUT", help="The ONNX model to write.")],
    task: Annotated[
        str | None,
        Option(metavar="T", help="The head, such as text-classification. Default: the model's."),
    ] = None,
    labels: Annotated[
        int | None,
        Option("--labels", "--num-labels", metavar="N", help="Classes of a new classifier head."),
    ] = None,
    kv_cache: Annotated[
        bool, Option("--kv-cache", "--cache", help="Take and give a KV cache.")
    ] = False,
    training: Annotated[
        bool, Option("--training", help="Have train follow the model's training mode.")
    ] = False,
    no_check: Annotated[
        bool, Option("--no-check", help="With --training, skip the comparison with torch.")
    ] = False,
    opset: Annotated[int, Option(metavar="N", help="The ONNX opset.")] = 20,
    seed: Annotated[int, Option(metavar="N", help="The seed of new weights.")] = 0,
    **shared: Any,
) -> None:
    """Write a Hugging Face model as ONNX. Every parameter, name and tie is kept."""
    with progress("exporting"):
        result = graphshard.export(
            source,
            output,
            task=task,
            labels=labels,
            kv_cache=kv_cache,
            training=training,
            check=not no_check,
            opset=opset,
            seed=seed,
            **shared,
        )
    if result.new_parameters:
        warn(f"these start at random, so train them: {some(result.new_parameters)}")
    if result.unused_weights:
        warn(f"these stored weights are not used: {some(result.unused_weights)}")
    show(f"wrote {output}: {result.parameters:,} parameters")
    show(f"inputs   {some(result.inputs)}\noutputs  {some(result.outputs)}")
