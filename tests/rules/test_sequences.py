"""Recurrent layers and Fourier transforms."""

import onnx
import onnx.reference
import pytest

from graphshard import unroll
from tests.harness import assert_same, check, make_model, shard
from tests.rules.one_node import moved, split_each

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


@pytest.mark.parametrize("lengths", [[4, 2], [1, 3, 0, 0, 4]])
@pytest.mark.parametrize("op", GATES)
def test_recurrent_layers_split_on_the_batch(op, lengths):
    width = GATES[op] * 3
    text = f"""g (float[t,n,2] x, float[2,{width},2] w, float[2,{width},3] r, int32[m] lengths,
            float[2,m,3] start) => (float[t,2,n,3] y, float[2,n,3] last) {{
        y, last = {op} <hidden_size = 3, direction = "bidirectional"> (x, w, r, "", lengths, start)
    }}"""
    sizes = {"t": 4, "n": len(lengths), "m": len(lengths)}
    options = {"sizes": sizes, "feed": {"lengths": lengths}, "weights": "w r"}
    assert split_each(text, only=[1], **options) == [[]]


def test_batch_first_layout(tmp_path):
    """onnxruntime has no kernel for it, so ONNX's own evaluator is the reference."""
    text = """g (float[4,5,2] x, float[1,9,2] w, float[1,9,3] r)
        => (float[4,5,1,3] y, float[4,1,3] last)
        { y, last = GRU <hidden_size = 3, layout = 1> (x, w, r) }"""
    model, feed = make_model(text, weights="w r")
    sharded = shard(model, "dp=2")
    assert (sharded.fallbacks, moved(sharded), len(sharded.collectives)) == ([], [], 2)
    unroll(sharded.model.path, tmp_path / "plain.onnx")
    actual, expected = (
        dict(enumerate(onnx.reference.ReferenceEvaluator(source).run(None, feed)))
        for source in (onnx.load(tmp_path / "plain.onnx"), model)
    )
    assert_same(actual, expected)


@pytest.mark.parametrize(
    ("node", "opset", "free"),
    [
        ("DFT <onesided = 1> (x)", 17, [0]),
        ("DFT (x)", 20, [0]),
        ("DFT <axis = 2, onesided = 1> (x, length)", 17, [0, 1]),
        ('DFT <inverse = 1> (x, "", one)', 20, [0, 2]),
    ],
)
def test_fourier_transforms(node, opset, free):
    text = f"""g (float[n,4,5,1] x) => (float[n,?,?,2] y) <int64 length = {{8}}, int64 one = {{1}}>
        {{ y = {node} }}"""
    assert split_each(text, only=free, sizes={"n": 2}, opset=opset) == [[]] * len(free)


def test_short_time_fourier_transform_of_any_length():
    text = """g (float[n,t,1] x, float[8] window) => (float[n,?,5,2] y) <int64 step = {3}>
        { y = STFT (x, step, window) }"""
    assert split_each(text, only=[0], sizes=[{"n": 2, "t": 21}, {"n": 5, "t": 8}]) == [[]]


def test_a_recurrent_layer_counts_its_products():
    text = """
    g (float[5, 4, 3] x, float[1, 24, 3] w, float[1, 24, 6] r) => (float[5, 1, 4, 6] y) {
        y = LSTM <hidden_size = 6> (x, w, r)
    }"""
    sharded = check(text, "a=2", "x=_,a,_", weights="w r")
    assert sharded.model.manifest.flops == 2 * 5 * 4 * (24 * 3 + 24 * 6)
    assert sharded.flop_share({}) == 0.5
