"""Tries transformers' model types, as tiny models, through `export`, `tp=2` and `verify`.

    python -m tools.architectures export FOLDER [TYPE...] [--seconds N]
    python -m tools.architectures shard FOLDER [TYPE...] [--seconds N]
    python -m tools.architectures publish FOLDER

FOLDER keeps each type's export and result. Without TYPEs, a step takes those that it has not done,
in a seeded order. `publish` writes the counts into the manual.
"""

import argparse
import gc
import json
import random
import re
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import graphshard
from graphshard.format.files import atomic

PAGE = Path(__file__).parent.parent / "docs" / "export.md"
HEADING = "### Results\n"
CPU_SECONDS = 40  # for one step of one type
FIXED_SIZES = {
    "sequence": 6,
    "decoder_sequence": 4,
    "height": 64,
    "width": 64,
    "samples": 4000,
    "frames": 64,
}
TOLERANCE = 1e-3  # of an output's largest value
EXPORTED, WRONG = "exported", "differs from torch"
NOT_TINY, TOO_SLOW = "not tried: no tiny config", f"stopped after {CPU_SECONDS} s"
_REFUSALS = {
    "no example is known|kinds of types": "refused: an input with no example",
    "does not run on": "refused: the tiny model does not run on the example",
    "tensor's value": "refused: its code depends on a tensor's value",
    "only one size": "refused: its code fixes a size",
    "cannot export": "refused: torch cannot export an op",
    "": "refused: the tiny model does not load",
}
Result = dict[str, Any]


class OutOfTime(BaseException):
    """No `except Exception` on the way may take it for a failure of the model."""


@contextmanager
def time_limit() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def export(class_name: str, folder: Path) -> Result:
    """Leaves model.onnx in `folder`, and the inputs that it was compared with torch on."""
    import torch

    from tools.tiny_models import tiny_model

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as saved:
        try:
            model = tiny_model(class_name)
            model.save_pretrained(saved)
        except Exception as error:
            return {"outcome": NOT_TINY, "detail": repr(error)}
        try:
            task, sizes = _export(saved, folder / "model.onnx", None, {})
        except graphshard.InputError as error:
            cause = next(cause for text, cause in _REFUSALS.items() if re.search(text, str(error)))
            return {"outcome": cause, "detail": str(error)}
    feed = _other_inputs(model, bool(task), sizes)
    np.savez(folder / "inputs.npz", **feed)
    with torch.no_grad():
        expected = model(**{name: torch.tensor(x) for name, x in feed.items()}, return_dict=True)
    problem = _difference(folder / "model.onnx", feed, expected)
    outcome = EXPORTED + (", text alone" if task else "") + (", with `--dim`" if sizes else "")
    return {"outcome": WRONG if problem else outcome, "detail": problem}


def _export(
    saved: str, path: Path, task: str | None, sizes: dict[str, int]
) -> tuple[str | None, dict[str, int]]:
    """Gives the flags that a refusal asks for, as a user would, and returns them."""
    try:
        graphshard.export(saved, path, task=task, dims=sizes)
    except graphshard.InputError as error:
        asked = {label: FIXED_SIZES.get(label, 2) for label in re.findall(r"(\w+)=N", str(error))}
        if asked.keys() - sizes.keys():
            return _export(saved, path, task, sizes | asked)
        if not task and "--task text-generation" in str(error):
            return _export(saved, path, "text-generation", {})
        raise
    return task, sizes


def _other_inputs(model: Any, only_text: bool, fixed: dict[str, int]) -> dict[str, Any]:
    """Random inputs with a padded row, whose every dynamic size differs from the example's."""
    from graphshard.exporting.fixed_sizes import with_sizes
    from graphshard.exporting.pretrained_call import plain_call

    call, random = plain_call(model, only_text), np.random.default_rng(0)
    growth = {
        "sequence": 7,
        "decoder_sequence": 3,
        "height": 32,
        "width": 64,
        "samples": 1001,
        "frames": 37,
    }
    sizes = {
        label: call.inputs[name].shape[dim] + growth.get(label, 1)
        for name, labels in call.dims.items()
        for dim, label in labels.items()
    }
    feed = {name: x.numpy() for name, x in with_sizes(call, sizes | fixed).inputs.items()}
    for name, x in feed.items():
        if x.dtype.kind == "f":
            feed[name] = random.standard_normal(x.shape, np.float32)
        elif name.endswith("input_ids"):
            is_image = x == getattr(model.config, "image_token_id", None)
            feed[name] = np.where(is_image, x, random.integers(3, 30, x.shape))
        elif name.endswith("mask"):
            x[-1, ..., -2:] = 0
    return feed


