"""Checking a sharded model, on real ranks, against the original in stock onnxruntime."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.files import PathLike, read_model
from graphshard.format.sharded import ShardedModel
from graphshard.input_sizes import Arrays, Inputs, as_arrays
from graphshard.report.compare import Comparison, Tolerance, compare
from graphshard.report.inputs import given_sizes, made_inputs
from graphshard.report.mismatch import first_difference
from graphshard.report.stock import Stock
from graphshard.runtime.rpc.ranks import checking
from graphshard.runtime.session import run

MIN_BATCH = 4


@dataclass(frozen=True)
class Verification:
    """True if every output agrees. If not, `origin` says where the difference starts."""

    outputs: list[Comparison]
    tolerance: Tolerance
    shapes: dict[str, tuple[int, ...]]  # of the inputs
    origin: str = ""

    def __bool__(self) -> bool:
        return not any(output.problem for output in self.outputs)

    def __str__(self) -> str:
        shapes = ", ".join(f"{name}{list(shape)}" for name, shape in self.shapes.items())
        wrong = [output.name for output in self.outputs if output.problem]
        verdict = f"MISMATCH in {', '.join(wrong)}" if wrong else "OK: every output agrees"
        lines = f"inputs: {shapes}", f"tolerance: {self.tolerance}", *map(str, self.outputs)
        return "\n".join(filter(None, [*lines, self.origin, verdict]))


def verify(
    source: PathLike,
    sharded: PathLike,
    inputs: Inputs | None = None,
    *,
    expected: Inputs | None = None,
    dims: Mapping[str, int] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    progress: Callable[[str, int, int], None] = lambda label, done, total: None,
    **options: Any,
) -> Verification:
    """Run both models and compare their outputs. `options` are those of `Session`.

    Without `inputs`, it makes seeded ones of the sizes in `dims`. With `expected` outputs, it does
    not run `source`.
    """
    with checking(options.get("transport"), options.get("provider")):
        if inputs is None and expected is not None:
            raise InputError("--expected needs the --inputs that those outputs came from")
        if inputs is not None and dims:
            raise InputError("--inputs already gives every size: leave out --dim")
        source, model = Path(source), ShardedModel.load(sharded)
        original = read_model(source)
        _check_pair(source, original, model)
        tolerance = Tolerance.choose(original, rtol, atol)
        wanted = None if expected is None else _expected_outputs(expected, original.graph)
        if inputs is None:
            progress("running the original", 0, 0)
            feed, wanted = _first_accepted(source, _candidates(original.graph, model, dims))
        else:
            feed = as_arrays(inputs)
        del original  # which may hold every weight

    progress("running the ranks", 0, 0)
    actual = run(sharded, feed, **options)
    if wanted is None:
        progress("running the original", 0, 0)
        wanted = Stock(source).run(feed)
    outputs = [_compare(name, actual[name], value, tolerance) for name, value in wanted.items()]
    origin = ""
    if expected is None and (wrong := [output.name for output in outputs if output.problem]):
        progress("looking for the first difference", 0, 0)
        origin = _origin(source, model, feed, wrong, tolerance)
    shapes = {name: np.shape(array) for name, array in feed.items()}
    return Verification(outputs, tolerance, shapes, origin)


def _check_pair(source: Path, original: onnx.ModelProto, model: ShardedModel) -> None:
    if ops.MANIFEST in ops.metadata(original):
        raise InputError(f"{source} is already sharded: give the original model first")
    graph, manifest = original.graph, model.manifest
    optional = {tensor.name for tensor in graph.initializer}
    unmatched = ({each.name for each in graph.input} ^ {e.name for e in manifest.inputs}) - optional
    unmatched |= {each.name for each in graph.output} ^ {each.name for each in manifest.outputs}
    if unmatched:
        raise InputError(
            f"{model.path} was not made from {source}: only one of them has {min(unmatched)!r}"
        )


def _expected_outputs(expected: Inputs, graph: onnx.GraphProto) -> Arrays:
    arrays, names = as_arrays(expected), [value.name for value in graph.output]
    if arrays.keys() != set(names):
        raise InputError(f"--expected holds {list(arrays)}, but the model's outputs are {names}")
    return {name: np.asarray(arrays[name]) for name in names}


def _candidates(
    graph: onnx.GraphProto, model: ShardedModel, dims: Mapping[str, int] | None
) -> Iterator[Arrays]:
    sizes = {**given_sizes(model, dims, None), **(dims or {})}
    inferred = {each.name: each.spec.shape for each in model.manifest.inputs if each.spec}
    return made_inputs(graph, sizes, max(MIN_BATCH, model.manifest.mesh.size), inferred)


def _first_accepted(source: Path, candidates: Iterator[Arrays]) -> tuple[Arrays, dict[str, Any]]:
    session = Stock(source)
    for feed in candidates:
        try:
            return feed, session.run(feed)
        except InputError as error:
            reason = str(error).strip()
    raise InputError(f"made-up inputs do not suit: give --inputs, or sizes with --dim ({reason})")


def _compare(name: str, got: Any, expected: Any, tolerance: Tolerance) -> Comparison:
    """Compare tensors, and the sequences, maps and optionals that hold them."""
    if isinstance(expected, dict):
        got, expected = ([*map(np.asarray, sum(each.items(), ()))] for each in (got, expected))
    if not isinstance(expected, list):
        return compare(name, np.asarray(got), np.asarray(expected), tolerance)
    if len(got) != len(expected):
        return Comparison(name, f"it has {len(got)} entries, expected {len(expected)}")
    parts = (_compare(name, *pair, tolerance) for pair in zip(got, expected, strict=True))
    return max(parts, key=lambda part: (bool(part.problem), part.error), default=Comparison(name))


def _origin(
    source: Path, model: ShardedModel, feed: Arrays, wrong: list[str], tolerance: Tolerance
) -> str:
    try:
        first = first_difference(source, model, feed, wrong, tolerance)
    except InputError as error:
        return f"intermediate values cannot be compared: {error}"
    if first is None:
        return "no intermediate value differs in the unrolled model: suspect the provider or chance"
    return f"the first value that differs is {first.name}: {first.problem}"
