"""A dropout mask depends on the seed, the step, the node and the global index, and nothing else."""

import numpy as np
import onnx
import pytest

from graphshard import Trainer
from graphshard.graph.modes import TRAINS
from tests.training.reference import assert_agrees, summed_loss, weights_of
from tests.training.toys import Decoder, save

BATCHES = [Decoder.data(5)] * 3


def losses(source, mesh, seed=1):
    with Trainer(source, mesh=mesh, loss="causal-lm", lr=0, seed=seed) as trainer:
        assert not trainer.fallbacks
        return [trainer.step(batch).loss for batch in BATCHES]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dropout")
    source = Decoder(dropout=0.3).export(folder / "in.onnx")
    with Trainer(source, mesh="dp=1", loss="causal-lm", lr=0, seed=1) as trainer:
        found = [trainer.step(batch).loss for batch in BATCHES]
        trainer.save(folder / "out.onnx")
        return source, found, trainer.evaluate(BATCHES[0])


@pytest.mark.parametrize(
    "mesh",
    [
        "cp=2",
        *(pytest.param(m, marks=pytest.mark.full) for m in ("dp=2,tp=2", "fsdp=3", "row=2,col=2")),
    ],
)
def test_any_mesh_gives_the_same_losses(alone, mesh):
    source, expected, _ = alone
    assert np.abs(np.diff(expected)).min() > 1e-3
    np.testing.assert_allclose(losses(source, mesh), expected, rtol=1e-5)


def test_evaluation_and_the_result_have_no_dropout(alone):
    source, _, held_out = alone
    total, count = summed_loss(Decoder(), BATCHES[0], "causal-lm")
    assert held_out == pytest.approx(total.item() / count, rel=1e-5)
    trained = source.with_name("out.onnx")
    assert_agrees(trained, Decoder(), BATCHES[0], 1e-5)
    marked = [n.op_type for n in onnx.load(trained).graph.node if TRAINS in str(n.metadata_props)]
    assert marked == ["Dropout"] * 2


@pytest.mark.full
def test_the_result_trains_with_dropout_again_and_the_seed_counts(alone):
    source, expected, _ = alone
    assert losses(source.with_name("out.onnx"), "dp=1") == expected
    assert np.abs(np.subtract(losses(source, "dp=1", seed=2), expected)).min() > 1e-4


def test_masks_are_like_independent_coin_flips(tmp_path):
    """One step of SGD on a sum writes each mask into its weight."""
    text = """masks (float[batch] x) => (float total) <float ratio = {0.25}, bool on = {1}> {
        a = Dropout (u, ratio, on)  b = Dropout (v, ratio, on)  both = Add (a, b)
        sum = ReduceSum <keepdims = 0> (both)  one = ReduceSum <keepdims = 0> (x)
        total = Mul (sum, one)
    }"""
    zeros = np.zeros((8, 128, 256), np.float32)
    source = save(tmp_path / "in.onnx", text, {"u": zeros, "v": zeros})
    with Trainer(source, mesh="dp=1", loss="output:total", optimizer="sgd", lr=1) as trainer:
        trainer.step({"x": [1.0]})
        trainer.save(tmp_path / "out.onnx")
    u, v = (-weights_of(tmp_path / "out.onnx")[name] for name in "uv")
    np.testing.assert_allclose(np.unique(u), [0, 1 / 0.75], rtol=1e-6)
    u, v = ((mask - 1) * np.sqrt(3) for mask in (u, v))  # mean 0 and variance 1
    corners = u * np.roll(u, 1, 1)
    pairs = [u, u * v, *(u * np.roll(u, 1, axis) for axis in range(3))]
    for product in *pairs, corners * np.roll(corners, 1, 2):
        assert abs(product.mean()) < 4 / np.sqrt(u.size)
    for axis in 1, 2:
        assert u.mean(axis).std() == pytest.approx(u.shape[axis] ** -0.5, rel=0.1)
