"""Checking a sharded model, on real ranks, against the original in stock onnxruntime."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.files import PathLike, read_model
from graphshard.format.sharded import ShardedModel
from graphshard.input_sizes import Arrays, Inputs, as_arrays
from graphshard.report.compare import Comparison, Tolerance, is_quantized
from graphshard.report.inputs import MadeInputs, given_sizes
from graphshard.report.judge import (
    UNTOLD,
    Outputs,
    Trial,
    blindness,
    compare_outputs,
    is_wrong,
    judge,
)
from graphshard.report.mismatch import feeding
from graphshard.report.stock import Stock, with_custom_ops
from graphshard.report.stored import compare_weights
from graphshard.runtime.options import find_libraries
from graphshard.runtime.rpc.ranks import checking
from graphshard.runtime.session import ShardedSession
from graphshard.runtime.signature import ModelSignature

MIN_BATCH = 4


@dataclass(frozen=True)
class Verification:
    """True if every output and weight agrees. If not, `origin` says where the difference starts."""

    outputs: list[Comparison]
    weights: list[Comparison]
    tolerance: Tolerance
    shapes: dict[str, tuple[int, ...]]  # of the inputs
    origin: str = ""

    def __bool__(self) -> bool:
        return not any(each.problem for each in (*self.outputs, *self.weights))

    def __str__(self) -> str:
        shapes = ", ".join(f"{name}{list(shape)}" for name, shape in self.shapes.items())
        damaged = [weight for weight in self.weights if weight.problem]
        agreeing = len(self.weights) - len(damaged)
        weights = f"weights: {agreeing} of {len(self.weights)} agree with the original's"
        weights += f"; the first that does not is {damaged[0]}" if damaged else ""
        lines = f"inputs: {shapes}", f"tolerance: {self.tolerance}", self.weights and weights
        parts = *lines, *self.outputs, self.origin, self._verdict(bool(damaged))
        return "\n".join(map(str, filter(None, parts)))

    def _verdict(self, damaged: bool) -> str:
        wrong = [each.name for each in self.outputs if is_wrong(each)]
        if wrong or damaged:
            return f"MISMATCH in {', '.join(wrong) or 'the weights'}"
        if untold := [each.name for each in self.outputs if each.problem]:
            return f"UNDECIDED: give --inputs that show more in {', '.join(untold)}"
        return "OK: every output agrees"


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
    """Compare both models' weights, and their outputs. `options` are those of `Session`.

    Without `inputs`, it makes seeded ones of the sizes in `dims`. With `expected` outputs, it does
    not run `source`.
    """

    def say(label: str) -> None:
        progress(label, 0, 0)

    with (
        checking(options.get("transport"), options.get("provider")),
        with_custom_ops(libraries := find_libraries(options.get("custom_ops"))),
    ):
        if inputs is None and expected is not None:
            raise InputError("--expected needs the --inputs that those outputs came from")
        if inputs is not None and dims:
            raise InputError("--inputs already gives every size: leave out --dim")
        source, model = Path(source), ShardedModel.load(sharded)
        original = read_model(source)
        _check_pair(source, original, model)
        tolerance = Tolerance.choose(original, rtol, atol, runnable=expected is None)
        quantized, needs = is_quantized(original), _weights_needed(original.graph)
        references: list[tuple[Arrays, Outputs]] = []
        if inputs is None:
            say("running the original")
            references += _made_references(source, original.graph, model, dims)
        else:
            feed = _checked_feed(model, inputs)
            if expected is not None:
                references.append((feed, _expected_outputs(expected, original.graph)))
        say("comparing the weights")
        exact = Tolerance(rtol or 0, atol or 0)
        try:
            weights = list(compare_weights(original.graph, source.parent, model, exact))
        except InputError:
            if expected is None:
                raise
            weights = []  # expected outputs stand in for the original's data files too
        del original  # which may hold every weight
        if not references:
            say("running the original")
            references.append((feed, Stock(source).run(feed)))

    say("running the ranks")
    with ShardedSession(sharded, **options) as session:
        trials = [
            Trial(feed, dict(zip(wanted, session.run(list(wanted), feed), strict=True)), wanted)
            for feed, wanted in references
        ]
    verdicts = []
    for trial in trials:
        if expected is None:
            with with_custom_ops(libraries):
                verdict = judge(source, model, trial, tolerance, quantized, say)
        else:
            verdict = compare_outputs(trial, tolerance)
        if verdict.wrong:
            shapes = _shapes(trial)
            return Verification(verdict.outputs, weights, verdict.tolerance, shapes, verdict.origin)
        verdicts.append(verdict)
    untold = _untold(trials, needs)
    sides = zip(*(verdict.outputs for verdict in verdicts), strict=True)
    # No output is wrong, so one with a problem could not tell. Another trial may have.
    worst = (max(same, key=lambda each: (not each.problem, each.severity())) for same in sides)
    outputs = [replace(each, problem=untold.get(each.name, each.problem)) for each in worst]
    widest = next((each.tolerance for each in verdicts if each.tolerance != tolerance), tolerance)
    origin = next((f"the weight {each.name} differs" for each in weights if each.problem), "")
    return Verification(outputs, weights, widest, _shapes(trials[0]), origin)


def _shapes(trial: Trial) -> dict[str, tuple[int, ...]]:
    arrays = trial.inputs.items()
    return {
        name: (len(item),) if isinstance(item, list) else np.shape(item) for name, item in arrays
    }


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


def _checked_feed(model: ShardedModel, inputs: Inputs) -> Arrays:
    """The inputs as the ranks will get them: onnxruntime would misread big-endian ones."""
    signature = ModelSignature(model)
    given = as_arrays(inputs, [each.name for each in signature.inputs])
    signature.check_names(given)
    feed = {name: item for name, item in signature.convert(given).items() if name in given}
    signature.check_shapes({n: item.shape for n, item in feed.items() if hasattr(item, "shape")})
    return feed


def _expected_outputs(expected: Inputs, graph: onnx.GraphProto) -> Arrays:
    names = [value.name for value in graph.output]
    arrays = as_arrays(expected, names, "output")
    if arrays.keys() != set(names):
        raise InputError(f"--expected holds {list(arrays)}, but the model's outputs are {names}")
    return {name: np.asarray(arrays[name]) for name in names}


def _made_references(
    source: Path, graph: onnx.GraphProto, model: ShardedModel, dims: Mapping[str, int] | None
) -> Iterator[tuple[Arrays, Outputs]]:
    """Made-up inputs with the original's outputs: one set, and for a decoder one more step."""
    sizes = {**given_sizes(model, dims, None), **(dims or {})}
    inferred = {each.name: each.spec.shape for each in model.manifest.inputs if each.spec}
    made = MadeInputs(graph, sizes, max(MIN_BATCH, model.manifest.mesh.size), inferred)
    session = Stock(source)
    yield _most_telling(session, made.candidates())
    try:
        yield _most_telling(session, made.decoding_steps())
    except InputError:
        return


