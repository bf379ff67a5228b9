"""Where nodes and weights go, and what passes between the stages."""

import numpy as np
import onnx
import pytest

import graphshard
from graphshard import InputError
from tests.harness import assert_same, check, make_model, run_stock, shard
from tests.pipeline.samples import blocks, held, plan_file, sent, staged, stages
from tests.plan.exports import EXPORTERS, export


@pytest.mark.parametrize(
    "mesh", ["pp=2", "pp=2,tp=2", "tp=3,pp=2", "dp=2,pp=2", "pp=2,fsdp=2", "row=2,pp=2,col=2"]
)
def test_the_cut_is_balanced_and_narrow(mesh):
    model, feed = blocks()
    sharded = shard(model, mesh)
    assert_same(sharded.run_unrolled(feed), run_stock(model, feed))
    assert sent(sharded) == {"h2": (1,)}
    assert stages(sharded)["mask"] == (0, 1)
    assert all(stages(sharded).values())
    assert not sharded.warnings
    onnx.checker.check_model(sharded.model.proto)
    grid = graphshard.Mesh(mesh)
    for rank in range(grid.size):
        first = 2 * grid.coordinates(rank)["pp"]
        assert held(sharded, rank) == {f"{w}{first + at}" for w in ("up", "down") for at in (0, 1)}


def test_a_long_model_is_cut_between_blocks():
    model, _ = blocks(count=120)
    assert set(sent(shard(model, "pp=4"))) == {"h30", "h60", "h90"}


def test_explain_gives_each_stage_its_own_share(tmp_path):
    model, feed = blocks()
    sharded = staged(tmp_path, model, feed, "tp=2,pp=2", {"wide1": 1})
    report = graphshard.explain(sharded.model.path, inputs=feed)
    assert [rank.weight_bytes / report.weight_bytes for rank in report.ranks] == [1 / 8, 3 / 8] * 2
    assert [rank.flops / report.flops for rank in report.ranks] == [1 / 8, 3 / 8] * 2
    assert [name.split(".", 3)[3] for name in report.ranks[3].files] == ["pp-1.tp-1.safetensors"]
    moves = [(c.op, c.stages, c.bytes) for c in report.collectives if c.value == "h1"]
    assert moves == [("Send", [0], 5 * 16 * 4), ("Recv", [1], 5 * 16 * 4)]


def test_explain_counts_only_a_stages_own_activations(tmp_path):
    text = """g (float[2, 4] x, float[4, 500] w) => (float[2, 1] y) <int64[1] last = {1}> {
        wide = MatMul(x, w)  few = ReduceMax(wide, last)  y = Relu(few) }"""
    sharded = staged(tmp_path, *make_model(text, "w"), "pp=2", {"y": 1})
    report = graphshard.explain(sharded.model.path)
    assert [rank.activation_bytes for rank in report.ranks] == [32 + 4000, 8 + 8]


def test_a_value_skips_stages_and_outputs_come_from_any(tmp_path):
    text = """g (float[n, 4] x, float[4, 4] w) => (float[n, 4] a, float[n, 4] c, float[n, 4] x) {
        a = MatMul(x, w)  b = Tanh(a)  c = Add(a, b) }"""
    sharded = staged(tmp_path, *make_model(text, "w", sizes={"n": 3}), "pp=3", {"b": 1, "c": 2})
    assert sent(sharded) == {"a": (1, 2), "b": (2,)}


def test_a_tied_weight_is_on_just_the_stages_that_use_it(tmp_path):
    text = """g (float[2, 16] x, float[16, 16] tied, float[16, 16] own) => (float[2, 16] c) {
        a = MatMul(x, tied)  b = MatMul(a, own)  flipped = Transpose(tied)  c = MatMul(b, flipped) }"""
    sharded = staged(tmp_path, *make_model(text, "tied own"), "pp=3", {"own": 1, "c": 2})
    assert [held(sharded, rank) for rank in range(3)] == [{"tied"}, {"own"}, {"tied"}]
    assert set(sent(sharded)) == {"a", "b"}


def test_sizes_that_depend_on_data_and_subgraphs_cross(tmp_path):
    text = """g (float[n, 4] x, bool flag, float[4, 4] w) => (float[?, ?] y, int64[2, ?] at) {
        a = MatMul(x, w)  positive = Relu(a)  at = NonZero(positive)  shape = Shape(at)
        ones = ConstantOfShape<value = float[1] {1}>(shape)
        y = If(flag) <then_branch = t () => (float[?, ?] p) {
                b = MatMul(a, w)  s = ReduceSum(b)  p = Mul(ones, s) },
            else_branch = e () => (float[?, ?] q) { q = Neg(ones) }> }"""
    model, feed = make_model(text, "w", {"flag": True}, {"n": 3})
    sharded = staged(tmp_path, model, feed, "pp=2,x=2", {"ones": 1}, "w=x,_")
    assert "a" in sent(sharded)
    assert stages(sharded)["y"] == (1,)


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(
    "table",
    [
        {"h.0.mlp.down": 1},
        {"h.0.mlp.down.weight": 1},
        {"narrow": "1"},
        {"*.down": 1, "embed": 0},
        {"H.0": 1, "h.0.norm": 0, "h.0.mlp.[ua]*": 0, "h.0.mlp.up": 0, "h.0.mlp.act": 0},
    ],
)
def test_a_table_takes_every_kind_of_name(tmp_path, exporter, table):
    found = stages(staged(tmp_path, *export(exporter), "pp=2", table))
    assert [found[name] for name in ("active", "narrow", "logits")] == [(0,), (1,), (1,)]


