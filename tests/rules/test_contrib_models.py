from collections import Counter

import numpy as np
import pytest

from tests.harness import assert_same, run_stock, shard

pytestmark = pytest.mark.full
# int4 rounds its activations to int8, so the order of a sum shows. The float16 model's outputs are
# float32, but what its ranks add up is not.
TOLERANCES = {"genai_int4": 0.06, "minilm_fused_fp16": 1e-2}


@pytest.mark.parametrize(
    ("name", "mesh", "all_reduces", "share"),
    [
        ("minilm_fused", "tp=2", 13, 0.56),
        ("minilm_fused_fp16", "tp=2", 13, 0.56),
        ("genai_fp32", "tp=2", 61, 0.56),
        ("genai_fp32", "tp=3", 61, 0.35),
        ("genai_fp32", "tp=4", 61, 0.28),
        ("genai_int4", "tp=2", 61, 0.56),
        ("genai_int4", "dp=4", 0, 1.01),
    ],
)
def test_deployed_models(corpus, name, mesh, all_reduces, share):
    source = corpus(name) / "model.onnx"
    sharded = shard(source, mesh, strict=True)
    assert Counter(sharded.collectives)["AllReduce"] == all_reduces
    assert sharded.weight_share() < share
    feeds = [dict(np.load(corpus(name) / file)) for file in ("inputs.npz", "inputs_odd.npz")]
    assert any(len(feed["input_ids"]) == 3 for feed in feeds)
    for feed in feeds:
        assert_same(sharded.run_unrolled(feed), run_stock(source, feed), TOLERANCES.get(name))


@pytest.mark.parametrize("name", ["genai_fp32", "genai_int4"])
def test_torch_names_reach_the_builders_weights(corpus, name):
    entries = ["model.embed_tokens=rowwise", "*.qkv_proj=colwise", "*.o_proj=rowwise"]
    entries += ["*.mlp.[gu]*_proj.weight=x,_", "*.mlp.down_proj.weight=_,x"]
    sharded = shard(corpus(name) / "model.onnx", "x=3", *entries, strict=True)
    assert Counter(sharded.collectives) == {"AllReduce": 61, "AllGather": 61}
    assert sharded.weight_share() < 0.36
