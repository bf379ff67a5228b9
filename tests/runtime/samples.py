"""Sharded models written by hand, each with the plain model that it stands for."""

import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphshard.format import ops
from graphshard.format.manifest import Boundary, Manifest, Weight
from graphshard.format.save import save_sharded
from graphshard.sharding import Mesh, ShardingSpec
from graphshard.sharding.size import symbol
from tests.format.handmade import parse, run_stock

ROOT = Path(__file__).parents[2]
GRAPHSHARD = [sys.executable, "-m", "graphshard"]
# Importing torch takes each rank seconds.
TRANSPORTS = ["mpi", pytest.param("torch", marks=pytest.mark.full)]
# The tests may run as root, which Open MPI must be told is meant.
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
MESH = Mesh("x=2")
_random = np.random.default_rng(0)
WEIGHTS = {
    "table": _random.standard_normal((50, 32), np.float32),
    "up": _random.standard_normal((32, 64), np.float32),
}
# A decoder in small: the batch is split, the table is whole, and `up` is gathered for its use.
DECODER = """
decoder (int64[b] ids, float[b, t, 64] past, float[50, 32] table, float[32, 32] up,
         int64[1] coordinate_x) => (float[b, 64] y, float[b, u, 64] present)
<int64[1] one = {1}, int64[1] two = {2}, int64[2] halves = {32, 32}, int64[1] limit = {9},
 int64[1] only = {0}, float[k, t, 64] past_shard, float[k, u, 64] present_shard,
 float[32, 64] whole_up, float[k, 64] y_shard, int64[2] counts> {
    batch = Shape <end = 1> (ids)
    length = Shape <start = 1, end = 2> (past)
    excess = Div(length, limit)
    [check] unread = Gather(only, excess)
    rounded = Add(batch, one)
    first = Div(rounded, two)
    second = Sub(batch, first)
    counts = Concat <axis = 0> (first, second)
    start = Mul(first, coordinate_x)
    stop = Add(start, first)
    longer = Add(length, one)
    width = Mul(two, halves)
    last = Gather(width, only)
    present_shape = Concat <axis = 0> (batch, longer, last)
    ids_shard = ai.graphshard.Scatter <axes = ["x"], dim = 0> (ids, start, stop)
    [lookup] rows = Gather(table, ids_shard)
    whole_up = ai.graphshard.AllGather <axes = ["x"], dim = 1> (up, halves)
    flat = MatMul(rows, whole_up)
    new = Unsqueeze(flat, one)
    past_shard = ai.graphshard.Scatter <axes = ["x"], dim = 0> (past, start, stop)
    present_shard = Concat <axis = 1> (past_shard, new)
    present = ai.graphshard.AllGather <axes = ["x"], dim = 0> (present_shard, counts)
    y_shard = ReduceSum <keepdims = 0> (present_shard, one)
    y = ai.graphshard.AllGather <axes = ["x"], dim = 0> (y_shard, counts)
}
"""
PLAIN_DECODER = """
decoder (int64[b] ids, float[b, t, 64] past, float[50, 32] table, float[32, 64] up)
    => (float[b, 64] y, float[b, u, 64] present) <int64[1] one = {1}> {
    rows = Gather(table, ids)
    flat = MatMul(rows, up)
    new = Unsqueeze(flat, one)
    present = Concat <axis = 1> (past, new)
    y = ReduceSum <keepdims = 0> (present, one)
}
"""
TOO_LONG = "the cache is shorter than 9"


def save_decoder(path, scale=1):
    model = parse(DECODER)
    check = next(node for node in model.graph.node if node.name == "check")
    check.metadata_props.add(key=ops.REQUIRES, value=TOO_LONG)
    b, t = symbol("b"), symbol("t")
    manifest = Manifest(
        MESH,
        [
            Boundary("ids", spec("x", b), "ids_shard"),
            Boundary("past", spec("x,...", b, t, 64), "past_shard"),
        ],
        [
            Boundary("y"),
            Boundary("present", spec("x,...", b, t + 1, 64), "present_shard", "present_shape"),
        ],
        [
            Weight("table", onnx.TensorProto.FLOAT, spec("_,_", 50, 32)),
            Weight("up", onnx.TensorProto.FLOAT, spec("_,x", 32, 64)),
        ],
        symbols={"b": ("ids", 0), "t": ("past", 1)},
    )

    def read(weight, rank):
        yield weight.spec.shard(scale * WEIGHTS[weight.name], rank).tobytes()

    save_sharded(path, model, manifest, read)
    return path


def decoder_feed(ids, length=2):
    past = np.random.default_rng(1).standard_normal((len(ids), length, 64), np.float32)
    return {"ids": np.array(ids, np.int64), "past": past}


def check_decoder(outputs, feed):
    expected = run_stock(parse(PLAIN_DECODER), **feed, **WEIGHTS)
    for actual, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5, strict=True)


def spec(text, *shape):
    return ShardingSpec.parse(text, MESH, shape)


def save_unweighted(path, text, mesh=MESH, **manifest):
    model = parse(text)
    own = [info.name for info in model.graph.input if not info.name.startswith("coordinate_")]
    manifest.setdefault("inputs", list(map(Boundary, own)))
    manifest.setdefault("outputs", [Boundary(info.name) for info in model.graph.output])
    save_sharded(path, model, Manifest(mesh, **manifest), lambda weight, rank: [])
    return path


def open_mpi():
    """The folder with Open MPI's programs, and a Python whose mpi4py loads it."""
    if not (ROOT / ".venv-openmpi" / "installed").exists():
        pytest.skip("needs `make .venv-openmpi/installed`")
    return (ROOT / ".venv-openmpi" / "bin").resolve()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def all_end(pids, seconds=60):
    deadline = time.monotonic() + seconds
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_running, pids))
