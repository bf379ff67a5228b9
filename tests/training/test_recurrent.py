"""torch's recurrent layers train from their exported files."""

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import graphshard
from tests.training.reference import assert_agrees, curve, train_in_torch
from tests.training.test_programs import collectives, compiled


class Tagger(nn.Module):
    def __init__(self, detaches):
        super().__init__()
        self.detaches = detaches
        self.table = nn.Embedding(11, 5)
        self.lstm = nn.LSTM(5, 6, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(12, 7, batch_first=True)
        self.head = nn.Linear(7, 3)

    def forward(self, ids):
        tokens, (_, cells) = self.lstm(self.table(ids))
        tokens, last = self.gru(tokens)
        with torch.set_grad_enabled(not self.detaches):
            largest = tokens.abs().amax(2, keepdim=True)
        tokens = tokens / largest
        return self.head(tokens + last[0, :, None] + cells.mean((0, 2))[:, None, None])


def export(module, path, exporter):
    ids = torch.ones(3, 4, dtype=torch.int64)
    axes = {"ids": {0: "batch", 1: "seq"}}
    if exporter == "graphshard":
        graphshard.export(module, path, (ids,), dims=axes, training=True)
    else:
        torch.onnx.export(
            module, (ids,), path, input_names=["ids"], dynamic_axes=axes, dynamo=False
        )


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", ["legacy", "graphshard"])
def test_lstm_and_gru_train_under_dp(tmp_path, exporter):
    torch.manual_seed(0)
    module, random = Tagger(detaches=exporter == "graphshard"), np.random.default_rng(0)
    export(module, source := tmp_path / "in.onnx", exporter)
    engine = compiled(source, "dp=2", loss="cross-entropy")
    assert [node.op_type for node in collectives(engine.compiled.shipped)] == ["AllReduce"]
    shapes = (5, 6), (1, 3), (4, 1)
    batches = [
        {"ids": random.integers(11, size=s), "labels": random.integers(3, size=s)} for s in shapes
    ]
    options = {"loss": "cross-entropy", "optimizer": "sgd", "lr": 0.5}
    trained, expected = train_in_torch(module, batches, **options)
    with graphshard.Trainer(source, mesh="dp=2", **options) as trainer:
        steps = [trainer.step(batch) for batch in batches]
        trainer.save(tmp_path / "out.onnx")
    np.testing.assert_allclose(curve(map(vars, steps)), expected, rtol=1e-4)
    assert_agrees(tmp_path / "out.onnx", trained, batches[0], 1e-4)
