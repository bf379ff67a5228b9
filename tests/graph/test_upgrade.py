"""Old opsets keep their meaning."""

import pytest

from tests.harness import check


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "out = Clip <min = -0.5, max = 0.25> (x)"),
        (9, "out = Clip <max = 0.25> (x)"),
        (9, "out = Pad <pads = [0, 1, 0, 0, 1, 0, 2, 0], value = 1.5> (x)"),
        (9, "out = Slice <starts = [1, -3], ends = [3, 9], axes = [0, 3]> (x)"),
        (9, "out, at = TopK <k = 2> (x)"),
        (7, "out = Upsample <scales = [1.0, 1.0, 2.0, 3.0]> (x)"),
        (9, "s = Constant <value = float[4] {1, 1, 1.5, 2}> () out = Upsample (x, s)"),
        (10, "s = Constant <value = float[4] {1, 1, 0.6, 0.7}> () out = Resize (x, s)"),
        (
            10,
            's = Constant <value = float[4] {1, 1, 2, 1.5}> () out = Resize <mode = "linear"> (x, s)',
        ),
        (11, "out = Dropout <ratio = 0.5> (x)"),
        (11, "out = Softmax (x)"),
        (11, "out = LogSoftmax <axis = -2> (x)"),
        (11, "out = Hardmax <axis = 2> (x)"),
        (12, "out = Softmax <axis = 3> (x)"),
        (11, "a, out = Split <axis = 3> (x)"),
        (13, "a, out = Split <axis = 0> (x)"),
        (11, "u = Unsqueeze <axes = [1, -1]> (x) out = Squeeze (u)"),
        (13, "out = ReduceMax <axes = [0, -1], keepdims = 0> (x)"),
        (17, "out = ReduceMean (x)"),
    ],
)
@pytest.mark.parametrize("spec", ["x,...", "...,x"])
def test_old_form(opset, body, spec):
    check(f"g (float[4,3,5,6] x) => (out) {{ {body} }}", "x=2", f"x={spec}", opset=opset)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
def test_an_old_softmax_of_unknown_rank(op):
    text = f"g (float[a,3,2] x) => (float[a,3,2] y) {{ s = Squeeze (x) y = {op} <axis = 1> (s) }}"
    check(text, "x=2", "x=x,...", opset=11, sizes={"a": 4})
