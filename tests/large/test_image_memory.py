"""A rank's real memory under `cp`, for one residual block, where halos weigh most."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import onnxruntime
import psutil

import graphshard
from tests.harness import assert_same, make_model, shard
from tests.large.watched import growth

BLOCK = """g (float[1,4,h,w] z, float[16,4,3,3] k0, float[16,16,3,3] k1, float[3,16,3,3] k2,
        float[4] gain, float[4] bias) => (float[?,?,?,?] y)
    <int64[3] grouped = {0, 4, -1}, float[4] twice = {1, 1, 2, 2}> {
    x = Conv <pads = [1,1,1,1]> (z, k0)  large = Resize(x, "", twice)  shape = Shape(large)
    groups = Reshape(large, grouped)  unit = InstanceNormalization(groups, gain, bias)
    normed = Reshape(unit, shape)  soft = Sigmoid(normed)  active = Mul(normed, soft)
    change = Conv <pads = [1,1,1,1]> (active, k1)  summed = Add(large, change)
    y = Conv <pads = [1,1,1,1]> (summed, k2)
}"""


def run_stock_and_measure(model, small, large):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    session.run(None, small)
    growth()
    return session.run(None, large)[0], growth()


def peak(process):
    with Path(f"/proc/{process.pid}/status").open() as lines:
        return next(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def test_a_halo_costs_a_rank_no_more_than_a_copy_of_its_band():
    model, large = make_model(BLOCK, "k0 k1 k2 gain bias", sizes={"h": 511, "w": 384})
    small = {"z": large["z"][:, :, :4, :4].copy()}
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        expected, stock = pool.submit(run_stock_and_measure, model, small, large).result()
    sharded = shard(model, "cp=2")
    with graphshard.Session(sharded.model.path, threads=1) as session:
        session.run(None, small)
        before = {each: peak(each) for each in psutil.Process().children(recursive=True)}
        (actual,) = session.run(None, large)
        fullest = max(peak(each) - earlier for each, earlier in before.items())
    assert_same({"y": actual}, {"y": expected})
    assert 0.2 * stock < fullest < 0.8 * stock
