"""An axis that leaves a rank much more than its share is reported, with a reason and advice."""

import pytest

from tests.harness import make_model, shard

RECURRENT = """g (float[5, n, 16] x, float[1, 64, 16] w, float[1, 64, 16] r, float[16, 4] head)
    => (float[] y) { h = LSTM <hidden_size = 16> (x, w, r) y = MatMul(h, head) }"""
MLP = """g (float[{}, 8] x, float[8, 32] w, float[32, 8] r) => (float[] y) {{
    h = MatMul(x, w) a = Relu(h) y = MatMul(a, r) }}"""
# Only the smaller product has the batch.
SIDE = """g (float[n, 8] x, float[200, 8] side, float[8, 32] w) => (float[] y, float[] z) {
    y = MatMul(x, w) t = Transpose(side) z = MatMul(side, t) }"""
CUSTOM = """<ir_version: 10, opset_import: ["" : 20, "mine" : 1]>
    g (float[n, 8] x, float[8, 8] w) => (float[n, 8] y) { y = mine.Layer(x, w) }"""


def warnings(text, mesh, *entries):
    model, _ = make_model(text, "w r head", sizes={"n": 2})
    return shard(model, mesh, *entries, strict=True).warnings


@pytest.mark.parametrize(
    ("text", "mesh", "parts"),
    [
        (RECURRENT, "tp=2", ["98% of the weights", "'w' (48%), 'r' (48%)", "LSTM needs", "Try pp"]),
        (MLP.format(1), "dp=2", ["splits nothing", "'h' (50%)", "no batch", "a dynamic batch"]),
        (MLP.format(2), "dp=8", ["50% of the flops", "12% would be even", "dp that divides 2"]),
        (SIDE, "dp=2", ["dp=2 leaves", "'z' (99%)", "MatMul has no batch"]),
        (CUSTOM, "tp=2", ["are 'w' (", "mine.Layer has no rule", "--rules"]),
    ],
)
def test_a_warning_names_what_stays_and_why(text, mesh, parts):
    (warning,) = warnings(text, mesh)
    assert [part for part in parts if part not in warning] == [], warning


@pytest.mark.parametrize("mesh", ["dp=64", "tp=3", "pp=2", "dp=2,tp=2", "row=2,col=2", "fsdp=2"])
def test_a_fair_split_gets_no_warning(mesh):
    assert warnings(MLP.format("n"), mesh) == []
