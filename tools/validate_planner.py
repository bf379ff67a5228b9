"""Hold the planner's predictions on 2 ranks against measurements (Linux only).

    graphshard calibrate cluster.toml --ranks 2
    python -m tools.validate_planner cluster.toml [MODEL...]

docs/planner.md has the method. It exits with 1 if any row misses a bar.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import psutil

import graphshard
import models

MESHES = "dp=2", "tp=2", "cp=2", "pp=2"
TIME_BAR, MEMORY_BAR = 0.1, 0.2
ROUNDS, ROUND_SECONDS = 7, 0.1


def _video(rows: int, frames: int, side: int) -> dict[str, tuple[int, ...]]:
    return {
        "hidden_states": (rows, 4, frames, side, side),
        "timestep": (rows, frames * side**2 // 4),
        "encoder_hidden_states": (rows, 14, 16),
    }


# The shape of every input, or of each.
SIZES = {
    "minilm": [(1, 16), (8, 128)],
    "distilgpt2": [(1, 16), (2, 128)],
    "bert": [(1, 16), (2, 128)],
    "resnet50": [(1, 3, 224, 224), (4, 3, 224, 224)],
    "wan_t2d": [_video(1, 4, 32), _video(2, 8, 32)],
    "smollm2": [(1, 16), (2, 256)],
    "distilgpt2_opset23": [(1, 64), (4, 128)],
}


class Memory(NamedTuple):
    peak: int  # resident since it was last reset, without the code that all ranks share
    unread: int  # the part of the mapped weights that is not resident


class Ranks:
    """A Session, and its processes."""

    def __init__(self, stack: ExitStack, path: Path) -> None:
        before = set(psutil.Process().children(recursive=True))
        self.session = stack.enter_context(graphshard.Session(path, threads=1))
        self._processes = set(psutil.Process().children(recursive=True)) - before
        self.loading = self.memory().peak
        for process in self._processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak

    def seconds(self, feed: dict[str, np.ndarray]) -> float:
        """The mean of as many runs as fill a round."""
        start, runs = time.perf_counter(), 0
        while not runs or time.perf_counter() - start < ROUND_SECONDS:
            self.session.run(None, feed)
            runs += 1
        return (time.perf_counter() - start) / runs

    def memory(self) -> Memory:
        return max(map(_memory, self._processes), key=sum)


def _memory(process: psutil.Process) -> Memory:
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    maps = process.memory_maps()
    code = sum(each.rss for each in maps if ".so" in Path(each.path).suffixes)
    unread = sum(each.size - each.rss for each in maps if each.path.endswith(".safetensors"))
    return Memory(1024 * int(peak) - code, unread)


def fixed_cost(scratch: Path) -> int:
    """What a rank holds that runs one node and one collective: Python, MPI and onnxruntime."""
    header = '<ir_version: 10, opset_import: ["" : 20]>'
    text = "g (float[2] x) => (float[2] y) { y = Relu (x) }"
    onnx.save(onnx.parser.parse_model(header + text), scratch / "least.onnx")
    graphshard.rewrite(scratch / "least.onnx", scratch / "least-dp.onnx", mesh="dp=2")
    with ExitStack() as stack:
        ranks = Ranks(stack, scratch / "least-dp.onnx")
        ranks.seconds({"x": np.ones(2, np.float32)})
        return ranks.memory().peak


def feeds(name: str) -> Iterator[dict[str, np.ndarray]]:
    examples = np.load(models.build(name) / "inputs.npz")
    for size in SIZES[name]:
        shapes = size if isinstance(size, dict) else dict.fromkeys(examples, size)
        yield {key: np.resize(examples[key], shape) for key, shape in shapes.items()}


def validate(name: str, cluster: Path, scratch: Path, fixed: int) -> Iterator[bool]:
    """Prints a row for each size, the smaller first, and yields whether it meets both bars."""
    source = models.build(name) / "model.onnx"
    with ExitStack() as stack:
        running = {}
        for mesh in MESHES:
            if not (path := scratch / f"{name}-{mesh}.onnx").exists():
                graphshard.rewrite(source, path, mesh=mesh, inputs=list(feeds(name))[-1])
            running[mesh] = Ranks(stack, path)
        for feed in feeds(name):
            choice = graphshard.choose_plan(source, ranks=2, inputs=feed, cluster=cluster)
            rounds = [[each.seconds(feed) for each in running.values()] for _ in range(1 + ROUNDS)]
            medians = map(statistics.median, zip(*rounds[1:], strict=True))
            times = dict(zip(MESHES, medians, strict=True))
            mesh = str(choice.mesh)
            memory = running[mesh].memory()
            slower, measured = times[mesh] / min(times.values()) - 1, sum(memory) - fixed
            error = choice.peak / measured - 1
            predicted = {str(each.mesh): each.seconds for each in choice.candidates}
            cells = [
                f"`{name}`",
                "×".join(map(str, next(iter(feed.values())).shape)),
                *(f"{1e3 * times[each]:.3g} ({1e3 * predicted[each]:.3g})" for each in MESHES),
                f"`{mesh}`",
                f"{slower:.0%}",
                *(f"{each / 1e6:.0f}" for each in (choice.peak, measured, memory.unread)),
                f"{error:+.0%}",
                f"{(running[mesh].loading - fixed) / 1e6:.0f}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
            yield slower <= TIME_BAR and abs(error) <= MEMORY_BAR


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cluster", type=Path)
    parser.add_argument("names", nargs="*", default=list(SIZES), metavar="MODEL")
    parser.add_argument("--keep", type=Path, help="a folder for the sharded models, to reuse")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = arguments.keep or Path(folder)
        fixed = fixed_cost(scratch)
        print(f"A rank's fixed cost is {fixed / 1e6:.0f} MB. Times are ms: measured (predicted).")
        titles = "choice | over the best | predicted MB | measured MB | unread | error | loading"
        print(f"| model | input | {' | '.join(MESHES)} | {titles} |")
        rows = (validate(name, arguments.cluster, scratch, fixed) for name in arguments.names)
        met = [each for row in rows for each in row]
        return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