def _difference(path: Path, feed: dict[str, Any], expected: Any) -> str:
    from graphshard.exporting.call import named_tensors

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(path, options)
        found = session.run(None, feed)
    except Exception as error:
        return str(error)
    tensors = named_tensors(expected)
    for output, ours in zip(session.get_outputs(), found, strict=True):
        theirs = tensors[output.name].numpy()
        limit = TOLERANCE * np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, 0, limit):
            return f"{output.name} differs"
    return ""


def shard(folder: Path) -> Result:
    """The fullest rank's shares under tp=2, and what is wrong, if anything."""
    source, inputs = folder / "model.onnx", folder / "inputs.npz"
    with tempfile.TemporaryDirectory() as scratch:
        try:
            graphshard.rewrite(source, sharded := Path(scratch, "tp.onnx"), mesh="tp=2")
            report = graphshard.explain(sharded, inputs=inputs)
            verdict = graphshard.verify(source, sharded, inputs, threads=1)
        except Exception as error:
            return {"problem": repr(error)}
    return {
        "problem": "" if verdict else str(verdict),
        "weights": max(rank.weight_bytes for rank in report.ranks) / report.weight_bytes,
        "flops": max(rank.flops for rank in report.ranks) / report.flops,
    }


def seeded_classes() -> dict[str, str]:
    from tools.tiny_models import model_classes

    pairs = sorted(model_classes().items())
    random.Random(0).shuffle(pairs)
    return dict(pairs)


def results(folder: Path, step: str) -> dict[str, Result]:
    paths = sorted(folder.glob(f"*/{step}.json"))
    return {path.parent.name: json.loads(path.read_bytes()) for path in paths}


def sweep(step: str, folder: Path, chosen: list[str], seconds: float) -> None:
    classes = seeded_classes() if step == "export" else {}
    exports, done = results(folder, "export"), results(folder, step)
    right = [kind for kind, result in exports.items() if result["outcome"].startswith(EXPORTED)]
    end = time.monotonic() + seconds
    for kind in chosen or [kind for kind in classes or right if kind not in done]:
        (place := folder / kind).mkdir(parents=True, exist_ok=True)
        (place / "shard.json").unlink(missing_ok=True)
        try:
            with time_limit():
                result = export(classes[kind], place) if classes else shard(place)
        except OutOfTime:
            result = {"outcome" if classes else "problem": TOO_SLOW}
        with atomic(place / f"{step}.json") as file:
            file.write_text(json.dumps(result))
        print(
            kind,
            f"at {time.process_time():.0f} s",
            *(str(value)[:300] for value in result.values()),
            sep=" | ",
            flush=True,
        )
        # An interrupted trace may leave torch in any state.
        if TOO_SLOW in result.values() or time.monotonic() > end:
            break


def section(folder: Path) -> str:
    exports, shards, by_outcome = (
        results(folder, "export"),
        results(folder, "shard"),
        defaultdict(list),
    )
    for kind, result in exports.items():
        by_outcome[result["outcome"]].append(kind)
    lines = ["", f"{len(exports)} of {len(seeded_classes())} types were taken.", ""]
    lines += ["| outcome | count | types |", "|---|---|---|"]
    for outcome, kinds in sorted(by_outcome.items(), key=lambda entry: -len(entry[1])):
        lines.append(f"| {outcome} | {len(kinds)} | {', '.join(kinds)} |")
    failing = [kind for kind, result in shards.items() if result["problem"]]
    passing = {kind: result for kind, result in shards.items() if kind not in failing}
    verdict = f"Under `tp=2`, {len(passing)} of the {len(shards)} exports pass `verify`."
    lines += ["", verdict + (f" These do not: {', '.join(failing)}." if failing else ""), ""]
    lines += ["| on the fullest rank | median | up to 65% | the others |", "|---|---|---|---|"]
    for what in "weights", "flops":
        shares = {kind: result[what] for kind, result in passing.items()}
        high = [f"{kind} {share:.0%}" for kind, share in shares.items() if share > 0.65]
        median, rest = statistics.median(shares.values()), len(shares) - len(high)
        lines.append(f"| {what} | {median:.0%} | {rest} types | {', '.join(high)} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("step", choices=["export", "shard", "publish"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--seconds", type=float, default=60, help="start no type after this time")
    given = parser.parse_args()
    gc.set_threshold(100_000)  # or a tenth of the time goes to collecting
    if given.step != "publish":
        sweep(given.step, given.folder, given.types, given.seconds)
        return
    before = PAGE.read_text(encoding="utf-8").partition(HEADING)[0]
    with atomic(PAGE) as file:
        file.write_text(before + HEADING + section(given.folder), encoding="utf-8")


if __name__ == "__main__":
    main()
