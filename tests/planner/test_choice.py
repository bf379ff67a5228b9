import re

import numpy as np
import pytest
from typer.testing import CliRunner

import graphshard
from graphshard import InputError, Mesh, choose_plan
from graphshard.cli import app
from graphshard.planner.memory import PROCESS_BYTES
from graphshard.planner.units import read_bytes
from graphshard.strategies.table import STRATEGIES, Strategy
from tests.harness import assert_same, run_stock

SMALL = 2, 128, 4, 2, 256, 512  # layers, width, heads, key heads, feed-forward, vocabulary
TIGHT = PROCESS_BYTES + 18 * 10**6  # for `wide_mlp` under tp=2, but not under dp=2
CHAIN = """g (float[batch, 256] x, float[256, 256] a, float[256, 256] b) => (float[batch, 256] y) {
    h = MatMul (x, a)  n = Softmax (h)  y = MatMul (n, b)
}"""


def cluster(tmp_path, text):
    (tmp_path / "cluster.toml").write_text(text)
    return tmp_path / "cluster.toml"


def slow(tmp_path):
    return cluster(tmp_path, "[within_host]\nlatency = 1e-3")


def fullest(path, **dims):
    ranks = graphshard.explain(path, dims=dims).ranks
    return max(rank.weight_bytes + rank.activation_bytes for rank in ranks)


def test_one_row_splits_the_weights_and_many_the_batch(mlp, tmp_path):
    quick = cluster(tmp_path, "[within_host]\nlatency = 1e-6")
    assert choose_plan(mlp, ranks=2, dims={"batch": 1}, cluster=quick).mesh == Mesh("tp=2")
    assert choose_plan(mlp, ranks=2, dims={"batch": 4096}, cluster=quick).mesh == Mesh("dp=2")


def test_the_prediction_is_the_stated_formula(mlp, tmp_path):
    machine = "[rank]\nflops = 1e6\nmemory_bandwidth = 1e3\nnode_latency = 7\n"
    file = cluster(tmp_path, machine + "[within_host]\nlatency = 5\nbandwidth = 2")
    (only,) = choose_plan(mlp, mesh="tp=2", dims={"batch": 1}, cluster=file).candidates
    numbers = 2 * 256 * 512
    traffic = 4 * (numbers + 2 * 256 + 4 * 512)
    assert only.computing == pytest.approx(2 * numbers / 1e6 + traffic / 1e3 + 3 * 7)
    assert only.communicating == pytest.approx(2 * 5 + 1024 / 2)


def test_throughput_gives_every_replica_a_row(mlp):
    choice = choose_plan(mlp, ranks=4, dims={"batch": 1}, objective=" Throughput")
    assert (choice.mesh, choice.candidates[0].batch) == (Mesh("dp=4"), 4)


def test_a_pipeline_waits_unless_rows_keep_coming(save):
    source, _ = save(CHAIN, "a b", batch=1)
    once, always = (
        choose_plan(source, mesh="pp=2", dims={"batch": 4096}, objective=aim).candidates[0]
        for aim in ("latency", "throughput")
    )
    assert once.waiting == pytest.approx(once.computing / 8, rel=0.3)  # of 8 micro-batches
    assert (always.waiting, always.computing) == (0, once.computing)


def test_memory_rules_out_the_fastest(wide_mlp, tmp_path):
    options = {"ranks": 2, "memory": TIGHT, "dims": {"batch": 128}, "cluster": slow(tmp_path)}
    result = graphshard.rewrite(wide_mlp, tmp_path / "out.onnx", **options)
    best, faster = result.candidates[:2]
    assert (faster.mesh, faster.verdict) == (Mesh("dp=2"), "does not fit")
    assert faster.seconds < best.seconds
    # Half of each weight, and half of the hidden layer before and after its activation.
    assert (best.weight_bytes, best.activation_bytes) == (4 * 2 * 256 * 4096, 4 * 2 * 128 * 4096)
    assert fullest(result.path, batch=128) == best.weight_bytes + best.activation_bytes
    assert best.memory <= TIGHT


