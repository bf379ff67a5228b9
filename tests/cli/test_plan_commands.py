import json

import onnx

from tests.harness import make_model
from tests.plan.exports import export


def test_inspect_shows_dimensions_and_torch_names(cli):
    onnx.save(export("legacy")[0], "lm.onnx")
    report = json.loads(cli("inspect", "lm.onnx", "--json").out)
    found = {(d["kind"], d["size"], d["axis"]) for d in report["dimensions"]}
    assert found >= {("batch", "batch", "dp"), ("vocabulary", 10, "tp"), ("width", 6, "tp")}
    weights = {w["name"]: (w["paths"], w["torch_shape"]) for w in report["weights"]}
    assert weights["up"] == (["h.0.mlp.up.weight"], [6, 4])
    assert weights["head.weight"] == (["head.weight", "embed.weight"], [10, 4])
    rows = [" ".join(line.split()) for line in cli("inspect", "lm.onnx").out.splitlines()]
    assert "h.0.mlp.up.weight 1 float [6, 4] 96 bytes up [4, 6]" in rows
    assert rows[-1] == "every op has a rule"


def test_inspect_lists_ops_without_a_rule(cli):
    text = "g (float[2, 2] x) => (float[2, 2] y) { y = com.microsoft.Unheard(x) }"
    onnx.save(make_model(text)[0], "odd.onnx")
    assert "com.microsoft.Unheard has no rule" in cli("inspect", "odd.onnx").out


def test_rewrite_follows_annotate(cli):
    done = cli("annotate", "in.onnx", "plan.onnx", "--mesh", "x=4", "--shard", "up=colwise")
    assert (done.status, done.err) == (0, "")
    done = cli("rewrite", "plan.onnx", "out.onnx")
    assert (done.status, done.err) == (0, "")
    assert "1 AllReduce over x" in done.out
