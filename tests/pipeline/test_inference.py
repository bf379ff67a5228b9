"""Pipelines on real ranks, and when a batch is cut into micro-batches."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphshard
from graphshard import InputError
from graphshard.runtime.execute.streaming import Stream
from tests.harness import assert_same, make_model, run_stock, shard
from tests.pipeline.samples import blocks, plan_file, sent
from tests.runtime.samples import TRANSPORTS


def open_session(sharded, **options):
    return graphshard.Session(sharded.model.path, threads=1, timeout=60, **options)


def run(session, feed, names=None):
    names = names or [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feed), strict=True))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_every_kind_of_value_crosses(tmp_path, transport):
    types = ["bool", "int8", "uint16", "int64", "float16", "bfloat16", "double", "float8e4m3fn"]
    codes = [onnx.TensorProto.DataType.Value(name.upper()) for name in (*types, "string", "int4")]
    casts = "".join(f"a{c} = Cast<to = {c}>(h)  b{c} = Cast<to = 1>(a{c}) " for c in codes)
    text = f"""g (float[n, 3] x, int64[k] ids, float[5, 300] table)
        => (float[n, 3] y, float[k, 300] z, int64[2, ?] where, string[n, 3] words, seq(float) list) {{
        h = Abs(x)  {casts}  a_list = SequenceConstruct(h, x)  a_at = NonZero(h)
        a_rows = Gather(table, ids)  a_max = ReduceMax<keepdims = 0>(a_rows)
        y = Sum({", ".join(f"b{code}" for code in codes)})
        z = Add(a_rows, a_max)  where = Neg(a_at)  words = Identity(a8)
        list = SequenceInsert(a_list, y) }}"""
    feed = {"x": np.arange(9).reshape(3, 3) % 5, "ids": [1, 4]}
    model, feed = make_model(text, "table", feed, opset=23)
    table = {"a*": 0, "b*": 1} | dict.fromkeys(["y", "z", "where", "words", "list"], 2)
    sharded = shard(model, "pp=3", plan=plan_file(tmp_path, table))
    assert {f"a{code}" for code in codes} | {"a_list", "a_at", "a_max"} <= set(sent(sharded))
    with open_session(sharded, transport=transport) as session:
        large, empty = {"ids": np.arange(4000) % 5}, {"x": feed["x"][:0]}
        for each in feed, feed | large, feed | empty:
            assert_same(run(session, each), run_stock(model, each))
        with pytest.raises(InputError, match="out of range"):
            run(session, feed | {"ids": np.array([5])})
        assert_same(run(session, feed, ["where"]), {"where": run_stock(model, feed)["where"]})


@pytest.mark.full
def test_a_failure_on_the_last_stage_leaves_the_session_usable(tmp_path):
    text = """g (float[n, 300] x, int64[k] ids) => (float[k, 300] y) {
        h = Tanh(x)  y = Gather(h, ids) }"""
    model, feed = make_model(text, feed={"ids": [0, 2]}, sizes={"n": 2000})
    with open_session(shard(model, "pp=2")) as session:
        with pytest.raises(InputError, match=r"out of range.*rank 1"):
            run(session, feed | {"ids": np.array([2000])})
        assert_same(run(session, feed), run_stock(model, feed))


def test_micro_batches_give_the_whole_batchs_answer():
    model, _ = blocks()
    sharded = shard(model, "dp=2,pp=2")
    stream = Stream(sharded.model.manifest)
    assert [stream.count({"batch": rows}) for rows in (1, 101, 17001)] == [1, 3, 8]
    with open_session(sharded) as session:
        for rows in 1, 101, 17001:
            _, feed = blocks(rows=rows)
            assert_same(run(session, feed), run_stock(model, feed))


@pytest.mark.full
def test_under_a_launcher_every_rank_gets_the_outputs():
    model, feed = blocks(rows=17001)
    sharded = shard(model, "pp=2")
    folder = sharded.model.path.parent
    np.savez(folder / "in.npz", **feed)
    script = Path(__file__).with_name("joining.py")
    command = [sys.executable, "-m", "graphshard", "launch", "-n", "2", script, folder]
    subprocess.run(command, check=True, timeout=120)
    for rank in range(2):
        assert_same({"h4": np.load(folder / f"rank-{rank}.npy")}, run_stock(model, feed))


def test_handles_stay_on_their_stage_or_follow_their_input(tmp_path):
    text = """g (float[n, 4] first, float[n, 4] second, float[4, 4] w)
        => (float[n, 4] a, float[n, 4] b) { a = MatMul(first, w)  h = Tanh(a)  b = Add(h, second) }"""
    model, feed = make_model(text, "w", sizes={"n": 3})
    once = run_stock(model, feed)
    with open_session(shard(model, "pp=2,dp=2", plan=plan_file(tmp_path, {"h": 1}))) as session:
        kept = dict(zip("ab", session.run(None, feed, keep=["*"]), strict=True))
        assert kept["b"].shape == (3, 4)
        assert_same({name: handle.numpy() for name, handle in kept.items()}, once)
        for order in "ab", "ba":
            handles, arrays = ({n: at[o] for n, o in zip(feed, order)} for at in (kept, once))  # noqa: B905
            assert_same(run(session, handles), run_stock(model, arrays))


@pytest.mark.parametrize(
    ("body", "streams"),
    [
        ("y = Softmax(h)", True),
        ("s = Shape(h)  flat = Reshape(h, last)  r = Relu(flat)  y = Reshape(r, s)", True),
        ("s = Shape(h)  e = Expand(two, s)  y = Mul(h, e)", True),
        ("y = Transpose(h)", True),
        ("y = Softmax<axis = 0>(h)", False),
        ("m = ReduceMax(h)  y = Sub(h, m)", False),
        ("q, s, z = DynamicQuantizeLinear(h)  y = DequantizeLinear(q, s, z)", False),
        ("y = CumSum(h, zero)", False),
        ("y = Trilu(h)", False),
        ("t = Transpose(h)  y = MatMul(h, t)", False),
        ("s = Size(h)  f = Cast<to = 1>(s)  y = Div(h, f)", False),
        ("t = Transpose(h)  s = Shape(h)  y = Reshape(t, s)", False),
        ("t = Transpose(h)  a = Reshape(t, last)  b = Reshape(h, last)  y = Add(a, b)", False),
        ("y = Concat<axis = 0>(h, h)", False),
        ("y = Gather(h, zero)", False),
        ("noise = RandomNormal<shape = [4]>()  y = Add(h, noise)", False),
        ("y = Add(h, other)", False),
    ],
)
def test_a_batch_is_cut_only_where_its_rows_never_meet(body, streams):
    text = f"""g (float[n, 4] x, float[m, 4] other, float[4, 4] w) => (float[?, ?] y)
        <int64[1] last = {{-1}}, int64 zero = {{0}}, float two = {{2}}> {{ h = MatMul(x, w) {body} }}"""
    model, _ = make_model(text, "w", sizes={"n": 3, "m": 3})
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert shard(model, "pp=2").model.manifest.batch == ("n" if streams else None)


@pytest.mark.full
@pytest.mark.parametrize(("mesh", "share"), [("pp=2", 0.65), ("pp=2,tp=2", 0.35)])
def test_bert(corpus, mesh, share):
    folder = corpus("bert")
    sharded = shard(folder / "model.onnx", mesh)
    assert sharded.weight_share() <= share
    assert sharded.model.manifest.batch
    with open_session(sharded) as session:
        for name in "inputs.npz", "inputs_odd.npz":
            feed = dict(np.load(folder / name))
            assert_same(run(session, feed), run_stock(folder / "model.onnx", feed))
