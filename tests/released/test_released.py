"""What the release stored still opens, and the calls that it documented still work."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphshard
from graphshard import InputError
from graphshard.format.sharded import ShardedModel
from graphshard.planner.cluster import read_cluster
from graphshard.testing import assert_golden, rewrite_diff
from tests.cli.calling import call
from tests.format.handmade import flip
from tests.harness import assert_same, run_stock
from tests.released.samples import SHARDED, TRAINING
from tests.training.toys import Decoder

pytestmark = pytest.mark.usefixtures("stored")
FEED = {"ids": Decoder.data(3)["ids"]}


def assert_unrolls_right(sharded):
    assert_same(
        run_stock(graphshard.unroll(sharded, "plain.onnx"), FEED), run_stock("model.onnx", FEED)
    )


@pytest.mark.parametrize("name", SHARDED)
def test_a_sharded_model_opens(name):
    path = f"{name}.onnx"
    assert ShardedModel.load(path).manifest.version == 1
    assert_unrolls_right(path)
    assert len(graphshard.explain(path).ranks) == graphshard.Mesh(SHARDED[name]["mesh"]).size
    assert graphshard.explain(path, why="up").why


@pytest.mark.parametrize(
    "name", [n if n in ("tp", "pp") else pytest.param(n, marks=pytest.mark.full) for n in SHARDED]
)
def test_a_sharded_model_runs_on_ranks(name):
    expected = run_stock("model.onnx", FEED)["logits"]
    options = {"threads": 1, "provider": "cpu", "transport": "mpi", "timeout": 300}
    with graphshard.Session(f"{name}.onnx", **options) as session:
        assert [value.name for value in session.get_inputs()] == ["ids"]
        np.testing.assert_allclose(session.run(None, FEED)[0], expected, atol=1e-4)
        (handle,) = session.run(["logits"], FEED, keep=["logits"])
        last = handle.take(-1, axis=1)
    np.testing.assert_allclose(last.ravel(), expected[:, -1].ravel(), atol=1e-4)


def test_damage_is_found_where_all_files_are():
    weights, graph = next(Path().glob("tp.onnx.*.tp-1.*")), Path("tp.onnx")
    scale = np.float32(0.25).tobytes()  # the attention's scale, a constant of the graph
    for file, at in (weights, -1), (graph, graph.read_bytes().index(scale)):
        flip(file, at)
        with pytest.raises(InputError, match="one of its weight files is damaged"):
            graphshard.unroll(graph, "plain.onnx")
        flip(file, at)
    weights.unlink()
    assert ShardedModel.load(graph).shards(0)


def test_writing_over_a_sharded_model_removes_its_weights():
    earlier = ShardedModel.load("tp.onnx").files[1:]
    graphshard.rewrite("model.onnx", "tp.onnx", mesh="tp=2")
    assert not any(file.exists() for file in earlier)


def test_an_annotated_model_and_a_plan_give_what_they_gave():
    assert_unrolls_right(graphshard.rewrite("annotated.onnx", "a.onnx").path)
    assert graphshard.explain("a.onnx").to_dict()["mesh"] == {"dp": 2, "tp": 2}
    assert graphshard.explain("a.onnx").weights["up"] == "[24, 40:tp]"
    assert_unrolls_right(graphshard.rewrite("model.onnx", "p.onnx", plan="plan.toml").path)
    assert (
        graphshard.explain("p.onnx").weights["up"]
        == graphshard.explain("planned.onnx").weights["up"]
    )


def test_a_cluster_file_is_read():
    cluster = read_cluster("cluster.toml")
    assert (cluster.ranks_per_host, cluster.rank.flops) == (2, 2e10)
    assert graphshard.choose_plan("model.onnx", ranks=2, cluster="cluster.toml").candidates


def test_a_checkpoint_resumes_on_another_mesh():
    options = TRAINING | {"mesh": "dp=1", "checkpoint": "checkpoint", "resume": True}
    resumed = graphshard.train("model.onnx", "t.onnx", **options)
    expected = json.loads(Path("losses.json").read_text())[3:]
    np.testing.assert_allclose([line["loss"] for line in resumed.history], expected, rtol=1e-4)
    assert any("is of version 1" in warning for warning in resumed.warnings)


def test_documented_calls():
    assert graphshard.inspect("model.onnx").dimensions
    plan = {"mesh": {"x": 2}, "shard": {"ids": "x,_"}}
    result = graphshard.rewrite("model.onnx", "o.onnx", dump="dump", **plan)
    assert onnx.load(next(Path("dump").glob("*propagate.onnx"))).graph.node
    assert graphshard.diff("model.onnx", graphshard.unroll(result.path, "plain.onnx"))
    Path("model.diff").write_text(rewrite_diff("model.onnx", **plan))
    assert_golden("model.onnx", **plan)
    mesh = graphshard.Mesh("dp=2,tp=3")
    assert mesh.group(1, "dp") == (1, 4)
    assert graphshard.ShardingSpec.parse("tp,_", mesh, (10, 2)).local_shape(5) == (2, 2)
    graphshard.register_rule("org.example.released::Twice", "ij->ij")
    assert call("verify", "model.onnx", "tp.onnx") == 0
    assert call("diff", "model.onnx", "tp.onnx") == 1
    assert call("run", "none.onnx") == 2


def test_a_documented_training_loop():
    batch = dict(np.load("data.npz"))
    with graphshard.Trainer("model.onnx", mesh="dp=1", lr=0.01, freeze=["table"]) as trainer:
        before, loss = trainer.step(batch).loss, trainer.evaluate(batch)
        assert before > loss
        trainer.save("t.onnx")
    logits = run_stock("t.onnx", {"ids": batch["ids"]})["logits"]
    chosen = np.take_along_axis(logits, batch["labels"][..., None], -1)[..., 0]
    assert np.mean(np.log(np.exp(logits).sum(-1)) - chosen) == pytest.approx(loss, rel=1e-4)
