"""Golden tests: hold a rewrite, or one of its passes, to a graph diff kept beside the graph."""

import difflib
import os
import tempfile
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import graphshard
from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.files import PathLike, atomic
from graphshard.report.diff import diff
from graphshard.report.statements import TEXT_SUFFIX, read_graph
from graphshard.training.preparation import Preparation

__all__ = ["assert_golden", "rewrite_diff"]

REFRESH = "GRAPHSHARD_REFRESH"


def assert_golden(
    graph: PathLike,
    pass_name: str | None = None,
    *,
    expected: PathLike | None = None,
    weights: Iterable[str] = (),
    **options: Any,
) -> None:
    """Assert that `rewrite_diff` gives the text in the file `expected`.

    For `mlp.onnxtxt` that file is by default `mlp.diff`, or `mlp.PASS_NAME.diff`, beside it.
    With GRAPHSHARD_REFRESH=1 in the environment, write the file instead.
    """
    __tracebackhide__ = True
    path = Path(expected or Path(graph).with_suffix(f".{pass_name}.diff" if pass_name else ".diff"))
    actual = rewrite_diff(graph, pass_name, weights=weights, **options)
    wanted = path.read_text(encoding="utf-8-sig") if path.exists() else None
    if wanted is not None and wanted.splitlines() == actual.splitlines():
        return
    if os.environ.get(REFRESH) == "1":
        with atomic(path) as scratch:
            scratch.write_text(actual, encoding="utf-8", newline="\n")
        return
    lines = difflib.unified_diff(
        (wanted or "").splitlines(), actual.splitlines(), "expected", "actual", lineterm=""
    )
    state = "does not exist" if wanted is None else "does not match"
    raise AssertionError("\n".join([f"{path} {state}; to write it, run with {REFRESH}=1", *lines]))


def rewrite_diff(
    graph: PathLike,
    pass_name: str | None = None,
    *,
    weights: Iterable[str] = (),
    train: bool = False,
    **options: Any,
) -> str:
    """What one pass, or all of them, do to a `.onnx` or `.onnxtxt` graph.

    `options` are those of `graphshard.rewrite` or, with `train`, of `graphshard.Trainer`. The
    inputs named in `weights` become initializers, so that a text graph need not spell out its
    weights. Where nothing but the order of nodes changes, it gives that change.
    """
    source, weights = Path(graph), list(weights)
    model = read_graph(source)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if weights or source.suffix.lower() == TEXT_SUFFIX:
            fill_weights(model.graph, weights)
            onnx.save(model, source := folder / "in.onnx")
        if train:
            Preparation(source, None, dump=folder / "dump", **options)
        else:
            graphshard.rewrite(source, folder / "out.onnx", dump=folder / "dump", **options)
        dumps = sorted((folder / "dump").glob("*.onnx"))
        before, after = _around(pass_name, dumps) if pass_name else (dumps[0], dumps[-1])
        names = _names(model.graph)
        return diff(before, after, keep_names=names).text or _order_diff(before, after, names)


def _order_diff(before: Path, after: Path, names: Container[str]) -> str:
    """How the collectives, and the nodes that make the values in `names`, have changed places."""

    def order(path: Path) -> Iterator[str]:
        for node in ops.walk(read_graph(path).graph.node):
            if node.domain == ops.DOMAIN and ops.communicates(node):
                yield f"{node.op_type} of {ops.metadata(node).get(ops.CARRIES)}"
            elif own := [name for name in node.output if name and name in names]:
                yield f"{', '.join(own)} = {node.op_type}"

    lines = list(difflib.unified_diff(list(order(before)), list(order(after)), lineterm=""))[2:]
    return "".join("@@ order\n" if line[0] == "@" else f"{line}\n" for line in lines)


def fill_weights(graph: onnx.GraphProto, names: Iterable[str]) -> None:
    """Turn the inputs called `names` into initializers with seeded contents."""
    random = np.random.default_rng(0)
    for name in names:
        value = next((value for value in graph.input if value.name == name), None)
        dims = value.type.tensor_type.shape.dim if value else []
        if not value or not all(dim.HasField("dim_value") for dim in dims):
            raise InputError(f"the weight {name!r} is not an input of fixed shape")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        array = np.asarray(random.standard_normal([dim.dim_value for dim in dims]), dtype)
        graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        graph.input.remove(value)


def _around(pass_name: str, dumps: list[Path]) -> tuple[Path, Path]:
    passes = [dump.stem.partition("_")[2] for dump in dumps[1:]]
    if pass_name not in passes:
        raise InputError(f"there is no pass {pass_name!r}: choose from {', '.join(passes)}")
    at = passes.index(pass_name)
    return dumps[at], dumps[at + 1]


def _names(graph: onnx.GraphProto) -> set[str]:
    names = {name for node in ops.walk(graph.node) for name in node.output}
    for part in ops.graphs(graph):
        names.update(value.name for value in part.input)
        names.update(tensor.name for tensor in part.initializer)
    return names
