import numpy as np
import pytest

from tests.harness import check
from tests.rules.one_node import integers, moved, split_each

SUM, HALO = ["AllReduce"], ["AllToAll"]
# Uneven rows, then so few that a rank has no input or no result.
SIZES = [{"n": 4, "h": 11}, {"n": 1, "h": 4}]


def convolution(attributes, kernel="4,5,3,3", op="Conv", channels=5, bias=4):
    return f"""g (float[n,{channels},h,6] x, float[{kernel}] w, float[{bias}] b)
        => (float[?,?,?,?] y) {{ y = {op} <{attributes}> (x, w, b) }}"""


@pytest.mark.parametrize(("op", "kernel"), [("Conv", "4,5,3,3"), ("ConvTranspose", "5,4,3,3")])
def test_each_dimension_of_the_image(op, kernel):
    text = convolution("pads = [1,1,1,1], strides = [2,1]", kernel, op)
    assert split_each(text, weights="w b", sizes=SIZES) == [[], SUM, HALO, HALO]


def test_output_channels_share_the_weights_and_the_work():
    sharded = check(convolution("group = 1"), "p=2", "w=p,...", weights="w b", sizes=SIZES)
    assert moved(sharded) == []
    assert sharded.spec("w") == "[4:p, 5, 3, 3]"
    assert sharded.flop_share({"x": np.zeros((4, 5, 11, 6))}) == 0.5


def test_rows_share_the_work():
    sharded = check(convolution("group = 1"), "p=2", "x=_,_,p,_", weights="w b", sizes=SIZES)
    assert sharded.flop_share({"x": np.zeros((4, 5, 11, 6))}) == 5 / 9


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("channels", [2, 5])
def test_depthwise_ranks_have_their_own_number_of_groups(op, channels):
    text = convolution(f"group = {channels}", f"{channels},1,3,3", op, channels, channels)
    assert split_each(text, only=[1], weights="w b", sizes=SIZES) == [[]]


def test_an_empty_batch_goes_through_fused_kernels_without_a_branch():
    text = """g (float[n,16,6,6] x, float[16,16,3,3] w, float[16] b) => (float[n,16,1,1] y) {
        c = Conv <pads = [1,1,1,1]> (x, w, b)
        s = Add (c, x)
        r = Relu (s)
        m = MaxPool <kernel_shape = [2,2]> (r)
        y = GlobalAveragePool (m) }"""
    sharded = check(text, "dp=2", weights="w b", sizes=[{"n": 1}, {"n": 3}])
    assert sharded.collectives == ["AllGather"]
    assert "If" not in [node.op_type for node in sharded.nodes]


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Conv", "dilations = [2,1], pads = [2,0,1,1]"),
        ("Conv", "strides = [4,1], pads = [4,0,0,0]"),
        ("Conv", 'strides = [2,2], auto_pad = "SAME_UPPER"'),
        ("Conv", 'strides = [2,2], auto_pad = "SAME_LOWER"'),
        ("ConvTranspose", "strides = [4,2], output_padding = [3,1], pads = [1,0,0,1]"),
        ("ConvTranspose", 'strides = [2,2], dilations = [2,1], auto_pad = "SAME_LOWER"'),
    ],
)
def test_halos_along_both_dimensions_at_once(op, attributes):
    text = convolution(attributes, "5,5,3,3", op, bias=5)
    sharded = check(text, "p=3,q=2", "x=_,_,p,q", weights="w b", sizes=SIZES)
    assert moved(sharded)[:2] == HALO * 2
    assert sharded.fallbacks == []


def test_same_padding_that_crops_needs_its_space_whole():
    text = convolution('strides = [4,4], auto_pad = "SAME_UPPER"', "4,5,1,1")
    assert check(text, "p=2", "x=_,_,p,_", weights="w b", sizes=SIZES).fallbacks == ["Conv"]


QUANTIZED = {"x": integers(0, 255, 2, 4, 5, 3), "w": integers(0, 100, 4, 4, 3, 3)}


def test_integer_halos_are_padded_with_the_zero_point():
    text = """g (uint8[2,4,5,3] x, uint8[4,4,3,3] w) => (int32[2,4,5,3] y)
        <uint8 xz = {7}, uint8 wz = {3}> { y = ConvInteger <pads = [1,1,1,1]> (x, w, xz, wz) }"""
    assert split_each(text, weights="w", feed=QUANTIZED) == [[], SUM, HALO, HALO]


def test_scales_follow_their_channels_and_rounded_parts_are_never_added():
    text = """g (uint8[2,4,5,3] x, uint8[4,4,3,3] w) => (uint8[2,4,5,3] y)
        <float xs = {0.5}, uint8 xz = {120}, float[4] ws = {0.1, 0.2, 0.3, 0.4},
         uint8[4] wz = {50, 50, 50, 50}, float ys = {40}, uint8 yz = {128},
         int32[4] b = {900, -700, 5, 3000}>
        { y = QLinearConv <pads = [1,1,1,1]> (x, xs, xz, w, ws, wz, ys, yz, b) }"""
    options = {"weights": "w", "feed": QUANTIZED}
    assert split_each(text, only=[0, 2], **options) == [[], HALO]
    assert split_each(text, "w", only=[0], **options) == [[]]
    assert check(text, "p=2", "x=_,p,_,_", **options).fallbacks == ["QLinearConv"]


@pytest.mark.parametrize("name", ["x", "w"])
def test_a_deformable_convolution_splits_its_batch_and_output_channels(name):
    text = """g (float[n,2,4,4] x, float[4,2,2,2] w, float[n,8,3,3] offset, float[4] b,
        float[n,4,3,3] mask) => (float[n,4,3,3] y) { y = DeformConv (x, w, offset, b, mask) }"""
    assert split_each(text, name, only=[0], weights="w b", sizes={"n": 2}, opset=22) == [[]]
