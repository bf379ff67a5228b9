"""Time tp=2, with a thread on each rank, against one-thread onnxruntime.

    python -m models minilm
    python tools/benchmark_tp.py .cache/models/minilm

The folder holds model.onnx and inputs.npz, whose first row is repeated to the number of tokens.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

import graphshard

TOLERANCE = 1e-4  # of an output's largest value
WARM_UP_RUNS = 3


def largest_error(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    pairs = zip(actual, expected, strict=True)
    return float(np.max([np.abs(a - e).max() / np.abs(e).max() for a, e in pairs]))


def alternate(runners: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Each runner's times in milliseconds. They take turns, so that noise hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(WARM_UP_RUNS + rounds):
        for name, run in runners.items():
            start = time.perf_counter()
            run()
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: found[WARM_UP_RUNS:] for name, found in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--transport", default="mpi")
    options = parser.parse_args()
    source = options.folder / "model.onnx"
    with np.load(options.folder / "inputs.npz") as inputs:
        feed = {name: np.resize(rows[0], (1, options.tokens)) for name, rows in inputs.items()}

    one_thread = onnxruntime.SessionOptions()
    one_thread.intra_op_num_threads = 1
    stock = onnxruntime.InferenceSession(source, one_thread)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "out.onnx")
        graphshard.rewrite(source, path, mesh="tp=2")
        with graphshard.Session(path, threads=1, transport=options.transport) as sharded:
            error = largest_error(sharded.run(None, feed), stock.run(None, feed))
            if not error <= TOLERANCE:
                sys.exit(f"the outputs differ by {error:.1e} of the largest value")
            runners = {
                "onnxruntime, 1 thread": lambda: stock.run(None, feed),
                "graphshard, tp=2": lambda: sharded.run(None, feed),
            }
            times = alternate(runners, options.rounds)

    print(f"{options.folder.name}, 1×{options.tokens} tokens; outputs agree to {error:.1e}")
    for name, found in times.items():
        low, median, high = statistics.quantiles(found, n=4)
        print(f"{name:22} median {median:8.1f} ms, quartiles {low:.1f} to {high:.1f}")
    slow, fast = map(statistics.median, times.values())
    print(f"speed-up {slow / fast:.2f}")


if __name__ == "__main__":
    main()
