"""Measure the memory that each command takes on a generated decoder of over 3 GB (Linux only).

    python tools/benchmark_memory.py

It needs 14 GB of disk under --scratch, and 9 GB of memory for training.
"""

import argparse
import math
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

WIDTH, FEED_FORWARD, HEADS, KV_HEADS, VOCABULARY = 2048, 8192, 32, 8, 81920
TOKENS = 32
TOLERANCE = 1e-4  # of the largest logit
REWRITE_LIMIT, RANK_LIMIT = 600e6, 0.35
GRAPHSHARD = [sys.executable, "-m", "graphshard"]
STOCK = [
    sys.executable,
    "-c",
    "import sys, numpy, onnxruntime\n"
    "(logits,) = onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load('in.npz')))\n"
    "numpy.savez(sys.argv[2], logits=logits)",
]
TRAIN = """train model.onnx trained.onnx --mesh tp=4 --data data.npz --loss causal-lm --threads 1
    --optimizer sgd --lr 0.01 --steps 1 --batch-size 1"""
LAYER = """
    a# = RMSNormalization (x#, gain)
    q# = MatMul (a#, wq#)
    k# = MatMul (a#, wk#)
    v# = MatMul (a#, wv#)
    heads# = Attention <q_num_heads = {}, kv_num_heads = {}, is_causal = 1> (q#, k#, v#)
    o# = MatMul (heads#, wo#)
    y# = Add (x#, o#)
    b# = RMSNormalization (y#, gain)
    gate# = MatMul (b#, wgate#)
    up# = MatMul (b#, wup#)
    open# = Sigmoid (gate#)
    wide# = Mul (open#, up#)
    down# = MatMul (wide#, wdown#)
    x{} = Add (y#, down#)
"""


class Measured(NamedTuple):
    peak: int
    caller: int  # the peak of the command's own process
    failure: str


def write_model(folder: Path, layers: int) -> int:
    """A Llama-like decoder with a tied table. Returns the bytes of its weights."""
    blocks = (LAYER.format(HEADS, KV_HEADS, n + 1).replace("#", str(n)) for n in range(layers))
    model = onnx.parser.parse_model(f"""
        <ir_version: 11, opset_import: ["" : 23]>
        g (int64[batch, seq] input_ids) => (float[batch, seq, {VOCABULARY}] logits) {{
            x0 = Gather (table, input_ids)
            {"".join(blocks)}
            last = RMSNormalization (x{layers}, gain)
            head = Transpose (table)
            logits = MatMul (last, head)
        }}""")
    kv = WIDTH // HEADS * KV_HEADS
    outputs = {
        "wq": WIDTH,
        "wk": kv,
        "wv": kv,
        "wo": WIDTH,
        "wgate": FEED_FORWARD,
        "wup": FEED_FORWARD,
    }
    layer = {name: (WIDTH, count) for name, count in outputs.items()} | {
        "wdown": (FEED_FORWARD, WIDTH)
    }
    shapes = {f"{name}{n}": shape for n in range(layers) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    with (folder / "model.data").open("wb") as file:
        for name, shape in {"table": (VOCABULARY, WIDTH), **shapes}.items():
            tensor = model.graph.initializer.add(name=name, data_type=1, dims=shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {
                "location": "model.data",
                "offset": file.tell(),
                "length": 4 * math.prod(shape),
            }
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            for _ in range(shape[0] // 256):
                file.write(((random.random((256, shape[1]), np.float32) - 0.5) / 16).data)
        size = file.tell()
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(WIDTH, "f"), "gain"))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    ids = random.integers(VOCABULARY, size=(1, TOKENS))
    np.savez(folder / "in.npz", input_ids=ids)
    np.savez(folder / "data.npz", input_ids=ids, labels=ids)
    return size


def peaks(process: int) -> Iterator[int]:
    """The peak resident bytes of a process and of each that descends from it."""
    with suppress(OSError):
        status = Path(f"/proc/{process}/status").read_text()
        yield from (1024 * int(found) for found in re.findall(r"VmHWM:\s*(\d+)", status))
        for children in Path(f"/proc/{process}/task").glob("*/children"):
            for child in children.read_text().split():
                yield from peaks(int(child))


def measure(command: list[str], folder: Path, cap: int | None = None) -> Measured:
    """The peak of the command's largest process. `cap` limits each one's address space."""

    def limit() -> None:
        if cap:
            resource.setrlimit(resource.RLIMIT_AS, (cap, cap))

    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, preexec_fn=limit)
        peak = caller = 0
        while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            found = list(peaks(process.pid))
            peak, caller = max([peak, *found]), max([caller, *found[:1]])
            time.sleep(0.05)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        last_line = log.read().strip().rpartition("\n")[2] or f"status {process.returncode}"
    return Measured(max(peak, 1024 * usage.ru_maxrss), caller, last_line if status else "")


