"""`export`: a torch module or a Hugging Face model as ONNX, fit to be trained."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.format.external import choose_data_file
from graphshard.format.files import PathLike, atomic, atomic_together, check_output

OPSETS = range(18, 24)
EXTERNAL_BYTES = 64 << 20  # a model with more keeps its weights in a file beside it


@dataclass(frozen=True)
class Export:
    """What `export` wrote."""

    path: Path
    inputs: list[str]
    outputs: list[str]
    #: How many numbers the parameters hold. Tied ones count once.
    parameters: int
    #: The parameters that the checkpoint lacks, which start at random.
    new_parameters: list[str]
    #: The checkpoint's weights that the exported class does not have.
    unused_weights: list[str]


def export(
    source: PathLike | Any,
    output: PathLike,
    inputs: Mapping[str, Any] | Sequence[Any] | None = None,
    *,
    dims: Mapping[str, Any] | None = None,
    task: str | None = None,
    labels: int | None = None,
    kv_cache: bool = False,
    training: bool = False,
    check: bool = True,
    opset: int = 20,
    seed: int = 0,
) -> Export:
    """Write `source` as ONNX, with every parameter under its own name (docs/export.md).

    For a `torch.nn.Module`, `inputs` are example arguments and `dims` names their dynamic
    dimensions, as in `{"x": {0: "batch"}}`. For a Hugging Face name or folder, `task` picks the
    head, `labels` asks for that many classes, `seed` initializes new weights, `kv_cache` adds a
    cache, and `dims` fixes sizes, as in `{"sequence": 64}`. With `training` the model trains as the
    module does in training mode, which `check` verifies on the example inputs.
    """
    check_output(output)
    if opset not in OPSETS:
        raise InputError(f"--opset is {opset}: choose one from {OPSETS[0]} to {OPSETS[-1]}")
    if isinstance(source, str | os.PathLike):
        if inputs is not None:
            raise InputError("`inputs` are for a module: a named model has its own")
        if kv_cache and dims:
            raise InputError("a cache needs dynamic sizes: drop --kv-cache or --dim")
        if kv_cache and training:
            raise InputError("a cache is for inference: drop --kv-cache or --training")
        check_output(output, *Path(source).glob("*.safetensors"), *Path(source).glob("*.json"))
        _require("torch", "onnxscript", "transformers")
        from graphshard.exporting.pretrained import load_pretrained
        from graphshard.exporting.trace import trace

        pretrained = load_pretrained(os.fspath(source), task, labels, kv_cache, seed, dims or {})
        call, new, unused = pretrained.call, pretrained.new, pretrained.unused
        model = pretrained.traced(lambda call: trace(call, opset, training, check))
    else:
        if task is not None or labels is not None or kv_cache:
            raise InputError(
                "`task`, `labels` and `kv_cache` are for a Hugging Face name or folder"
            )
        _require("torch", "onnxscript")
        from graphshard.exporting.call import module_call
        from graphshard.exporting.trace import trace

        call, new, unused = module_call(source, inputs, dims), [], []
        model = trace(call, opset, training, check)
    _save(model, Path(output))
    return Export(
        Path(output),
        inputs=[value.name or "" for value in model.graph.inputs],
        outputs=[value.name or "" for value in model.graph.outputs],
        parameters=sum(parameter.numel() for parameter in call.module.parameters()),
        new_parameters=new,
        unused_weights=unused,
    )


def _require(*packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise InputError(f"export needs more packages: run `pip install {' '.join(missing)}`")


def _save(model: ir.Model, path: Path) -> None:
    weights = (value.const_value for value in model.graph.initializers.values())
    if sum(tensor.nbytes for tensor in weights if tensor is not None) <= EXTERNAL_BYTES:
        with atomic(path) as scratch:
            ir.save(model, scratch, format="protobuf")
        return
    paths = [choose_data_file(path), path]
    with (
        atomic_together(paths) as scratches,
        tempfile.TemporaryDirectory(prefix=".graphshard-", dir=path.parent) as folder,
    ):
        ir.save(model, Path(folder, path.name), format="protobuf", external_data=paths[0].name)
        for final, scratch in zip(paths, scratches, strict=True):
            Path(folder, final.name).replace(scratch)
