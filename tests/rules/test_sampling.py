"""Resize, and the ops that sample an image."""

import pytest

from tests.harness import check
from tests.rules.one_node import split_each

HALO = ["AllToAll"]
SIZES = [{"n": 4, "h": 7}, {"n": 1, "h": 2}]


def resized(attributes, scales="1, 1, 3, 2"):
    return f"""g (float[n,2,h,4] x) => (float[?,?,?,?] y) <float[4] s = {{{scales}}}>
        {{ y = Resize <{attributes}> (x, "", s) }}"""


@pytest.mark.parametrize(
    ("attributes", "rows"),
    [
        ('mode = "nearest"', []),
        ('coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"', []),
        ('nearest_mode = "ceil"', HALO),
        ('mode = "linear"', HALO),
        ('mode = "cubic", exclude_outside = 1', HALO),
    ],
)
def test_enlarging_by_a_whole_number(attributes, rows):
    assert split_each(resized(attributes), only=[0, 1, 2], sizes=SIZES) == [[], [], rows]


@pytest.mark.parametrize(
    ("attributes", "scales"),
    [
        ('mode = "linear", antialias = 1', "1, 1, 0.5, 1.5"),
        ('mode = "nearest"', "1, 1, 0.7, 1.3"),
    ],
)
def test_other_scales_need_their_rows_whole(attributes, scales):
    text = resized(attributes, scales)
    assert split_each(text, only=[0, 1], sizes=SIZES) == [[], []]
    assert check(text, "p=2", "x=_,_,p,_", sizes=SIZES).fallbacks == ["Resize"]


def test_a_unet_keeps_its_batch_split():
    text = """g (float[n,2,h,h] x) => (float[n,4,h,h] y) {
        small = MaxPool <kernel_shape = [2,2], strides = [2,2]> (x)
        size = Shape (x)
        large = Resize <mode = "linear"> (small, "", "", size)
        y = Concat <axis = 1> (x, large) }"""
    sharded = check(text, "dp=2", sizes=SIZES)
    assert (sharded.collectives, sharded.fallbacks) == (["AllGather"], [])


def test_a_spatial_transformer():
    text = """g (float[n,2,4,4] x, float[m,2,3] theta) => (float[n,2,4,4] y)
        { size = Shape (x) grid = AffineGrid (theta, size) y = GridSample (x, grid) }"""
    assert split_each(text, only=[0, 1], sizes={"n": 2, "m": 2}) == [[], []]
    assert split_each(text, "theta", only=[0], sizes={"n": 2, "m": 2}) == [[]]


def test_a_grid_is_split_in_space():
    text = "g (float[1,2,4,4] x, float[1,5,2,2] g) => (float[1,2,5,2] y) { y = GridSample (x, g) }"
    assert split_each(text, "g", only=[1, 2]) == [[], []]


REGIONS = [[0, 0, 3, 3], [1, 0, 4, 2], [2, 2, 3, 4], [0, 1, 1, 3]]


def test_roi_align():
    text = """g (float[2,2,5,5] x, float[r,4] regions, int64[4] images) => (float[r,2,2,2] y)
        { y = RoiAlign <output_height = 2, output_width = 2> (x, regions, images) }"""
    feed = {"regions": REGIONS, "images": [1, 0, 1, 1]}
    assert split_each(text, only=[0, 1], feed=feed) == [["AllReduce"], []]
    assert split_each(text, "regions", only=[0], feed=feed) == [[]]


def test_max_roi_pool():
    text = """g (float[2,2,5,5] x, float[r,5] regions) => (float[r,2,2,2] y)
        { y = MaxRoiPool <pooled_shape = [2,2]> (x, regions) }"""
    feed = {"regions": [[at % 2, *region] for at, region in enumerate(REGIONS)]}
    assert split_each(text, only=[1], feed=feed) == [[]]
    assert split_each(text, "regions", only=[0], feed=feed) == [[]]


@pytest.mark.parametrize(
    "node",
    [
        "MaxPool <kernel_shape = [3,1], strides = [4,1]> (x)",
        "AveragePool <kernel_shape = [2,1], strides = [3,1], pads = [1,0,1,0], ceil_mode = 1> (x)",
        'Conv <strides = [3,1], auto_pad = "SAME_LOWER"> (x, w)',
        'ConvTranspose <strides = [3,1], auto_pad = "SAME_UPPER"> (x, w)',
        'Resize (x, "", exact)',
        'Resize (x, "", rounded)',
    ],
)
def test_symbolic_sizes_are_onnxruntimes(node):
    text = f"""g (float[2,1,h,10] x, float[1,1,2,1] w) => (int64[4] size, float[?,?,?,?] y)
        <float[4] exact = {{1, 1, 1.5, 0.7}}, float[4] rounded = {{1, 1, 1.3, 1}}>
        {{ y = {node} size = Shape (y) }}"""
    sizes = [{"h": length} for length in range(1, 11)]
    assert check(text, "p=2", "x=p,...", weights="w", sizes=sizes).fallbacks == []
