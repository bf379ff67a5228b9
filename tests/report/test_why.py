import json
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

import graphshard
from graphshard import InputError
from graphshard.format.causes import KEY
from graphshard.format.digest import sign
from graphshard.report.text import why_text
from tests.harness import make_model, shard

MLP = """g (float[n, 8] x, float[8, 32] up, float[32, 8] down, float[8] gain) => (float[n, 8] y) {
    [first] wide = MatMul(x, up)
    [bend] active = Relu(wide)
    [second] narrow = MatMul(active, down)
    [squash] flat = Tanh(narrow)
    [scale] y = Mul(flat, gain)
    size = Shape(x)
}"""
ATTENTION = """g (float[b, 2, t, 4] q, float[b, 2, t, 4] k, float[b, 2, t, 4] v) => (float[b, 2, t, 4] y) {
    keys = Neg(k)
    [attend] mixed = Attention(q, keys, v)
    y = Neg(mixed)
}"""


def rewritten(text, mesh, *entries, weights="up down gain", opset=20, **options):
    model, _ = make_model(text, weights, sizes=dict.fromkeys("nbt", 4), opset=opset)
    sharded = shard(model, mesh, *entries, **options)
    sharded.model.path.with_name("in.onnx").unlink()
    return sharded


def ask(sharded, name):
    (account,) = graphshard.explain(sharded.model.path, why=name).why.values
    return account


def trail(sharded, name, axis):
    return [(s.value, s.state, s.why, s.node) for s in ask(sharded, name).steps[axis]]


@pytest.fixture(scope="module")
def mlp():
    return rewritten(MLP, "a=2,b=2,idle=2", "up=_,a", "x=b,_")


def test_a_split_leads_back_through_each_node_to_its_entry(mlp):
    assert trail(mlp, "down", "a") == [
        ("down", "split", "meets", "second"),
        ("active", "split", "made", "bend"),
        ("wide", "split", "made", "first"),
        ("up", "split", "entry", ""),
    ]
    assert ask(mlp, "down").steps["a"][-1].text == "the plan's entry up=_,a asks for it"
    assert "x=b,_" in ask(mlp, "active").steps["b"][-1].text


def test_a_split_also_spreads_backwards():
    assert trail(rewritten(MLP, "a=2", "active=_,a"), "up", "a") == [
        ("up", "split", "feeds", "first"),
        ("wide", "split", "feeds", "bend"),
        ("active", "split", "entry", ""),
    ]


def test_partial_and_whole(mlp):
    assert trail(mlp, "y", "a")[:4] == [
        ("y", "whole", "made", "scale"),
        ("flat", "whole", "reduced", "squash"),
        ("narrow", "partial", "summed", "second"),
        ("active", "split", "made", "bend"),
    ]
    narrow = ask(mlp, "narrow")
    assert narrow.spec == mlp.spec("narrow") == "[n:b, 8] partial sum over a"
    assert narrow.moves == ["becomes [n:b, 8] at Tanh 'squash': the node needs the finished sum"]
    assert ask(mlp, "y").moves == ["becomes [n, 8]: the model gives its outputs whole"]
    assert trail(mlp, "gain", "a") == [("gain", "whole", "default", "")]
    assert trail(mlp, "up", "b") == [("up", "whole", "entry", "")]


def test_a_gather_gives_the_reason_of_its_fallback():
    text = "g (float[n, 4, 4] x) => (float[n] y) { h = Neg(x) [det] y = Det(h) }"
    sharded = rewritten(text, "a=2", "x=_,a,_", weights="")
    (fallback,) = sharded.model.manifest.fallbacks
    assert [why for _, _, why, _ in trail(sharded, "y", "a")] == ["gathered", "made", "entry"]
    assert ask(sharded, "y").steps["a"][0].text.endswith(fallback.reason)
    assert ask(sharded, "h").moves == [f"becomes [n, 4, 4] at Det 'det': {fallback.reason}"]


def test_a_weight_whose_uses_disagree_says_so():
    text = """g (float[4, 4] p, float[4, 4] q, float[4, 4] w) => (float[4, 4] y, float[4, 4] z) {
        y = Add(p, w)
        [other] z = Add(q, w)
    }"""
    sharded = rewritten(text, "a=2", "p=a,_", "q=_,a", weights="w")
    assert trail(sharded, "w", "a") == [("w", "whole", "shared", "other")]


def test_an_exact_entry_is_named_and_not_the_glob_that_it_outranks():
    sharded = rewritten(MLP, "a=2", "u*=a,_", "up=_,a")
    assert "up=_,a" in ask(sharded, "wide").steps["a"][-1].text


@pytest.mark.parametrize(
    ("mesh", "name", "what"),
    [
        ("tp=2", "up", "tp splits the width"),
        ("dp=2", "active", "dp splits the batch"),
        ("fsdp=2", "up", "fsdp splits weights at rest"),
        ("row=2,col=2", "up", "row splits weights at rest"),
        ("row=2,col=2", "wide", "col splits the features"),
    ],
)
def test_a_strategy_says_what_it_splits(mesh, name, what):
    sharded = rewritten(MLP.replace("32", "512"), mesh)
    assert ask(sharded, name).steps[what.split()[0]][-1].text == f"the strategy of {what}"


