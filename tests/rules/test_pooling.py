import numpy as np
import pytest

from tests.harness import check
from tests.rules.one_node import integers, moved, split_each

HALO = ["AllToAll"]
SIZES = [{"n": 4, "h": 10}, {"n": 1, "h": 5}, {"n": 2, "h": 2}]


def pool(op, attributes, dtype="float"):
    return f"g ({dtype}[n,2,h,5] x) => ({dtype}[?,?,?,?] y) {{ y = {op} <{attributes}> (x) }}"


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_each_dimension(op):
    text = pool(op, "kernel_shape = [3,2], strides = [2,1], pads = [1,1,1,0]")
    assert split_each(text, sizes=SIZES) == [[], [], HALO, HALO]


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("MaxPool", "strides = [2,2], ceil_mode = 1"),
        ("MaxPool", "strides = [3,3]"),  # a window overhangs 2 rows
        ("MaxPool", "dilations = [2,1], pads = [2,0,2,0]"),
        ("AveragePool", "strides = [2,2], pads = [1,1,1,1], ceil_mode = 1"),
        ("AveragePool", "strides = [2,2], pads = [1,1,1,1], ceil_mode = 1, count_include_pad = 1"),
        ("AveragePool", 'strides = [2,2], auto_pad = "SAME_LOWER"'),
        ("AveragePool", 'dilations = [2,1], auto_pad = "SAME_UPPER"'),
    ],
)
def test_windows_along_split_rows(op, attributes):
    text = pool(op, f"kernel_shape = [3,3], {attributes}")
    assert split_each(text, only=[2], sizes=SIZES) == [HALO]


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_padding_never_beats_a_negative_maximum(dtype):
    text = pool("MaxPool", "kernel_shape = [3,3], pads = [1,1,1,1]", dtype)
    assert split_each(text, only=[2], feed={"x": integers(-99, -1, 1, 2, 5, 5)}) == [HALO]


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pooling(op):
    text = f"g (float[n,2,h,5] x) => (float[n,2,1,1] y) {{ y = {op} (x) }}"
    assert split_each(text, only=[0, 1], sizes=SIZES) == [[], []]


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool"])
def test_global_pooling_of_split_rows(op):
    text = f"g (float[n,2,h,5] x) => (float[n,2,1,1] y) {{ y = {op} (x) }}"
    feed = {"x": integers(-99, -1, 2, 2, 4, 5)}
    assert split_each(text, only=[2, 3], feed=feed) == [["AllReduce"]] * 2


def test_indices_count_through_the_whole_tensor_and_back():
    text = """g (float[n,5,4,4] x) => (int64[n,5,2,2] at, float[n,5,4,4] y) {
        most, at = MaxPool <kernel_shape = [2,2], strides = [2,2]> (x)
        y = MaxUnpool <kernel_shape = [2,2], strides = [2,2]> (most, at) }"""
    assert split_each(text, only=[0, 1], sizes=SIZES) == [[], []]
    assert check(text, "p=2,q=2", "x=p,q,_,_", sizes=SIZES).fallbacks == []


def test_indices_from_elsewhere_may_point_into_another_ranks_image():
    text = """g (float[2,1,1] x, int64[2,1,1] at) => (float[2,1,2] y)
        { y = MaxUnpool <kernel_shape = [2]> (x, at) }"""
    sharded = check(text, "p=2", "x=p,_,_", feed={"at": np.reshape([3, 0], (2, 1, 1))})
    assert (sharded.fallbacks, moved(sharded)) == (["MaxUnpool"], ["AllGather"])