def _most_telling(session: Stock, candidates: Iterable[Arrays]) -> tuple[Arrays, Outputs]:
    best, reason = None, ""
    for feed in candidates:
        try:
            outputs = session.run(feed)
        except InputError as error:
            reason = reason or str(error).strip()
            continue
        blind = sum(bool(blindness(value)) for value in outputs.values())
        if best is None or blind < best[0]:
            best = blind, feed, outputs
        if not blind:
            break
    if best is None:
        raise InputError(
            f"made-up inputs do not suit: give --inputs, or sizes with --dim ({reason})"
        )
    return best[1:]


def _weights_needed(graph: onnx.GraphProto) -> dict[str, set[str]]:
    """For each output, the initializers of more than one element that it is computed from."""
    weights = {tensor.name for tensor in ops.tensors(graph) if np.prod(tensor.dims) > 1}
    return {
        output.name: weights.intersection(
            name for node in ops.walk(feeding(graph, [output.name])) for name in node.input
        )
        for output in graph.output
    }


def _untold(trials: list[Trial], needs: Mapping[str, set[str]]) -> dict[str, str]:
    """The outputs that show nothing, unless other outputs show all that they are made from."""
    reasons = {name: [blindness(trial.expected[name]) for trial in trials] for name in needs}
    telling = [name for name in needs if not all(reasons[name])]
    shown = set[str]().union(*(needs[name] for name in telling))
    return {
        name: f"{UNTOLD}, since in the original {reasons[name][0]}"
        for name in needs
        if not telling or not needs[name] <= shown
    }
