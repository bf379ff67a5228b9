"""Losses, gradients and optimizers against single-process torch."""

import numpy as np

import graphshard
from tests.training.reference import assert_agrees, curve, train_in_torch
from tests.training.toys import Mlp


def test_train_follows_torch(tmp_path):
    module, batches = Mlp(), [Mlp.data(5, seed) for seed in range(6)]
    expected, history = train_in_torch(module, batches, lr=0.01)
    source = module.export(tmp_path / "in.onnx")
    done = graphshard.train(source, tmp_path / "out.onnx", data=batches, mesh="dp=2", lr=0.01)
    np.testing.assert_allclose(curve(done.history), history, rtol=1e-5)
    assert_agrees(done.path, expected, batches[0], 1e-5)
