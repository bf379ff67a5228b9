import numpy as np
import pytest

from tests.harness import check
from tests.rules.one_node import integers, moved, split_each

TWO = ["AllReduce"] * 2
NAN, INF = np.nan, np.inf
TIES = integers(0, 3, 4, 7)


@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize(
    ("dtype", "x"),
    [
        ("uint8", TIES),
        ("float16", TIES[:, :2]),
        ("float", [[NAN, 1, 2, 2], [1, 1, NAN, 2], [-INF] * 4, [INF] * 4]),
    ],
)
def test_the_winner_among_ties_and_nan(op, last, dtype, x):
    text = f"""g ({dtype}[n,m] x) => (int64[n] y)
        {{ y = {op} <axis = -1, keepdims = 0, select_last_index = {last}> (x) }}"""
    assert split_each(text, feed={"x": x}) == [[], TWO]


def test_hardmax_marks_the_first_of_ties():
    text = "g (float[n,m] x) => (float[n,m] y) { y = Hardmax <axis = 0> (x) }"
    assert split_each(text, feed={"x": TIES}) == [TWO, []]


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(("axis", "k"), [(0, 1), (1, 2), (1, 7)])
def test_top_k_exchanges_candidates(largest, axis, k):
    text = f"""g (float[4,m] x) => (float[?,?] top, int64[?,?] at) <int64[1] k = {{{k}}}>
        {{ top, at = TopK <axis = {axis}, largest = {largest}> (x, k) }}"""
    found = split_each(text, feed={"x": TIES})
    assert (found[axis], found[1 - axis]) == (["AllGather"] * 2, [])


def test_top_k_with_k_from_an_input_splits_its_rows():
    text = "g (float[4,7] x, int64[1] k) => (float[4,?] y, int64[4,?] at) { y, at = TopK (x, k) }"
    assert split_each(text, only=[0], feed={"k": [2]}) == [[]]


@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("op", ["CumSum", "CumProd"])
def test_running_values_continue_across_ranks(op, exclusive, reverse):
    text = f"""g (float[n,m] x) => (float[n,m] y) <int32 axis = {{-2}}>
        {{ y = {op} <exclusive = {exclusive}, reverse = {reverse}> (x, axis) }}"""
    sizes = [{"n": 2, "m": 5}, {"n": 7, "m": 2}]
    assert split_each(text, sizes=sizes, opset=26) == [["AllReduce"], []]


def test_a_running_sum_of_int64_is_exact():
    text = "g (int64[4] x) => (int64[4] y) <int64 axis = {0}> { y = CumSum (x, axis) }"
    split_each(text, feed={"x": [2**60 + 1, 2, 3, 4]})


@pytest.mark.parametrize(("mesh", "spec"), [("p=2", "_,_,p"), ("p=2,q=2", "_,p,q")])
def test_interleaved_shards(mesh, spec):
    text = """g (float[4,3,4] x) => (int64[4,1] first, int64[4,5] at, float[4,12] hard,
            float[4,12] ahead, float[4,12] behind, float[4,12] triangle, float loss)
        <int64[2] flat = {4, 12}, int64[1] k = {5}, int64 axis = {1}, int64[4] ids = {0, 3, 6, 9}> {
        z = Reshape (x, flat)
        first = ArgMax <axis = 1> (z)
        top, at = TopK (z, k)
        hard = Hardmax (z)
        ahead = CumSum (z, axis)
        behind = CumSum <exclusive = 1, reverse = 1> (z, axis)
        triangle = Trilu (z)
        loss = SoftmaxCrossEntropyLoss (z, ids) }"""
    sharded = check(text, mesh, f"x={spec}", feed={"x": integers(0, 3, 4, 3, 4)})
    assert sharded.fallbacks == []
    assert sharded.spec("z")
    assert "AllToAll" not in moved(sharded)
