from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import graphshard
from tests.harness import assert_same, run_stock, shard

pytestmark = pytest.mark.full
PLANS = Path(__file__).parents[2] / "models" / "plans"


@pytest.mark.parametrize(
    ("name", "plan", "all_reduces", "share"),
    [
        ("distilgpt2", "gpt2", 12, 0.75),
        ("distilgpt2_legacy", "gpt2", 12, 0.83),
        ("minilm", "bert", 12, 0.77),
        ("bert", "bert", 24, 0.62),
        ("smollm2", "llama", 61, 0.55),
        ("wan_t1d", "wan", 0, None),
        ("wan_t2d", "wan", 0, None),
    ],
)
def test_example_plans(corpus, name, plan, all_reduces, share):
    source, feed = corpus(name) / "model.onnx", dict(np.load(corpus(name) / "inputs_odd.npz"))
    sharded = shard(source, None, plan=PLANS / f"{plan}.toml", strict=True)
    assert Counter(sharded.collectives)["AllReduce"] == all_reduces
    assert sharded.weight_share() < share if share else sharded.flop_share(feed) < 0.85
    assert_same(sharded.run_unrolled(feed), run_stock(source, feed))


@pytest.mark.parametrize(("name", "mesh"), [("minilm", "dp=2,tp=2"), ("wan_t2d", "cp=2,tp=2")])
def test_annotations_keep_a_strategy(corpus, tmp_path, name, mesh):
    source = corpus(name) / "model.onnx"
    annotated = graphshard.annotate(source, tmp_path / "annotated.onnx", mesh=mesh).path
    assert shard(annotated, None).model.proto.graph == shard(source, mesh).model.proto.graph
