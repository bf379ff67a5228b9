import numpy as np
import pytest

from tests.harness import check
from tests.rules.one_node import integers, moved, split_each

SIZES = [{"n": 2, "m": 5}, {"n": 5, "m": 2}]
ONE = ["AllReduce"]


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "LpNormalization", "LpNormalization<p=1>"])
def test_along_one_axis(op):
    text = f"g (float[n,m] x) => (float[n,m] y) {{ y = {op} (x) }}"
    assert split_each(text, sizes=SIZES) == [[], ONE]


@pytest.mark.parametrize("dtype", ["float", "float16", "double"])
@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_masked_shards_and_large_scores(op, dtype):
    inf = np.inf
    x = [[-inf, -inf, 1, 2], [-900, -901, -inf, -inf], [900, 901, -6e4, 3], [-6e4] * 4]
    text = f"g ({dtype}[4,4] x) => ({dtype}[4,4] y) {{ y = {op} (x) }}"
    split_each(text, only=[1], feed={"x": x})


def test_a_row_with_nothing_to_normalize():
    text = (
        "g (float[2,4] x) => (float[2,4] y, float[2,4] z) {y = Softmax(x) z = LpNormalization(x)}"
    )
    split_each(text, only=[1], feed={"x": [[-np.inf] * 4, [0] * 4]})


@pytest.mark.parametrize("dtype", ["float", "float16", "double"])
def test_layer_normalization_with_its_statistics(dtype):
    text = f"""g ({dtype}[n,m,2] x, {dtype}[m,2] gain, {dtype}[m,2] bias)
        => ({dtype}[n,m,2] y, float[n,1,1] mean, float[n,1,1] scale)
        {{ y, mean, scale = LayerNormalization <axis = 1, epsilon = 0.1> (x, gain, bias) }}"""
    assert split_each(text, sizes=SIZES) == [[], ONE, ONE]


def test_a_large_mean_does_not_swamp_the_variance():
    text = """g (float[2,8] x, float[8] gain) => (float[2,8] y, float[2,1] scale)
        { y, "", scale = LayerNormalization (x, gain) }"""
    x = [1e4 + np.array([1, 2, 3, -3, 0, 6, -4, -5]), [1e4] * 8]
    split_each(text, only=[1], feed={"x": x}, weights="gain")


def test_rms_normalization_of_float16_beyond_its_squares():
    text = """g (float16[2,5] x, float16[5] gain) => (float16[2,5] y)
        { y = RMSNormalization (x, gain) }"""
    assert split_each(text, feed={"x": integers(300, 900, 2, 5)}, opset=23) == [[], ONE]


def test_heads_are_normalized_together_without_regrouping():
    text = """g (float[2,3,4] x, float[12] gain) => (float[2,12] y) <int64[2] flat = {2, 12}>
        { z = Reshape (x, flat) y = LayerNormalization (z, gain) }"""
    assert moved(check(text, "p=2,q=3", "x=_,p,q"))[:1] == ONE


def test_batch_normalization():
    inputs = "float[n,m,4] x, float[m] gain, float[m] bias, float[m] mean, float[m] root"
    inference = f"""g ({inputs}) => (float[n,m,4] y)
        {{ var = Abs (root) y = BatchNormalization (x, gain, bias, mean, var) }}"""
    assert split_each(inference, sizes=SIZES) == [[], [], []]
    training = f"""g ({inputs}) => (float[n,m,4] y, float[m] new_mean, float[m] new_var) {{
        y, new_mean, new_var = BatchNormalization <training_mode = 1, momentum = 0.7> (
            x, gain, bias, mean, root) }}"""
    assert split_each(training, sizes=SIZES[0], weights="mean root") == [ONE * 2, [], ONE * 2]
    # Replicas that shared onnxruntime's kernel would each update the same statistics in place.
    check(training, "p=2", sizes=SIZES[1], weights="mean root")


def test_instance_normalization():
    text = """g (float[n,m,4,5] x, float[m] gain, float[m] bias) => (float[n,m,4,5] y)
        { y = InstanceNormalization (x, gain, bias) }"""
    assert split_each(text, sizes=SIZES) == [[], [], ONE, ONE]


@pytest.mark.parametrize(("groups", "crossing"), [(1, ONE), (2, []), (8, [])])
def test_group_normalization(groups, crossing):
    text = f"""g (float[n,8,m] x, float[8] gain, float[8] bias) => (float[n,8,m] y)
        {{ y = GroupNormalization <num_groups = {groups}> (x, gain, bias) }}"""
    assert split_each(text, sizes=SIZES, opset=21) == [[], crossing, ONE]


def test_group_normalization_takes_its_channel_count_from_the_weights():
    text = """g (float[2,c,3] x, float[8] gain) => (float[2,c,3] y)
        { y = GroupNormalization <num_groups = 4> (x, gain, gain) }"""
    assert split_each(text, only=[1], sizes={"c": 8}, opset=21) == [[]]


def test_mean_variance_normalization():
    text = "g (float[n,m,2,3] x) => (float[n,m,2,3] y) { y = MeanVarianceNormalization (x) }"
    assert split_each(text, only=[0, 1, 2], sizes=SIZES) == [ONE, [], ONE]


def test_local_response_normalization_takes_a_halo_of_channels():
    text = "g (float[n,m,2,3] x) => (float[n,m,2,3] y) { y = LRN <size = 3, alpha = 0.5> (x) }"
    sizes = [*SIZES, {"n": 1, "m": 11}]
    assert split_each(text, only=[0, 1, 2], sizes=sizes) == [[], ["AllToAll"], []]