def test_the_axis_that_sends_most_stays_within_a_host(save, tmp_path):
    text = """g (float[batch, 256] x, float[256, 64] up, float[64, 256] down) => (float[batch, 256] y) {
        h = MatMul (x, up)  z = MatMul (h, down)  y = Relu (z) }"""
    mlp, _ = save(text, "up down", batch=1)
    pairs = cluster(tmp_path, "ranks_per_host = 2")
    choice = choose_plan(
        mlp, ranks=4, cluster=pairs, shard=["x=dp,_", "up=colwise"], dims={"batch": 4096}
    )
    assert choice.mesh == Mesh("dp=2,tp=2")
    other = choose_plan(mlp, mesh="tp=2,dp=2", cluster=pairs, dims={"batch": 4096})
    assert other.candidates[0].communicating > 10 * choice.candidates[0].communicating


def test_what_would_fit_does(wide_mlp, tmp_path):
    out, plan, limit = tmp_path / "out.onnx", tmp_path / "plan.toml", PROCESS_BYTES + 10**7
    with pytest.raises(InputError, match=r"no plan for 2 ranks fits in .* \(assumed") as error:
        graphshard.rewrite(wide_mlp, out, ranks=2, memory=limit, save_plan=plan)
    assert list(tmp_path.iterdir()) == [wide_mlp]
    memory, ranks = re.search(r"--memory (\S+), or --ranks (\d+)", str(error.value)).groups()
    assert ranks == "3"
    assert limit < choose_plan(wide_mlp, ranks=2, memory=memory).peak > 0.99 * read_bytes(memory)
    assert choose_plan(wide_mlp, ranks=3, memory=limit).peak <= limit


def test_no_number_of_ranks_may_do(mlp):
    with pytest.raises(InputError, match="no more ranks were found"):
        choose_plan(mlp, ranks=2, memory=100)


@pytest.mark.parametrize("ranks", [1, 7])
def test_any_number_of_ranks_gives_the_right_answer(save, tmp_path, ranks):
    source, feed = save(CHAIN, "a b", batch=3)
    result = graphshard.rewrite(source, tmp_path / "out.onnx", ranks=ranks, inputs=feed)
    assert {each.mesh.size for each in result.candidates} == {ranks}
    plain = graphshard.unroll(result.path, tmp_path / "plain.onnx")
    assert_same(run_stock(plain, feed), run_stock(source, feed))


@pytest.mark.parametrize("batch", [0, 10**18])
def test_extreme_sizes(mlp, batch):
    assert choose_plan(mlp, ranks=4, dims={"batch": batch}, objective="throughput").mesh.size == 4


def test_a_strategy_that_raises_is_left_out(mlp, monkeypatch):
    def refuse(*arguments):
        raise InputError("no tokens")

    monkeypatch.setitem(STRATEGIES, "cp", Strategy("tokens", refuse))
    choice = choose_plan(mlp, ranks=2)
    assert {str(each.mesh) for each in choice.candidates} == {"dp=2", "tp=2", "pp=2"}
    assert choice.warnings == ["the planner left out cp: no tokens"]


def test_a_model_with_nothing_to_split(save):
    source, _ = save("g (float x) => (float y) { y = Relu (x) }")
    choice = choose_plan(source, ranks=4)
    assert choice.mesh == Mesh("dp=4")
    assert choice.warnings[0].startswith("fewer ranks are as fast")


def test_a_fixed_batch_counts_its_rows(save):
    source, _ = save("g (float[6, 4] x) => (float[6, 4] y) { y = Relu (x) }")
    assert choose_plan(source, ranks=4, objective="throughput").candidates[0].batch == 6


def test_no_output_is_gathered(mlp):
    assert choose_plan(mlp, mesh="dp=2", dims={"batch": 2}).candidates[0].communicating == 0


@pytest.mark.parametrize(
    ("options", "axes"),
    [
        ({"shard": ["up=colwise"]}, {"dp": 2, "tp": 2}),
        ({"shard": ["up=_,Model", "down=rowwise"]}, {"dp": 2, "model": 2}),
        ({"shard": ["x=a+b,_"]}, {"a": 2, "b": 2}),
        ({"shard": ["up=replicate"]}, {"dp": 4}),
        ({"mesh": "tp=2"}, {"dp": 2, "tp": 2}),
        ({"mesh": "tp=4"}, {"tp": 4}),
        ({"mesh": "row=2", "shard": ["up=row,col"]}, {"row": 2, "col": 2}),
    ],
)
def test_it_works_around_what_is_given(mlp, options, axes):
    assert dict(choose_plan(mlp, ranks=4, dims={"batch": 4096}, **options).mesh) == axes


def test_a_plan_file_needs_no_mesh(mlp, tmp_path):
    (tmp_path / "plan.toml").write_text("[stage]\ny = 1")
    choice = choose_plan(mlp, ranks=6, plan=tmp_path / "plan.toml")
    assert {each.mesh["pp"] for each in choice.candidates} == {2}