def test_a_table_takes_the_names_of_nodes(tmp_path):
    sharded = staged(tmp_path, *export("legacy"), "pp=2", {"/h.0/mlp/act/Relu": 1})
    assert set(sent(sharded)) == {"wide"}


def test_all_means_every_stage(tmp_path):
    table = {"wide1": "all", "active1": 1, "h3": 2, "up0": "ALL"}
    sharded = staged(tmp_path, *blocks(), "pp=3", table)
    assert stages(sharded)["wide1"] == (0, 1, 2)
    assert "wide1" not in sent(sharded)
    assert all({"up0", "up1"} <= held(sharded, rank) for rank in range(3))


def test_a_table_of_only_all_leaves_the_cut_to_graphshard(tmp_path):
    assert set(sent(staged(tmp_path, *blocks(), "pp=2", {"mask": "all"}))) == {"h2"}


@pytest.mark.parametrize(
    ("mesh", "table", "message"),
    [
        ("pp=2", {"h1": 2}, "'h1' = 2, which is out of range: pp=2 has stages 0 to 1"),
        ("pp=2", {"h1": -1}, "out of range"),
        ("pp=2", {"h1": 1, "h3": 0}, "backwards: .*'h1' = 1 .*'h3' = 0"),
        ("pp=2", {"h1": 1, "h3": "all"}, "backwards: .*'h1' = 1 .*'h3' = \"all\""),
        ("pp=2", {"h1": 0.5}, 'give a number or "all"'),
        ("pp=2", {"h1": True}, 'give a number or "all"'),
        ("pp=2", {"wdie1": 1}, "near names are .*'wide1'"),
        ("tp=2", {"h1": 0}, "has no pp axis"),
        ("pp=21", {}, "needs a node for each stage, but the model has 20"),
        ("pp=257", {}, "limit of 256"),
    ],
)
def test_a_bad_plan_is_refused(tmp_path, mesh, table, message):
    with pytest.raises(InputError, match=message):
        shard(blocks()[0], mesh, plan=plan_file(tmp_path, table))


def test_pp_splits_no_tensor():
    with pytest.raises(InputError, match="'up0' over 'pp', but that axis holds pipeline stages"):
        shard(blocks()[0], "pp=2", "up0=_,pp")


def test_stages_that_share_nothing_are_reported(tmp_path):
    (warning,) = staged(tmp_path, *blocks(), "pp=3", {"h2": 2}).warnings
    assert "nothing on stage 1" in warning
    text = "g (float[2, 16] x, float[16, 16] w) => (float[2, 16] y) { h = MatMul(x, w) y = MatMul(h, w) }"
    (warning,) = check(text, "pp=2", weights="w").warnings
    assert "pp=2 leaves 100% of the weights on one rank" in warning and "'w'" in warning


@pytest.mark.parametrize("table", [{}, {"wide1": "all", "active1": 1, "up3": "all"}])
def test_an_annotated_model_rewrites_as_its_plan_does(tmp_path, table):
    model, _ = blocks()
    onnx.save(model, tmp_path / "in.onnx")
    plan = {"mesh": "pp=2,tp=2", "plan": plan_file(tmp_path, table)}
    path = graphshard.annotate(tmp_path / "in.onnx", tmp_path / "planned.onnx", **plan).path
    nodes = {node.output[0]: node for node in onnx.load(path).graph.node}
    assert [nodes[n].device_configurations[0].pipeline_stage for n in ("h1", "h4")] == [0, 1]
    direct, followed = shard(model, plan["mesh"], plan=plan["plan"]), shard(path, None)
    assert followed.model.proto.graph == direct.model.proto.graph
    assert followed.model.manifest.weights == direct.model.manifest.weights


def annotated(devices, numbers):
    model, feed = blocks(count=2)
    model.ir_version = 11
    model.configuration.add(name="theirs", num_devices=devices)
    for at, node in enumerate(model.graph.node):
        node.device_configurations.add(configuration_id="theirs", pipeline_stage=numbers[at > 2])
    return model, feed


def test_another_tools_stages_are_followed():
    model, feed = annotated(4, [1, 2])
    own = model.graph.node[6].device_configurations[0]
    spec = own.sharding_spec.add(tensor_name="up1", device=[2, 3])
    spec.sharded_dim.add(axis=1).simple_sharding.add(num_shards=2)
    sharded = shard(model, None)
    assert_same(sharded.run_unrolled(feed), run_stock(model, feed))
    assert sharded.model.manifest.mesh == graphshard.Mesh("pp=2,axis0=2")
    assert set(sent(sharded)) == {"mask", "active0"}
    assert sharded.spec("up1") == "[16, 64:axis0]"


@pytest.mark.parametrize(
    ("devices", "numbers", "message"), [(2, [1, 0], "backwards"), (3, [0, 1], "3 devices evenly")]
)
def test_bad_annotations_are_refused(devices, numbers, message):
    with pytest.raises(InputError, match=message):
        shard(annotated(devices, numbers)[0], None)


@pytest.mark.full
def test_verify_finds_the_stage_that_is_wrong(tmp_path):
    model, feed = blocks()
    sharded = shard(model, "pp=2,tp=2")
    (weight,) = (each for each in model.graph.initializer if each.name == "up3")
    weight.raw_data = (np.frombuffer(weight.raw_data, "f") * 2).tobytes()
    onnx.save(model, tmp_path / "other.onnx")
    result = graphshard.verify(tmp_path / "other.onnx", sharded.model.path, inputs=feed, threads=1)
    assert "'wide3' (of MatMul) on rank 2" in str(result)
