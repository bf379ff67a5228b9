"""What was measured, how it stands against the targets, and the file that keeps it."""

import json
import os
import platform
import re
import statistics
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

from graphshard.format.files import atomic
from tools.bench.row import BenchError, Measure, Row, Target

ROOT = Path(__file__).parents[2]
SAVED = ROOT / ".cache" / "bench" / "results.json"
VERSION = 1
PACKAGES = "onnxruntime", "onnxruntime-genai", "mpich", "torch", "transformers", "jax"


@dataclass(frozen=True)
class Figures:
    """One contender's seconds in each round, and the bytes of its largest process."""

    seconds: list[float]
    peak_memory: int
    activation_memory: int

    def of(self, measure: Measure) -> float:
        return {
            "time": statistics.median(self.seconds),
            "peak memory": self.peak_memory,
            "activation memory": self.activation_memory,
        }[measure]


@dataclass(frozen=True)
class Result:
    figures: dict[str, Figures]
    error: float | None  # the largest between outputs, if there are any
    setting: str


@dataclass(frozen=True)
class Comparison:
    """A target, with the figures that it is about."""

    row: Row
    target: Target
    subject: Figures
    peer: Figures

    @property
    def ratio(self) -> float:
        measure = self.target.measure
        return self.target.ratio(self.subject.of(measure), self.peer.of(measure))

    @property
    def met(self) -> bool | None:
        return self.target.is_met(self.ratio)


def compare(row: Row, result: Result) -> list[Comparison]:
    """For each target whose two contenders were measured."""
    figures = result.figures
    return [
        Comparison(row, target, figures[target.subject], figures[target.peer])
        for target in row.targets
        if target.subject in figures and target.peer in figures
    ]


def describe_setting() -> str:
    """The hardware and the versions."""
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = models[0] if models else platform.machine()
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return f"{len(os.sched_getaffinity(0))} cores ({processor}), {', '.join(versions)}"


def load(path: Path) -> dict[str, Result]:
    if not path.exists():
        return {}
    stored = json.loads(path.read_text())
    if stored["version"] != VERSION:
        raise BenchError(f"{path} is of another version: delete it")
    return {
        name: Result(**row | {"figures": {n: Figures(**f) for n, f in row["figures"].items()}})
        for name, row in stored["rows"].items()
    }


def merge(path: Path, results: Mapping[str, Result]) -> None:
    """Add `results` to the file, in place of earlier ones of the same rows."""
    rows = {name: asdict(result) for name, result in {**load(path), **results}.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as scratch:
        scratch.write_text(json.dumps({"version": VERSION, "rows": rows}, indent=1))
