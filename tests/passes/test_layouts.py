"""The collectives that plans lead to, and each rank's share."""

import numpy as np
import onnx
import pytest

from graphshard import InputError
from tests.harness import check, make_model, shard

MLP = """g (float[n,8] a, float[8,32] up, float[32] bias, float[32,8] down) => (float[n,8] out) {
    wide = MatMul (a, up)
    shifted = Add (wide, bias)
    active = Relu (shifted)
    back = MatMul (active, down)
    out = Add (back, a)
}"""
WEIGHTS = "up bias down"


@pytest.mark.parametrize("entry", ["up=_,x", "down=x,_", "active=_,x", "bias=x"])
def test_one_entry_shards_the_whole_block(entry):
    sharded = check(MLP, "x=2", entry, weights=WEIGHTS, sizes={"n": 3})
    specs = [sharded.spec(name) for name in WEIGHTS.split()]
    assert specs == ["[8, 32:x]", "[32:x]", "[32:x, 8]"]
    assert sharded.collectives == ["AllReduce"]


def test_an_entry_outranks_the_strategy():
    sharded = check(MLP, "tp=2", "up=replicate", weights=WEIGHTS, sizes={"n": 3})
    assert (sharded.spec("up"), sharded.spec("down")) == (None, "[32:tp, 8]")


def test_a_partial_sum_that_is_wanted_split_is_reduce_scattered():
    sharded = check(MLP, "x=2", "up=_,x", "back=x,_", weights=WEIGHTS, sizes={"n": 5})
    assert sharded.collectives == ["ReduceScatter", "AllGather"]


def test_two_partial_sums_are_added_before_they_are_reduced():
    text = """g (float[3,8] a, float[8,4] v, float[8,4] w) => (float[3,4] out) {
        p = MatMul (a, v) q = MatMul (a, w) out = Sub (p, q) }"""
    assert check(text, "x=2", "a=_,x", weights="v w").collectives == ["AllReduce"]


@pytest.mark.parametrize(
    ("mesh", "before", "after", "expected"),
    [
        ("x=3", "x,_", "_,x", ["AllToAll"]),
        ("x=2,y=2", "x,y", "y,x", ["Permute"]),
        ("x=2,y=2", "x+y,_", "x,_", ["AllGather"]),
        ("x=2,y=2", "x,_", "x+y,_", []),
    ],
)
def test_reshard(mesh, before, after, expected):
    text = "g (float[n,7] a) => (float[n,7] out) { b = Neg (a) c = Abs (b) out = Neg (c) }"
    sizes = [{"n": 10}, {"n": 1}]
    sharded = check(text, mesh, f"a={before}", f"b={before}", f"c={after}", sizes=sizes)
    carrying_b = [
        node.op_type
        for node in sharded.nodes
        if node.op_type != "Scatter" and any(p.value in ("b", "c") for p in node.metadata_props)
    ]
    assert carrying_b == expected


def attention(heads, kv_heads, width=4):
    """Grouped-query attention with a padding mask, as exporters write it."""
    hidden, narrow = heads * width, kv_heads * width
    return f"""g (float[b,s,{hidden}] a, int64[b,s] mask, float[{hidden},{hidden}] wq,
        float[{hidden},{narrow}] wk, float[{hidden},{narrow}] wv, float[{hidden},{hidden}] wo)
        => (float[b,s,{hidden}] out)
    <int64[5] grouped = {{0, 0, {kv_heads}, -1, {width}}}, int64[3] merged = {{0, 0, -1}},
     int64[3] middle = {{1, 2, 3}}, float low = {{-10000}}, float zero = {{0}}> {{
        q = MatMul (a, wq) k = MatMul (a, wk) v = MatMul (a, wv)
        q5 = Reshape (q, grouped) k5 = Reshape (k, grouped) v5 = Reshape (v, grouped)
        qt = Transpose <perm = [0, 2, 3, 1, 4]> (q5)
        kt = Transpose <perm = [0, 2, 3, 4, 1]> (k5)
        vt = Transpose <perm = [0, 2, 3, 1, 4]> (v5)
        scores = MatMul (qt, kt)
        keep = Cast <to = 9> (mask) spread = Unsqueeze (keep, middle) bias = Where (spread, zero, low)
        masked = Add (scores, bias) shares = Softmax (masked) mixed = MatMul (shares, vt)
        by_token = Transpose <perm = [0, 3, 1, 2, 4]> (mixed)
        context = Reshape (by_token, merged) out = MatMul (context, wo)
    }}"""


