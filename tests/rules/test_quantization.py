import ml_dtypes
import numpy as np
import onnx
import pytest

from tests.harness import assert_same, check, make_model, run_stock, shard
from tests.rules.one_node import integers, moved, split_each

ONE = ["AllReduce"]


@pytest.mark.parametrize(
    ("scales", "attributes"),
    [("", "axis = 1"), ("[1]", "axis = 0"), ("[4]", "axis = 0"), ("[8]", "axis = -1")],
)
def test_per_tensor_and_per_axis(scales, attributes):
    text = f"""g (float[4,n] x, float{scales} s, int8{scales} zero) => (int8[4,n] q, float[4,n] y) {{
        q = QuantizeLinear <{attributes}> (x, s, zero)
        y = DequantizeLinear <{attributes}> (q, s, zero) }}"""
    assert split_each(text, sizes={"n": 8}, weights="s zero", opset=21) == [[], []]


@pytest.mark.parametrize("ranks", [2, 4])
def test_int4_weights_are_cut_in_whole_blocks(ranks):
    text = """g (float[2,48] x, float[3,5] scales) => (float[2,5] y) {
        w = DequantizeLinear <axis = 0, block_size = 16> (q, scales, zeros)
        doubled = Add (w, w)
        y = MatMul (x, doubled) }"""
    model, feed = make_model(text, weights="scales", opset=21)
    for name, rows in ("q", 48), ("zeros", 3):
        array = integers(-8, 8, rows, 5).astype(ml_dtypes.int4)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for entry in "q=p,_", "q=_,p":
        sharded = shard(model, f"p={ranks}", entry)
        assert_same(sharded.run_unrolled(feed), run_stock(model, feed))
        assert (sharded.fallbacks, moved(sharded)) == ([], ONE if entry == "q=p,_" else [])


def test_a_short_last_block_keeps_its_dimension_whole():
    text = """g (float[2,7] x, float[2,2] s) => (uint8[2,7] y)
        { y = QuantizeLinear <block_size = 4> (x, s) }"""
    assert check(text, "p=2", "x=_,p", opset=21).fallbacks == ["QuantizeLinear"]
    assert split_each(text, only=[0], opset=21) == [[]]


@pytest.mark.parametrize("offset", [-9, 0, 9, None])
def test_dynamic_quantization_is_exact(offset):
    text = """g (float[n,m] x) => (uint8[n,m] y, float scale, uint8 zero)
        { y, scale, zero = DynamicQuantizeLinear (x) }"""
    x = np.random.default_rng(2).standard_normal((2, 999))
    model, feed = make_model(text, feed={"x": x * 0 if offset is None else x + offset})
    sharded = shard(model, "p=3,q=2", "x=p,q")
    np.testing.assert_equal(sharded.run_unrolled(feed), run_stock(model, feed))
    assert moved(sharded).count("AllReduce") == 1


def test_data_parallelism_passes_through_dynamic_quantization():
    text = """g (float[n,4] x, int8[4,3] w) => (int32[n,3] y)
        { q, scale, zero = DynamicQuantizeLinear (x) y = MatMulInteger (q, w, zero) }"""
    sharded = check(text, "dp=2", weights="w", feed={"w": integers(-9, 9, 4, 3)}, sizes={"n": 4})
    assert moved(sharded) == ONE
    assert sharded.flop_share({"x": np.zeros((4, 4))}) == 0.5


@pytest.mark.parametrize(
    "node",
    [
        "(int32[2,4,2] y) <uint8 zero = {7}> { y = MatMulInteger (x, w, zero, zeros) }",
        """(uint8[2,4,2] y) <uint8 zero = {7}, float in = {0.3}, float[2] s = {0.1, 0.2},
            float out = {2.7}, uint8 middle = {128}>
            { y = QLinearMatMul (x, in, zero, w, s, zeros, out, middle) }""",
    ],
    ids=["MatMulInteger", "QLinearMatMul"],
)
def test_integer_products_with_an_empty_shard_of_each_label(node):
    text = f"g (uint8[2,4,4] x, int8[4,2] w, int8[2] zeros) => {node}"
    feed = {"x": integers(0, 99, 2, 4, 4), "w": integers(-60, 60, 4, 2), "zeros": [3, -2]}
    assert split_each(text, feed=feed) == [[], [], ONE]
    assert split_each(text, "w", only=[1], feed=feed, weights="w zeros") == [[]]
