"""Inputs that onnxruntime takes, and that break what a rewrite assumes by default."""

import numpy as np
import onnx
import pytest

import graphshard
from graphshard import InputError, Session
from graphshard.format.sharded import ShardedModel
from tests.dropin.samples import assert_all_same, floats, save, save_adapted, save_adapter, stock
from tests.harness import Sharded, make_model

PAIR = """g (float[n,4] x, float[n,4] y) => (float[a,4] joined, float[b,4] scaled, int64[2] size) {
    joined = Concat <axis = 0> (x, y)
    scaled = Add (y, y)
    size = Shape (y)
}"""
SUM = "g (float[a,4] x, float[b,4] y) => (float[c,4] sum) { sum = Add (x, y) }"


def pair(rows, other):
    return {"x": floats(rows, 4), "y": floats(other, 4, seed=2)}


def test_dimensions_of_one_name_may_differ(tmp_path):
    path = save(tmp_path / "model.onnx", PAIR, n=1)
    with Session(path, mesh="dp=2", threads=1) as session:
        (kept,) = session.run(["scaled"], pair(3, 3), keep="scaled")
        for feed in pair(5, 2), pair(4, 4), pair(1, 7), {"x": floats(2, 4), "y": kept}:
            plain = {name: np.asarray(item) for name, item in feed.items()}
            assert_all_same(session.run(None, feed), stock(path).run(None, plain))
    with pytest.raises(InputError, match="rewrite it with them as --inputs"):
        graphshard.run(session.path, pair(5, 2))


def test_a_dynamic_size_of_one_broadcasts(tmp_path, cache):
    path = save(tmp_path / "model.onnx", SUM, a=1, b=1)
    with Session(path, mesh="dp=2", threads=1) as session:
        before = set(cache.glob("*/model.onnx"))
        with pytest.raises(InputError, match="must be 5"):
            session.run(None, pair(5, 3))
        assert set(cache.glob("*/model.onnx")) == before
        for feed in pair(5, 1), pair(1, 3), pair(2, 2):
            assert_all_same(session.run(None, feed), stock(path).run(None, feed))


def test_a_default_that_decides_a_shape_can_be_fed(tmp_path):
    path = save_adapted(tmp_path / "model.onnx")
    feed = {"x": floats(3, 16), "form": np.array([2, -1])}
    with Session(path, mesh="tp=2", threads=1) as session:
        content = path.read_bytes()
        path.write_bytes(content.replace(b"maker", b"other"))
        with pytest.raises(InputError, match="has changed"):
            session.run(None, feed)
        path.write_bytes(content)
        assert_all_same(session.run(["folded"], feed), [feed["x"].reshape(2, -1)])


@pytest.mark.parametrize("mesh", ["tp=2", "fsdp=2", "pp=2"])
def test_a_weight_that_can_be_fed_still_rests_in_shards(tmp_path, mesh):
    path = save_adapted(tmp_path / "model.onnx")
    result = graphshard.rewrite(path, tmp_path / "out.onnx", mesh=mesh)
    assert Sharded(ShardedModel.load(result.path), []).weight_share() < 0.55
    parameters = {"up": floats(16, 64), "a": floats(16, 2), "b": floats(2, 16)}
    adapter = save_adapter(tmp_path / "one.onnx_adapter", **parameters)
    feed = {"x": floats(3, 16)}
    found = graphshard.run(result.path, feed, adapter=adapter, threads=1)
    assert_all_same(found.values(), stock(path).run(None, feed | parameters))


def test_a_packed_weight_that_can_be_fed_is_not_cut_into_constants(tmp_path):
    text = """g (float[n,16] x, float[16,48] w, float[32,16] u, float[16,16] v) => (float[n,16] y) {
        packed = MatMul (x, w)
        lengths = Constant <value = int64[2] {32, 16}> ()
        wide, narrow = Split <axis = 1> (packed, lengths)
        first = MatMul (wide, u)
        second = MatMul (narrow, v)
        y = Add (first, second)
    }"""
    model, feed = make_model(text, "u v", sizes={"n": 3})
    model.graph.initializer.append(onnx.numpy_helper.from_array(floats(16, 48), "w"))
    onnx.save(model, path := tmp_path / "model.onnx")
    with Session(path, mesh="tp=2", threads=1) as session:
        assert_all_same(session.run(None, feed), stock(path).run(None, feed))
