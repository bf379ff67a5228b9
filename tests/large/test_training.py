"""Training moves weights a piece at a time: to the ranks, through checkpoints and into TRAINED."""

import itertools

import numpy as np
import onnx
import pytest

from graphshard import Mesh, ShardingSpec, Trainer
from graphshard.training import sharded_engine
from graphshard.training.worker.windows import ShardWindow
from tests.large.watched import WatchedLearner, growth
from tests.training.reference import weights_of
from tests.training.toys import save

MESH = Mesh("a=2,b=3")
ROWS, WIDTH = 40_001, 1000
TABLE_BYTES = 4 * ROWS * WIDTH
LOOK_UP = f"g (int64[batch] ids) => (float[batch, {WIDTH}] y) {{ y = Gather (table, ids) }}"


@pytest.mark.parametrize(
    "spec",
    [
        *(ShardingSpec.parse(text, MESH, (5, 9, 7)) for text in ("a+b,...", "_,a,b", "b,_,a")),
        ShardingSpec(MESH, (5, 9, 7)).split(1, ["a"], outer=3),
        ShardingSpec.parse("b,a", MESH, (2, 1)),
        ShardingSpec(MESH, ()),
    ],
    ids=str,
)
def test_pieces_make_up_a_shard_and_shards_a_piece(spec):
    whole = np.arange(1, 1 + np.prod(spec.shape, dtype=int)).reshape(spec.shape)
    for length, rank in itertools.product((1, 4, 20, 130, 1000), range(MESH.size)):
        window, expected = ShardWindow(spec, rank), spec.shard(whole, rank)
        shard, rebuilt = np.zeros(expected.shape, int), np.zeros(whole.size, int)
        for start in range(0, whole.size, length):
            piece = whole.ravel()[start : start + length]
            window.take(piece, start, shard)
            run = expected.ravel()[window.run(piece, start)]
            window.give(run, rebuilt[start : start + length], start)
        np.testing.assert_array_equal(shard, expected)
        np.testing.assert_array_equal(rebuilt, (whole * np.isin(whole, expected)).ravel())


@pytest.mark.full
def test_no_process_holds_a_whole_weight(tmp_path, monkeypatch):
    """The model is one table. It rests on three ranks by rows, and then on two by columns."""
    table = np.random.default_rng(0).random((ROWS, WIDTH), np.float32)
    source = save(tmp_path / "in.onnx", LOOK_UP, {"table": table}, save_as_external_data=True)
    batch = {"ids": np.array([0, 20_000, ROWS - 1]), "labels": np.zeros((3, WIDTH), np.float32)}
    options = {"loss": "mse", "optimizer": "sgd", "lr": 3 * WIDTH / 4, "threads": 1}
    load, peaks = sharded_engine.ShardedEngine._load, {}

    def measured_load(engine, *arguments):
        engine.ranks.call(WatchedLearner.growth)
        load(engine, *arguments)

    def measure(name, share):
        peaks[name] = max(trainer._engine.ranks.call(WatchedLearner.growth)) / TABLE_BYTES - share

    monkeypatch.setattr(sharded_engine, "Learner", WatchedLearner)
    monkeypatch.setattr(sharded_engine.ShardedEngine, "_load", measured_load)
    growth()
    with Trainer(source, mesh="x=3", shard={"table": "x,_"}, **options) as trainer:
        measure("load", 1 / 3)
        trainer.step(batch)
        measure("step", 2 / 3)  # the gradient, and the zeros that it is added to
        trainer.checkpoint(tmp_path / "run")
        measure("checkpoint", 0)
    resumed = {"mesh": "x=2", "shard": {"table": "_,x"}, "resume": tmp_path / "run"}
    with Trainer(source, **resumed, **options) as trainer:
        measure("resume", 1 / 2)
        trainer.save(tmp_path / "out.onnx")
        measure("save", 0)
    peaks["caller"] = growth() / TABLE_BYTES
    assert max(peaks.values()) < 0.4, peaks

    assert onnx.load(tmp_path / "out.onnx", load_external_data=False).ByteSize() < 1000
    table[batch["ids"]] /= 2
    np.testing.assert_allclose(weights_of(tmp_path / "out.onnx")["table"], table, atol=1e-6)
