"""Hold the planner's predicted times on 2 ranks against measurements, on an idle machine.

    python -m tools.validate_planner [MODEL...]

With no model named, it measures all and writes the table of docs/planner.md, which has the method.
It exits with 1 if a choice is more than 10% slower than the best mesh.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import graphshard
import models
from tools.doc_tables import PLANNER_PAGE, row, write_table

MESHES = "dp=2", "tp=2", "cp=2", "pp=2"
MOST_OVER_THE_BEST = 0.1
ROUNDS, ROUND_SECONDS = 7, 0.1
_TITLES = "model", "input", *(f"`{mesh}`" for mesh in MESHES), "over the best"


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


def seconds(session: graphshard.Session, feed: dict[str, np.ndarray]) -> float:
    """The mean of as many runs as fill a round."""
    start, runs = time.perf_counter(), 0
    while not runs or time.perf_counter() - start < ROUND_SECONDS:
        session.run(None, feed)
        runs += 1
    return (time.perf_counter() - start) / runs


def feeds(name: str) -> Iterator[dict[str, np.ndarray]]:
    examples = np.load(models.build(name) / "inputs.npz")
    for size in SIZES[name]:
        shapes = size if isinstance(size, dict) else dict.fromkeys(examples, size)
        yield {key: np.resize(examples[key], shape) for key, shape in shapes.items()}


def validate(name: str, cluster: Path, scratch: Path) -> Iterator[tuple[str, bool]]:
    """A row for each size, and whether its choice meets the bar."""
    source = models.build(name) / "model.onnx"
    with ExitStack() as stack:
        sessions = []
        for mesh in MESHES:
            path = scratch / f"{mesh}.onnx"
            graphshard.rewrite(source, path, mesh=mesh, inputs=list(feeds(name))[-1])
            sessions.append(stack.enter_context(graphshard.Session(path, threads=1)))
        for feed in feeds(name):
            choice = graphshard.choose_plan(source, ranks=2, inputs=feed, cluster=cluster)
            rounds = [[seconds(each, feed) for each in sessions] for _ in range(1 + ROUNDS)]
            medians = map(statistics.median, zip(*rounds[1:], strict=True))
            times = dict(zip(MESHES, medians, strict=True))
            cells = {mesh: _milliseconds(times[mesh]) for mesh in MESHES}
            chosen = str(choice.mesh)
            cells[chosen] = f"**{cells[chosen]}**"
            for each in choice.candidates:
                cells[str(each.mesh)] += f" ({_milliseconds(each.seconds)})"
            shape = "×".join(map(str, next(iter(feed.values())).shape))
            slower = times[chosen] / min(times.values()) - 1
            line = row([f"`{name}`", shape, *cells.values(), f"{slower:.0%}"])
            yield line, slower <= MOST_OVER_THE_BEST


def _milliseconds(duration: float) -> str:
    return f"{1e3 * duration:,.{int(duration < 0.02)}f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL")
    names, rows, missed = parser.parse_args().names, [], False
    with tempfile.TemporaryDirectory() as folder:
        cluster = Path(folder, "cluster.toml")
        print(graphshard.calibrate(cluster, ranks=2, threads=1))
        for name in names or SIZES:
            for line, met in validate(name, cluster, Path(folder)):
                print(line, flush=True)
                rows.append(line)
                missed |= not met
    if not names:
        write_table(PLANNER_PAGE, "### Measured times", _TITLES, rows)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
