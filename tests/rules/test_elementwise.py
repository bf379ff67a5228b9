import pytest

from tests.rules.one_node import integers, split_each

SIZES = [{"n": 2, "m": 5}, {"n": 5, "m": 2}]


@pytest.mark.parametrize("node", ["Trilu (x)", "Trilu (x, k)", "Trilu <upper = 0> (x, k)"])
def test_a_triangle_goes_by_global_rows_and_columns(node):
    text = f"g (float[2,n,m] x, int64 k) => (float[2,n,m] y) {{ y = {node} }}"
    assert split_each(text, sizes=SIZES, feed={"k": -1}) == [[], [], []]


def test_a_triangle_of_bool():
    text = "g (bool[4,5] x) => (bool[4,5] y) { y = Trilu (x) }"
    assert split_each(text, feed={"x": integers(0, 2, 4, 5)}) == [[], []]


def test_a_slope_follows_its_channels():
    text = "g (float[n,m,2] x, float[5,1] slope) => (float[n,m,2] y) { y = PRelu (x, slope) }"
    assert split_each(text, sizes=SIZES[0], weights="slope") == [[], [], []]


def test_bit_cast():
    text = "g (float[n,m] x) => (int32[n,m] y) { y = BitCast <to = 6> (x) }"
    assert split_each(text, sizes=SIZES, opset=26) == [[], []]
