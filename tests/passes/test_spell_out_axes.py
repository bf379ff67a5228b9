"""A Pad or a Resize with axes is right between Transposes, under onnxruntime's optimizer."""

import pytest

from tests.harness import assert_same, make_model, run_stock, shard

CROP = 'coordinate_transformation_mode = "tf_crop_and_resize"'
NODES = [
    'Pad(t, two, "", last)',
    'Pad(t, given, "", last)',
    'Pad<mode = "edge">(t, eight, "", all)',
    'Resize<axes = [-1]>(t, "", scale)',
    'Resize<axes = [3, 2]>(t, "", "", two)',
    'Resize<axes = [3, 2]>(t, "", "", given)',
    f"Resize<axes = [2], {CROP}>(t, roi, scale)",
    "Conv<pads = [1, 1, 1, 1]>(t, w)",  # its local form pads
]


@pytest.mark.parametrize("spec", ["p,_,_,_", "_,p,_,_"])
@pytest.mark.parametrize("node", NODES)
def test_between_transposes(node, spec):
    text = f"""g (float[n, 5, 4, 3] x, int64[2] given, float[2, 3, 3, 3] w) => (float[] y)
        <int64[2] two = {{2, 3}}, int64[1] last = {{-1}}, int64[4] all = {{3, 2, 1, 0}},
         int64[8] eight = {{1, 2, 0, 0, 0, 1, 0, 0}}, float[1] scale = {{2}}, float[2] roi = {{0.2, 0.7}}> {{
        t = Transpose<perm = [0, 3, 1, 2]>(x) u = {node} y = Transpose<perm = [0, 2, 3, 1]>(u) }}"""
    model, feed = make_model(text, "w", {"given": [3, 1]}, {"n": 2})
    expected = run_stock(model, feed, optimize=False)
    assert_same(shard(model, "p=2", f"x={spec}").run_unrolled(feed), expected)