def benchmark(folder: Path, layers: int, cap: int) -> None:
    size = write_model(folder, layers)
    print(f"weights {size / 1e6:,.0f} MB; the largest, {4 * VOCABULARY * WIDTH / 1e6:.0f} MB")

    def step(title: str, command: list[str], cap: int | None = None) -> int:
        peak, caller, failure = measure(command, folder, cap)
        require(not failure, f"{title}: {failure}")
        print(
            f"{title:34}{peak / 1e6:8,.0f} MB {peak / size:7.1%}   caller {caller / 1e6:,.0f} MB",
            flush=True,
        )
        return peak

    def graphshard(arguments: str, cap: int | None = None) -> int:
        name = arguments.split()[0]
        title = f"{name}, capped at {cap / 1e6:,.0f} MB" if cap else name
        return step(title, [*GRAPHSHARD, *arguments.split()], cap)

    def check(name: str) -> None:
        got, expected = (np.load(folder / file)["logits"] for file in (name, "expected.npz"))
        error = np.abs(got - expected).max() / np.abs(expected).max()
        require(error <= TOLERANCE, f"{name} differs by {error:.1e} of the largest logit")

    def remove(pattern: str) -> None:
        for file in folder.glob(pattern):
            file.unlink()

    step("onnxruntime", [*STOCK, "model.onnx", "expected.npz"])
    failure = measure([*STOCK, "model.onnx", "capped.npz"], folder, cap).failure
    require(bool(failure), "onnxruntime runs under the cap: lower --cap")
    print(f"onnxruntime, capped at {cap / 1e6:,.0f} MB, fails: {failure[-100:]}")
    rewrite = graphshard("rewrite model.onnx out.onnx --mesh tp=4 --strict", cap)
    rank = graphshard("run out.onnx --inputs in.npz --outputs out.npz --threads 1", cap)
    check("out.npz")
    graphshard("unroll out.onnx plain.onnx", cap)
    step("onnxruntime, unrolled", [*STOCK, "plain.onnx", "plain.npz"])
    check("plain.npz")
    remove("plain.*")
    graphshard("annotate model.onnx annotated.onnx --mesh tp=4", cap)
    step("onnxruntime, annotated", [*STOCK, "annotated.onnx", "annotated.npz"])
    check("annotated.npz")
    remove("annotated.*")
    graphshard(TRAIN)
    step("onnxruntime, trained", [*STOCK, "trained.onnx", "trained.npz"])
    before, after = (loss(folder, name) for name in ("expected.npz", "trained.npz"))
    require(after < before, f"training took the loss from {before} to {after}")
    require(rewrite < REWRITE_LIMIT and rank < RANK_LIMIT * size, "over the limits")


def loss(folder: Path, name: str) -> float:
    logits, ids = np.load(folder / name)["logits"][0, :-1], np.load(folder / "in.npz")["input_ids"]
    return float(np.mean(np.logaddexp.reduce(logits, 1) - logits[range(TOKENS - 1), ids[0, 1:]]))


def require(holds: bool, message: str) -> None:
    if not holds:
        sys.exit(message)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=11)
    parser.add_argument("--cap", type=int, default=2000, help="MB of address space a process")
    parser.add_argument("--scratch", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        benchmark(Path(scratch), options.layers, options.cap * 10**6)


if __name__ == "__main__":
    main()
