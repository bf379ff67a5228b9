"""A transposed matrix times a vector is right under onnxruntime's optimizer. numpy is the judge."""

import numpy as np
import onnx
import pytest

import graphshard
from tests.harness import assert_same, make_model, shard

FLIP = "t = Transpose<perm = [0, 2, 1]>(a)"
PRODUCTS = {
    "plain": (f"{FLIP} y = MatMul(t, v)", 1),
    "scaled": (f"{FLIP} two = Constant<value_float = 2.0>() s = Mul(t, two) y = MatMul(s, v)", 2),
    "cast": (
        f"{FLIP} s = Cast<to = 11>(t) u = Cast<to = 11>(v) z = MatMul(s, u) y = Cast<to = 1>(z)",
        1,
    ),
    "fused": (f"{FLIP} y = com.microsoft.FusedMatMul<alpha = 3.0, transB = 1>(t, v)", 3),
    "fused already": ("y = com.microsoft.FusedMatMul<transA = 1>(a, v)", 1),
}


@pytest.mark.parametrize("entry", ["a=p,_,_", "a=_,p,_", "a=_,_,p"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_transposed_matrix_times_a_vector(name, entry):
    body, factor = PRODUCTS[name]
    model, feed = make_model(f"g (float[2, 5, 4] a, float[5] v) => (float[2, 4] y) {{ {body} }}")
    expected = {"y": factor * (feed["a"].swapaxes(1, 2) @ feed["v"])}
    assert_same(shard(model, "p=3", entry).run_unrolled(feed), expected)


@pytest.mark.parametrize("shape", [(10,), (10, 1), (1, 10, 1)])
def test_an_operand_of_unknown_rank(shape):
    text = """g (float[10, 4] a, float[10] flat, int64[n] shape) => (float[] y) {
        t = Transpose(a) v = Reshape(flat, shape) y = MatMul(t, v) }"""
    model, feed = make_model(text, feed={"shape": shape})
    expected = {"y": feed["a"].T @ feed["flat"].reshape(shape)}
    assert_same(shard(model, "p=2", "a=_,p").run_unrolled(feed), expected)


def test_a_trained_weight_is_no_constant(tmp_path):
    text = """g (float[b, 4] x, float[6, 4] w, float[6] v) => (float[b, 4] y) {
        t = Transpose(w) u = MatMul(t, v) y = Mul(x, u) }"""
    model, feed = make_model(text, "w v", sizes={"b": 4})
    w, v = map(onnx.numpy_helper.to_array, model.graph.initializer)
    onnx.save(model, tmp_path / "m.onnx")
    x, losses = feed["x"], []
    with graphshard.Trainer(
        tmp_path / "m.onnx", mesh="dp=1", loss="mse", optimizer="sgd", lr=0.1
    ) as trainer:
        for _ in range(2):
            losses.append(trainer.step({"x": x, "labels": 0 * x}).loss)
    for loss in losses:
        y = x * (w.T @ v)
        np.testing.assert_allclose(loss, (y**2).mean(), rtol=1e-4)
        du = (2 * y * x).sum(0) / y.size
        w, v = w - 0.1 * np.outer(v, du), v - 0.1 * (w @ du)
