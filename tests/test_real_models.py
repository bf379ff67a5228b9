"""Real exports give the unsharded answer, with the fewest collectives and an even share."""

import numpy as np
import pytest

import graphshard
from tests.harness import assert_same, run_stock, shard

pytestmark = pytest.mark.full

# The model, the mesh, and the most communicating nodes, share of the weights and of the flops.
BARS = [
    ("minilm", "tp=2", 14, 0.55, 0.55),
    ("minilm", "dp=2", 1, 1.01, 0.55),
    ("minilm", "dp=2,tp=2", 15, 0.55, 0.30),
    ("distilgpt2", "tp=2", 15, 0.55, 0.55),
    ("distilgpt2", "dp=2", 1, 1.01, 0.55),
    ("distilgpt2", "dp=2,tp=2", 16, 0.55, 0.30),
    ("distilgpt2_legacy", "tp=2", 15, 0.55, 0.55),
    ("bert", "tp=2", 26, 0.55, 0.55),
    ("minilm_int8", "dp=2", 25, 1.01, 0.55),
    ("minilm_int8", "tp=2", 26, 0.60, 0.55),
    ("resnet50", "tp=2", 17, 0.70, 0.70),
    ("resnet50", "dp=2", 1, 1.01, 0.55),
    ("smollm2", "tp=2", 63, 0.55, 0.55),
    ("smollm2", "tp=4", 63, 0.30, 0.30),
]


@pytest.mark.parametrize(("name", "mesh", "nodes", "weights", "flops"), BARS)
def test_real_model(corpus, name, mesh, nodes, weights, flops):
    folder = corpus(name)
    feeds = [dict(np.load(folder / file)) for file in ("inputs.npz", "inputs_odd.npz")]
    feeds.append({key: array[:1] for key, array in feeds[0].items()})
    sharded = shard(folder / "model.onnx", mesh)
    assert sharded.fallbacks == []
    assert len(sharded.collectives) <= nodes
    assert sharded.weight_share() <= weights
    assert sharded.flop_share(feeds[0]) <= flops

    tolerance = 0.06 if name.endswith("int8") else None
    expected = [run_stock(folder / "model.onnx", feed) for feed in feeds]
    with graphshard.Session(sharded.model.path, threads=1) as session:
        names = [output.name for output in session.get_outputs()]
        for feed, want in zip(feeds, expected, strict=True):
            assert_same(dict(zip(names, session.run(None, feed), strict=True)), want, tolerance)
    assert_same(sharded.run_unrolled(feeds[1]), expected[1], tolerance)
