"""Layers that `tp` splits alone train as the unsplit ones do."""

import numpy as np
import torch

from graphshard import Trainer
from tests.training.reference import assert_agrees, curve, train_in_torch
from tests.training.test_programs import compiled, kinds
from tests.training.toys import Mlp, Toy


class Residual(Toy):
    text = """g (float[batch, 16] x) => (float[batch, 16] y) {
        a = Gemm (x, v, bias)  t = Tanh (a)  h = Add (x, t)  b = MatMul (h, w)  y = Add (h, b)
    }"""

    def __init__(self):
        super().__init__(v=(16, 16), bias=16, w=(16, 16))

    def forward(self, x):
        h = x + torch.tanh(x @ self.v + self.bias)
        return h + h @ self.w


def test_each_is_gathered_forwards_and_summed_backwards(tmp_path):
    engine = compiled(Residual().export(tmp_path / "in.onnx"), "tp=2", loss="cross-entropy")
    # The first layer's input needs no gradient.
    assert kinds(engine.compiled.shipped) == {"AllGather": 2, "AllReduce": 1}


def test_the_steps_are_torchs(tmp_path):
    batches = [Mlp.data(5, seed) for seed in range(3)]
    expected, history = train_in_torch(Residual(), batches)
    with Trainer(Residual().export(tmp_path / "in.onnx"), mesh="tp=2") as trainer:
        found = curve(map(vars, map(trainer.step, batches)))
        trainer.save(tmp_path / "out.onnx")
    np.testing.assert_allclose(found, history, rtol=1e-4)
    assert_agrees(tmp_path / "out.onnx", expected, batches[0])