def test_a_mesh_that_cannot_serve_is_passed_over(save):
    text = "g (float[batch, 512] x, float[512, 8] w) => (float[batch, 8] y) { a = MatMul (x, w) y = my.Op (a) }"
    source, _ = save('<ir_version: 10, opset_import: ["" : 20, "my" : 1]>' + text, "w", batch=2)
    choice = choose_plan(source, ranks=2, strict=True, dims={"batch": 10**7})
    verdicts = {str(each.mesh): each.verdict for each in choice.candidates}
    assert "dp" not in choice.mesh
    assert verdicts["dp=2"].startswith("--strict allows no fallback")
    with pytest.raises(InputError, match="no mesh of 2 ranks serves; for dp=2: --strict"):
        choose_plan(source, mesh="dp=2", strict=True)


def test_the_choice_takes_the_given_inputs(save, tmp_path):
    text = """g (float[a, 64] x, float[b, 64] bias, float[64, 64] w) => (float[c, 64] y) {
        h = MatMul (x, w)  y = Add (h, bias) }"""
    source, feed = save(text, "w", a=10_000, b=1)
    choice = choose_plan(source, ranks=2, inputs=feed)
    out = graphshard.rewrite(source, tmp_path / "out.onnx", mesh=choice.mesh, inputs=feed).path
    plain = graphshard.unroll(out, tmp_path / "plain.onnx")
    assert_same(run_stock(plain, feed), run_stock(source, feed))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 0}, "--ranks is 0"),
        ({"ranks": 5000}, "from 1 to 4,096"),
        ({"ranks": 2.5}, "whole number"),
        ({"memory": "4GB"}, "--memory needs a number of ranks"),
        ({"ranks": 3, "mesh": "tp=2"}, "no multiple of the 2 ranks"),
        ({"ranks": 2, "objective": "speed"}, "latency or throughput"),
        ({"ranks": 2, "shard": ["upp=colwise"]}, "upp"),
        ({"ranks": 2, "cluster": "none.toml"}, "cannot read the cluster"),
        ({"ranks": 2, "save_plan": "out.onnx"}, "the same file as"),
        ({"ranks": 2, "save_plan": "in.onnx"}, "the same file"),
    ],
)
def test_bad_requests(mlp, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        graphshard.rewrite(mlp, "out.onnx", **options)
    assert list(tmp_path.iterdir()) == [mlp]


def test_a_saved_plan_gives_the_same_model(decoder, tmp_path):
    source, plan = decoder(*SMALL), tmp_path / "plan.toml"
    options = {"mesh": "pp=2,cp=2", "shard": ["w[ug]*=colwise"], "cp_attention": "all-to-all"}
    first = graphshard.rewrite(
        source, tmp_path / "a.onnx", ranks=8, dims={"seq": 4096}, save_plan=plan, **options
    )
    second = graphshard.rewrite(source, first.path, plan=plan)
    assert (second.manifest.digest, second.sizes) == (first.manifest.digest, {"seq": 4096})


def test_annotate_stores_the_choice(mlp, tmp_path):
    stored = graphshard.annotate(mlp, tmp_path / "a.onnx", ranks=2, dims={"batch": 1})
    assert graphshard.rewrite(stored.path, tmp_path / "b.onnx").manifest.mesh == Mesh("tp=2")
    again = graphshard.rewrite(stored.path, tmp_path / "b.onnx", ranks=1)
    assert "annotations are not followed" in again.warnings[0]


def test_the_command_shows_why(wide_mlp, tmp_path):
    mlp = wide_mlp
    np.savez(tmp_path / "in.npz", x=np.zeros((128, 256), "f"))
    flags = ["--ranks", "2", "--memory", f"{TIGHT / 1e6} mb", "--inputs", tmp_path / "in.npz"]
    flags += ["--cluster", slow(tmp_path)]
    shown = (
        CliRunner()
        .invoke(app, list(map(str, ["rewrite", mlp, tmp_path / "out.onnx", *flags])))
        .stdout
    )
    assert re.search(
        r"(?m)^\* +tp=2 .* 8.39MB .* chosen\n.* dp=2 .* 16.8MB .* does not fit$", shown
    )
    assert "batch=16 (assumed)" in CliRunner().invoke(app, ["plan", str(mlp), "--ranks=2"]).stdout
