"""Random ops on the ranks: a refused run leaves their streams as they were."""

import numpy as np
import onnx
import onnxruntime
import pytest

import graphshard
from graphshard import InputError
from tests.format.handmade import parse

# Only the rank that has the bad id stops before `late`.
NOISY = """
g (int64[b] ids, float[b, 8] x, float[n, 3] odds, int64 trips)
    => (float[b, 8] y, float[b, 8] late, float[n, 3] like, int32[n, 2] picks, float[n, 3] kept, float[t, 2] rows)
<float[4] table = {0, 0, 0, 0}, int64[1] last = {1}, float ratio = {0.5}, bool on = {1}> {
    noise = RandomNormal <shape = [8], seed = 1.0> ()
    like = RandomUniformLike <seed = 2.0> (odds)
    picks = Multinomial <sample_size = 2, seed = 3.0> (odds)
    kept = Dropout <seed = 4> (odds, ratio, on)
    rows = Loop (trips, on) <body = b (int64 i, bool go) => (bool more, float[2] row) {
        more = Identity (go)
        row = RandomNormal <shape = [2], seed = 5.0> ()
    }>
    found = Gather (table, ids)
    column = Unsqueeze (found, last)
    y = Sum (x, noise, column)
    late = RandomNormalLike <seed = 6.0> (y)
}
"""


def feed(n, last_id=0, trips=2):
    arrays = {"x": np.zeros((2, 8), np.float32), "odds": np.ones((n, 3), np.float32)}
    return arrays | {"ids": np.array([0, last_id]), "trips": np.array(trips)}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    model, folder = parse(NOISY), tmp_path_factory.mktemp("noisy")
    del model.opset_import[1]
    onnx.save(model, folder / "in.onnx")
    graphshard.rewrite(folder / "in.onnx", folder / "out.onnx", mesh="p=2", shard={"ids": "p"})
    return folder / "in.onnx", folder / "out.onnx"


def test_streams_go_on_as_if_a_refused_run_had_never_happened(paths):
    source, path = paths
    stock = onnxruntime.InferenceSession(source)
    feeds = [feed(3), feed(5), feed(1), feed(2, trips=1500), feed(4), feed(3)]
    with graphshard.Session(path, threads=1) as session:
        undisturbed = [session.run(None, each) for each in feeds]
    with graphshard.Session(path, threads=1) as session:
        for each, expected in zip(feeds, undisturbed, strict=True):
            for trips in 1, 1100:
                with pytest.raises(InputError, match="out of range"):
                    session.run(None, feed(7, last_id=9, trips=trips))
            np.testing.assert_equal(session.run(None, each), expected)
    for each, (y, late, *whole) in zip(feeds[:3], undisturbed, strict=False):
        expected_y, _, *expected = stock.run(None, each)
        np.testing.assert_equal([y, *whole], [expected_y, *expected])
        assert not np.array_equal(*late)
    rows = np.concatenate([results[-1] for results in undisturbed])
    assert len(np.unique(rows, axis=0)) == len(rows)