@pytest.mark.parametrize("method", ["gather", "all-to-all", "ring"])
def test_attention_across_cp_is_put_down_to_the_strategy(method):
    sharded = rewritten(ATTENTION, "cp=2", weights="", opset=23, cp_attention=method)
    for account in graphshard.explain(sharded.model.path, why="*").why.values:
        assert account.steps["cp"][-1].why == "strategy", account
    assert bool(ask(sharded, "keys").moves) == (method != "ring")


def test_annotations_are_a_cause(tmp_path):
    onnx.save(make_model(MLP, "up down gain", sizes={"n": 4})[0], source := tmp_path / "in.onnx")
    graphshard.annotate(source, tmp_path / "noted.onnx", mesh="a=2", shard=["up=_,a"])
    assert trail(shard(tmp_path / "noted.onnx", None), "wide", "a")[-1][::2] == ("up", "annotation")


def test_a_pipeline_tells_the_stage():
    sharded = rewritten(MLP, "pp=2")
    assert ask(sharded, "narrow").about.endswith("on stage 1")
    assert not ask(sharded, "narrow").steps


def test_a_torch_parameter_is_found_however_it_is_stored():
    model, _ = make_model(MLP, "up down gain", sizes={"n": 4})
    model.graph.node[0].name, model.graph.node[1].name = "/mlp/café/MatMul", "/Relu"
    sharded = shard(model, "a=2", "mlp.café.weight=a,_")
    account = ask(sharded, " MLP.cafe\N{COMBINING ACUTE ACCENT}.weight")
    assert (account.value, account.spec) == ("up", "[8, 32:a]")
    assert "mlp.café.weight (transposed)" in account.about
    module = graphshard.explain(sharded.model.path, why="mlp.café").why
    assert [account.value for account in module.values] == ["up", "wide"]


def test_names_of_nodes_and_of_values_that_are_gone(mlp):
    assert ask(mlp, "bend").value == "active"
    answer = graphshard.explain(mlp.model.path, why="size").why
    assert (answer.values, answer.folded) == ([], ["size"])
    assert "size is no tensor" in why_text(answer)


@pytest.mark.parametrize(
    "case", sorted(Path(__file__).parents[1].glob("cases/*.onnxtxt")), ids=lambda path: path.stem
)
def test_every_split_of_the_hard_cases_leads_to_the_plan(case):
    text = case.read_text(encoding="utf-8")
    header = dict(re.findall(r"^# (\w+): *(.*)$", text, re.MULTILINE))
    feed, sizes = (json.loads(header.get(key, "{}")) for key in ("feed", "sizes"))
    model, _ = make_model(text, header.get("weights", ""), feed, sizes)
    sharded = shard(model, *shlex.split(header["plan"])[1::2])
    report = graphshard.explain(sharded.model.path, why="*")
    chains = [steps for account in report.why.values for steps in account.steps.values()]
    roots = {steps[-1].why for steps in chains if steps[0].state != "whole"}
    assert roots and roots <= {"entry", "strategy"}
    told = {account.value: account.spec for account in report.why.values}
    assert report.weights.items() <= told.items()


def test_a_long_chain_is_whole_in_json_and_folded_in_text():
    nodes = " ".join(f"v{at + 1} = Neg(v{at})" for at in range(1200))
    sharded = rewritten(f"g (float[4] v0) => (float[4] v1200) {{ {nodes} }}", "a=2", "v0=a")
    answer = graphshard.explain(sharded.model.path, why="v1200").why
    assert len(answer.to_dict()["values"][0]["steps"]["a"]) == 1201
    assert "1177 more steps" in why_text(answer)
    assert "entry v0=a" in why_text(answer)
    with pytest.raises(InputError, match="names 1,201 values"):
        graphshard.explain(sharded.model.path, why="v*")


@pytest.mark.parametrize(
    "damage", ["", "[]", '{"causes": [[5, 0, 0, 0, 0, 0]], "texts": ["made"]}']
)
def test_a_damaged_record_is_refused(mlp, damage, tmp_path):
    model = onnx.load(mlp.model.path)
    next(entry for entry in model.metadata_props if entry.key == KEY).value = damage
    del model.metadata_props[-1]
    (tmp_path / "out.onnx").write_bytes(sign(model, replace(mlp.model.manifest)))
    with pytest.raises(InputError, match="rewrite it"):
        graphshard.explain(tmp_path / "out.onnx", why="y")


def test_the_command(mlp):
    def run(*flags):
        command = sys.executable, "-m", "graphshard", "explain", mlp.model.path, *flags
        return subprocess.run(command, capture_output=True, text=True)

    assert "partial along a narrow partial MatMul 'second' reduces" in " ".join(
        run("--why", "narrow").stdout.split()
    )
    assert json.loads(run("--why", "up", "--json").stdout)["values"][0]["spec"] == "[8, 32:a]"
    unknown = run("--why", "activ")
    assert unknown.returncode == 2
    assert "near names are 'active'" in unknown.stderr
