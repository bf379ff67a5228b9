import numpy as np
import pytest

import graphshard
from graphshard import InputError, Mesh
from graphshard.training.sharded_engine import ShardedEngine

WEIGHTS = 2 * 256 * 1024 * 4


@pytest.fixture
def planned(mlp, monkeypatch):
    """The candidates of a Trainer that starts no ranks."""
    monkeypatch.setattr(ShardedEngine, "start", lambda self: None)

    def plan(rows, **options):
        batch = {"x": np.zeros((rows, 256), "f"), "labels": np.zeros(rows, int)}
        return graphshard.Trainer(mlp, typical_batch=batch, **options).choice.candidates

    return plan


def test_memory_counts_state_gradients_and_saved_activations(planned):
    (plain,) = planned(1, mesh="dp=1", memory="1GB", optimizer="sgd")
    (adam,) = planned(2, mesh="dp=1", memory="1GB", accumulate=2)
    (long,) = planned(4096, mesh="dp=1", memory="1GB", optimizer="sgd")
    assert plain.weight_bytes + plain.activation_bytes == pytest.approx(2 * WEIGHTS, rel=0.02)
    assert adam.weight_bytes + adam.activation_bytes == pytest.approx(5 * WEIGHTS, rel=0.02)
    assert long.activation_bytes > 2 * 4096 * 1024 * 4


def test_fsdp_saves_memory_and_gradients_travel_once_a_step(planned):
    found = {str(each.mesh): each for each in planned(512, ranks=2, accumulate=4)}
    assert found["fsdp=2"].weight_bytes == pytest.approx(found["dp=2"].weight_bytes / 2, rel=0.01)
    assert found["dp=2"].communicating == pytest.approx(WEIGHTS / 3e9, rel=0.6)
    assert found["pp=2"].waiting > 0


def test_what_does_not_fit(planned):
    with pytest.raises(
        InputError, match=r"fits in 3MB a rank at batch=8: .* Give --memory 1\d\dMB"
    ):
        planned(8, ranks=2, memory="3MB")


@pytest.mark.full
def test_train_follows_the_choice(mlp, tmp_path):
    random, plan = np.random.default_rng(0), tmp_path / "plan.toml"
    data = {"x": random.standard_normal((12, 256), "f") / 256, "labels": np.arange(12)}
    options = {"data": data, "batch_size": 4, "shuffle": False}
    with pytest.raises(graphshard.InputError, match="labels"):
        graphshard.train(mlp, tmp_path / "a.onnx", ranks=2, save_plan=plan, data={"x": data["x"]})
    assert not plan.exists()
    chosen = graphshard.train(
        mlp, tmp_path / "a.onnx", ranks=2, memory="1GB", save_plan=plan, **options
    )
    alone = graphshard.train(mlp, tmp_path / "b.onnx", mesh="dp=1", **options)
    assert (chosen.choice.mesh, chosen.choice.sizes) == (Mesh("tp=2"), {"batch": 4})
    assert "tp = 2" in plan.read_text()
    losses = [[line["loss"] for line in run.history] for run in (chosen, alone)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
