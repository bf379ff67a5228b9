"""Whether a sharded model's outputs are the original's, as far as rounding lets anyone tell."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphshard.errors import InputError
from graphshard.format.sharded import ShardedModel
from graphshard.input_sizes import Arrays
from graphshard.report.compare import Array, Comparison, Tolerance, compare, is_float, needed_rtol
from graphshard.report.mismatch import first_difference
from graphshard.report.noise import nudged_outputs
from graphshard.runtime.arrays import native

Outputs = Mapping[str, Any]
UNTOLD = "these inputs cannot tell"
_MARGIN = 2  # over the noise that was seen


@dataclass(frozen=True)
class Trial:
    """What the two models made of one set of inputs."""

    inputs: Arrays
    got: Outputs
    expected: Outputs


@dataclass(frozen=True)
class Verdict:
    outputs: list[Comparison]
    tolerance: Tolerance
    origin: str = ""

    @property
    def wrong(self) -> list[str]:
        return [output.name for output in self.outputs if is_wrong(output)]


def is_wrong(output: Comparison) -> bool:
    return bool(output.problem) and not output.problem.startswith(UNTOLD)


def compare_outputs(
    trial: Trial, tolerance: Tolerance, noise: Mapping[tuple[str, int], Array] = {}
) -> Verdict:
    def one(name: str) -> Comparison:
        got, expected = tensors(trial.got[name]), tensors(trial.expected[name])
        if len(got) != len(expected):
            return Comparison(name, f"it has {len(got)} entries, expected {len(expected)}")
        parts = (
            compare(name, *pair, tolerance, noise=noise.get((name, at)))
            for at, pair in enumerate(zip(got, expected, strict=True))
        )
        return max(parts, key=Comparison.severity, default=Comparison(name))

    return Verdict(list(map(one, trial.expected)), tolerance)


def judge(
    source: Path,
    sharded: ShardedModel,
    trial: Trial,
    tolerance: Tolerance,
    quantized: bool,
    progress: Callable[[str], None] = lambda label: None,
) -> Verdict:
    """Compare the outputs. Where they differ, ask whether rounding explains it, or else what."""
    verdict = compare_outputs(trial, tolerance)
    if not verdict.wrong:
        return verdict
    progress("looking for the first difference")
    inner = replace(tolerance, strict=False)
    try:
        first = first_difference(source, sharded, trial.inputs, verdict.wrong, inner)
    except InputError as error:
        first, origin = None, f"intermediate values cannot be compared: {error}"
    else:
        origin = (
            "no intermediate value differs in the unrolled model: suspect the provider or chance"
        )
    if first:
        origin = (
            f"the first value that differs is {first.comparison.name}: {first.comparison.problem}"
        )
    # Noise is wide in a quantized model, so it excuses nothing that starts where there is none.
    if tolerance.strict and not (quantized and first and first.certain):
        progress("measuring the original's rounding noise")
        try:
            for verdict in _with_noise(source, sharded, trial, tolerance, quantized):
                if not verdict.wrong:
                    break
        except InputError:  # its opset is too old, or a nudge has changed a size
            verdict = compare_outputs(trial, tolerance.unmeasured(quantized))
    return replace(verdict, origin=origin) if verdict.wrong else verdict


def _with_noise(
    source: Path, sharded: ShardedModel, trial: Trial, tolerance: Tolerance, quantized: bool
) -> Iterator[Verdict]:
    """The verdict after each further run of the nudged original.

    Each element is allowed its own noise. But one rounding that tips in a quantized model tips
    others all over, so there the noise of any element of a tensor counts for all.
    """
    tolerance = replace(tolerance, reason="plus the noise of rounding, measured on the original")
    noise: dict[tuple[str, int], Array] = {}
    for nudged in nudged_outputs(source, sharded, trial.inputs):
        for name, value in nudged.items():
            sides = map(tensors, (value, trial.expected[name], trial.got[name]))
            for at, (moved, expected, got) in enumerate(zip(*sides, strict=False)):
                if not moved.shape == expected.shape == got.shape:
                    continue
                if is_float(expected):
                    seen = _MARGIN * _float_noise(moved, expected, tolerance, quantized)
                else:
                    seen = np.asarray(moved != expected)
                    if quantized and np.sum(got != expected) <= _MARGIN * seen.sum():
                        seen = np.asarray(True)
                noise[name, at] = np.maximum(seen, noise.get((name, at), seen))
        verdict = compare_outputs(trial, tolerance, noise)
        drowned = {
            name
            for (name, at), seen in noise.items()
            if _drowns(seen, tensors(trial.expected[name])[at], tolerance)
        }
        problem = f"{UNTOLD}, since the original's own noise is as large as its values"
        outputs = [
            replace(each, problem=problem) if each.name in drowned and not each.problem else each
            for each in verdict.outputs
        ]
        yield replace(verdict, outputs=outputs)


def _drowns(noise: Array, expected: Array, tolerance: Tolerance) -> bool:
    if not is_float(expected):
        return False
    sizes = np.maximum(np.abs(expected), replace(tolerance, strict=False).scale(expected))
    return bool(2 * np.sum(noise > sizes / 2) > noise.size)


def _float_noise(moved: Array, expected: Array, tolerance: Tolerance, shared: bool) -> Array:
    wide = np.promote_types(expected.dtype, np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        if shared:
            scale = replace(tolerance, strict=False).scale(expected)
            sizes = np.maximum(np.abs(expected, dtype=wide), scale)
            noise = needed_rtol(moved, expected, scale) * sizes
        else:
            noise = np.abs(np.subtract(moved, expected, dtype=wide))
    tipped = np.isfinite(moved) != np.isfinite(expected)
    return np.asarray(np.where(tipped, np.inf, np.where(np.isfinite(noise), noise, 0)), wide)


def tensors(value: Any) -> list[Array]:
    """A tensor, or those in a sequence, a map or an optional."""
    if isinstance(value, dict):
        value = [part for entry in value.items() for part in entry]
    if isinstance(value, list):
        return [tensor for each in value for tensor in tensors(each)]
    return [native(value)]


def blindness(value: Any) -> str:
    """Why an expected output would look the same from a wrong model, if it would."""
    parts = [each.reshape(-1) for each in tensors(value) if each.size]
    if value is None or not parts:
        return "it is empty"
    finite = [each[np.isfinite(each)] if is_float(each) else each for each in parts]
    if not (finite := [each for each in finite if each.size]):
        return "it has no finite value"
    first = finite[0][0]
    if any((each != first).any() for each in finite):
        return ""
    lone = sum(each.size for each in finite) == 1
    return "" if lone and (first or not is_float(finite[0])) else f"it is {first} throughout"
