"""Hold the least `--memory` that the planner accepts against a rank's real peak (Linux only).

    python -m tools.validate_memory [MODEL...]

With no model named, it measures all and writes the table of docs/planner.md. It exits with 1 if a
rank passes the limit, or takes 60% of it or less. A busy machine gives the same figures.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import psutil

import graphshard
import models
from tools.doc_tables import PLANNER_PAGE, row, write_table

LEAST_USED = 0.6
_TITLES = "model", "mesh", "work", "input", "limit", "peak", "used", "constants"
_TOKEN_IDS = 30_000  # no vocabulary here is smaller
_STEP_TOKENS = 20


class Case(NamedTuple):
    model: str  # a name of `models`, which "/float16" converts
    mesh: str
    rows: int
    length: int  # tokens, or an image's side
    work: str = "run"  # or "decode", with that many tokens in a kept cache, or "train"
    fitted: bool = False  # whether the planner's constants were chosen on it


CASES = [
    Case("minilm", "tp=2", 1, 16, fitted=True),
    Case("minilm", "tp=2", 8, 256, fitted=True),
    Case("minilm_fused", "tp=2", 8, 512, fitted=True),
    Case("minilm/float16", "tp=2", 8, 256, fitted=True),
    Case("genai_int4", "tp=2", 1, 1024, fitted=True),
    Case("resnet50", "dp=2", 8, 224, fitted=True),
    Case("minilm", "dp=2", 4, 128, "train", fitted=True),
    Case("minilm", "fsdp=2", 2, 16, "train", fitted=True),
    Case("minilm", "tp=2", 8, 128, "train", fitted=True),
    Case("vae", "dp=2", 2, 112, fitted=True),
    Case("genai_llama1b", "tp=2", 1, 16, fitted=True),
    Case("bert/float16", "tp=2", 1, 16),
    Case("bert", "pp=2", 4, 64),
    Case("minilm_int8", "cp=2", 4, 512),
    Case("distilgpt2_kv", "tp=2", 1, 256),
    Case("distilgpt2_kv", "tp=2", 2, 500, "decode"),
    Case("genai_fp32", "tp=2", 1, 600, "decode"),
    Case("bert", "tp=2", 2, 32, "train"),
    Case("resnet50", "dp=2", 4, 224, "train"),
]


class Measured(NamedTuple):
    limit: int
    peak: int

    @property
    def holds(self) -> bool:
        return LEAST_USED * self.limit < self.peak <= self.limit


def measure(case: Case, scratch: Path) -> Measured:
    source, feed = _source(case.model, scratch), _feed(case)
    others = set(psutil.Process().children(recursive=True))

    def peak() -> int:
        """The most that any rank has had resident since it started."""
        ranks = set(psutil.Process().children(recursive=True)) - others
        statuses = "".join(Path(f"/proc/{each.pid}/status").read_text() for each in ranks)
        return 1024 * max(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses)))

    if case.work == "train":
        (output, *_) = onnx.load(source, load_external_data=False).graph.output
        options = {"mesh": case.mesh, "memory": "1TB", "loss": f"output:{output.name}"}
        with graphshard.Trainer(source, typical_batch=feed, threads=1, **options) as trainer:
            for _ in range(3):
                trainer.step(feed)
            return Measured(trainer.choice.peak, peak())
    out = scratch / "sharded.onnx"
    limit = graphshard.rewrite(source, out, mesh=case.mesh, memory="1TB", inputs=feed).choice.peak
    with graphshard.Session(out, threads=1) as session:
        if case.work == "decode":
            _decode(session, feed)
        else:
            for _ in range(2):
                session.run(None, feed)
        return Measured(limit, peak())


def _decode(session: graphshard.Session, last: dict[str, np.ndarray]) -> None:
    """Grow a kept cache from nothing, some tokens at a time, as far as the feed `last`."""
    pasts = [name for name in last if name.startswith("past")]
    cache = [last[name][:, :, :0] for name in pasts]
    (rows, total), step = last["attention_mask"].shape, last["input_ids"].shape[1]
    for end in range(step, total + 1, step):
        feed = last | dict(zip(pasts, cache, strict=True))
        feed["attention_mask"] = last["attention_mask"][:, :end]
        if "position_ids" in feed:
            feed["position_ids"] = np.tile(np.arange(end - step, end), (rows, 1))
        _, *cache = session.run(None, feed, keep=["present*"])


def _source(model: str, scratch: Path) -> Path:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    name, _, is_half = model.partition("/")
    path, half = models.build(name) / "model.onnx", scratch / f"{name}_float16.onnx"
    if is_half and not half.exists():
        converted = OnnxModel(convert_float_to_float16(onnx.load(path)))
        converted.topological_sort()
        onnx.save(converted.model, half, save_as_external_data=True, location=f"{half.name}.data")
    return half if is_half else path


def _feed(case: Case) -> dict[str, np.ndarray]:
    """Token ids are random, so that they touch as much of a table as they can."""
    examples = np.load(models.build(case.model.partition("/")[0]) / "inputs.npz")
    rows, total = case.rows, case.length
    new = _STEP_TOKENS if case.work == "decode" else total
    feed = {}
    for name, example in examples.items():
        if name.startswith("past"):
            _, heads, _, width = example.shape
            feed[name] = np.zeros((rows, heads, total - new, width), example.dtype)
        elif name == "input_ids":
            feed[name] = np.random.default_rng(0).integers(_TOKEN_IDS, size=(rows, new))
        elif name == "attention_mask":
            feed[name] = np.ones((rows, total), example.dtype)
        elif example.ndim == 2:
            feed[name] = np.zeros((rows, new), example.dtype)
        else:
            feed[name] = np.resize(example, (rows, example.shape[1], total, total))
    return feed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL")
    names, rows, missed = parser.parse_args().names, [], False
    for case in (case for case in CASES if not names or case.model in names):
        with tempfile.TemporaryDirectory() as folder:
            found = measure(case, Path(folder))
        rows.append(table_row(case, found))
        print(rows[-1], flush=True)
        missed |= not found.holds
    if not names:
        write_table(PLANNER_PAGE, "### Measured memory", _TITLES, rows)
    return int(missed)


def table_row(case: Case, found: Measured) -> str:
    what = f"`{case.model}`", f"`{case.mesh}`", case.work, f"{case.rows}×{case.length:,}"
    sizes = (f"{each / 1e6:,.0f}" for each in found)
    role = "fitted" if case.fitted else "held out"
    return row([*what, *sizes, f"{found.peak / found.limit:.0%}", role])


if __name__ == "__main__":
    sys.exit(main())