@pytest.mark.parametrize(
    ("heads", "kv_heads", "mesh", "wq", "wk"),
    [
        (4, 4, "tp=2", "[16, 16:tp]", "[16, 16:tp]"),
        (3, 3, "tp=2", "[12, (3:tp)(4)]", "[12, (3:tp)(4)]"),
        (9, 3, "tp=4", "[36, (3:tp)(12)]", "[36, (3:tp)(4)]"),
        (4, 1, "tp=2", "[16, 16:tp]", None),
    ],
)
def test_tp_splits_whole_heads(heads, kv_heads, mesh, wq, wk):
    text = attention(heads, kv_heads)
    feed = {"mask": [[1, 1, 0], [1, 1, 1]]}
    sharded = check(text, mesh, weights="wq wk wv wo", feed=feed, sizes={"b": 2, "s": 3})
    assert (sharded.spec("wq"), sharded.spec("wk")) == (wq, wk)
    assert (sharded.collectives, sharded.fallbacks) == (["AllReduce"], [])


@pytest.mark.parametrize("batch", [1, 3, 4])
def test_dp_splits_the_batch_and_its_mask(batch):
    feed = {"mask": np.tri(batch, 3, dtype=np.int64)}
    sizes = {"b": batch, "s": 3}
    sharded = check(attention(4, 2), "dp=2", weights="wq wk wv wo", feed=feed, sizes=sizes)
    assert sharded.collectives == ["AllGather"]
    assert sharded.flop_share({"a": np.ones((4, 3, 16)), "mask": np.ones((4, 3))}) == 0.5


def test_a_tied_table_is_stored_once_and_split_by_vocabulary():
    text = """g (int64[2,3] ids, float[21,4] table) => (float[2,3,21] out) {
        e = Gather (table, ids) h = Tanh (e) head = Transpose (table) out = MatMul (h, head) }"""
    sharded = check(text, "tp=2", weights="table", feed={"ids": [[0, 20, 11], [10, -1, 5]]})
    assert sharded.spec("table") == "[21:tp, 4]"
    assert sharded.collectives == ["AllReduce", "AllGather"]
    assert "Transpose" not in {node.op_type for node in sharded.nodes}


UNKNOWN = """g (float[4,4] a) => (float[4,4] out) {
    h = Tanh (a) [odd] out = com.microsoft.Trilu (h) }"""


def test_an_op_without_a_rule_is_a_reported_fallback():
    (fallback,) = check(UNKNOWN, "x=2", "a=x,_").model.manifest.fallbacks
    assert (fallback.node, fallback.reason) == ("odd", "com.microsoft.Trilu has no rule")


def test_strict_refuses_a_fallback():
    with pytest.raises(InputError, match=r"--strict.*'odd'"):
        shard(make_model(UNKNOWN)[0], "x=2", "a=x,_", strict=True)


def test_an_axis_that_splits_nothing_is_a_warning():
    sharded = check(MLP, "x=2,y=2", "up=_,x", weights=WEIGHTS, sizes={"n": 3})
    assert sharded.warnings == ["mesh axis 'y' splits nothing in this model"]


def test_outputs_that_are_weights_constants_or_inputs():
    text = """g (float[3,4] a, float[3,4] w) => (float[3,4] w, float[3,4] sum, int64[2] c, float[3,4] a) {
        sum = Add (a, w) c = Constant <value_ints = [1, 2]> () }"""
    check(text, "x=2", "w=x,_", "a=_,x", weights="w")


@pytest.mark.parametrize("narrow", ["FLOAT8E4M3FN", "FLOAT8E5M2", "INT4", "UINT4"])
def test_the_narrowest_types_cross_a_reshard(narrow):
    text = f"""g (float[5,3] a) => (float[5,3] out) {{
        size = Abs (a) small = Cast <to = {onnx.TensorProto.DataType.Value(narrow)}> (size)
        same = Transpose (small) back = Transpose (same) out = Cast <to = 1> (back) }}"""
    sharded = check(text, "x=2", "a=x,_", "small=_,x", "size=x,_", opset=21)
    assert "AllToAll" in sharded.collectives


def test_a_window_that_every_rank_holds_already_is_not_exchanged():
    text = "g (float[1,2,7] a, float[2,2,1] w) => (float[1,2,7] out) { out = Conv (a, w) }"
    assert check(text, "x=2", "a=_,_,x", weights="w").collectives == ["AllGather"]


def test_expanding_to_an_empty_shard():
    text = """g (float[1] a) => (float[?,?] wide) <int64[2] shape = {2, 1}, int64[1] front = {0}> {
        t = Tanh (a) row = Unsqueeze (t, front) wide = Expand (row, shape) }"""
    assert check(text, "y=3", "wide=y,_").collectives == ["AllGather"]
