from collections import Counter

import numpy as np
import onnx
import pytest

import graphshard
from graphshard.format import ops
from tests.harness import assert_same, check, make_model, run_stock, shard

METHODS = ("gather", "all-to-all", "ring")
LOWEST = np.finfo(np.float32).min
# Over 3 ranks: even, uneven, and with empty blocks.
LENGTHS = [{"b": 2, "s": s, "t": 5} for s in (6, 7, 4, 1)]

# Every rank has the inputs whole, so attention to those would have nothing to exchange.
MADE_IN_SHARDS = "q = Neg(q0) k = Neg(k0) v = Neg(v0)"
PLAIN = "p = Softmax(scores)"
GUARD = "soft = Softmax(masked) nan = IsNaN(soft) p = Where(nan, zero, soft)"


def written(middle=PLAIN, inputs="", heads=3, keys="s", outputs="", dtype="float"):
    return f"""
    g ({dtype}[b,{heads},s,4] q0, {dtype}[b,{heads},{keys},4] k0, {dtype}[b,{heads},{keys},2] v0{inputs})
        => ({dtype}[?,?,?,?] y{outputs})
    <float zero = {{0}}, float two = {{2}}, float low = {{-1e9}}, float one = {{1}}> {{
        {MADE_IN_SHARDS}
        kt = Transpose <perm = [0,1,3,2]> (k)
        scores = MatMul(q, kt)
        {middle}
        attended = MatMul(p, v)
        y = Tanh(attended)
    }}"""


def fused(attributes="", inputs="", operands="", heads=3, kv=3, keys="s", dtype="float"):
    return f"""
    g ({dtype}[b,{heads},s,4] q0, {dtype}[b,{kv},{keys},4] k0, {dtype}[b,{kv},{keys},2] v0{inputs})
        => ({dtype}[?,?,?,?] y) {{
        {MADE_IN_SHARDS}
        attended = Attention {attributes} (q, k, v{operands})
        y = Tanh(attended)
    }}"""


def exchanges(method, ranks):
    """The collectives of one attention, and the last gather."""
    own = {"gather": {"AllGather": 2}, "all-to-all": {"AllToAll": 4}}
    return Counter(own.get(method, {"Permute": 2 * (ranks - 1)})) + Counter(["AllGather"])


def check_method(text, method, ranks=3, *entries, **options):
    options = {"sizes": LENGTHS, "opset": 24, **options}
    sharded = check(text, f"cp={ranks}", *entries, cp_attention=method, **options)
    assert Counter(sharded.collectives) == exchanges(method, ranks)
    assert not sharded.fallbacks
    assert not sharded.warnings
    return sharded


def awkward_mask(hidden):
    """Over 7 tokens in blocks of 3, 3 and 1: a hidden row, and rows with hidden blocks."""
    seen = np.random.default_rng(0).random((2, 1, 7, 7)) > 0.3
    seen[0, 0, 1] = seen[:, :, 2, :3] = seen[:, :, 4, 3:] = seen[1, 0, 6, :6] = False
    return seen if hidden is None else np.where(seen, 0.5, hidden)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("text", [written(), fused(), fused("<is_causal = 1>")])
def test_each_method_serves_any_length_with_its_share_of_the_work(text, method):
    sharded = check_method(text, method)
    assert sharded.spec("attended") == "[b, 3, s:cp, 2]"
    assert sharded.flop_share(make_model(text, sizes=LENGTHS[0])[1]) == pytest.approx(1 / 3)


@pytest.mark.parametrize("method", METHODS)
def test_scale_softcap_bias_and_masks_cost_no_collective(method):
    middle = """
        scaled = Div(scores, two) squashed = Tanh(scaled) capped = Mul(squashed, two)
        biased = Add(bias, capped)
        off = Sub(one, padding) penalty = Mul(off, low) padded = Add(biased, penalty)
        rowwise = Mul(padded, temperature) p = Softmax(rowwise)"""
    inputs = ", float[3,s,s] bias, float[b,1,1,s] padding, float[s,1] temperature"
    feed = {"padding": awkward_mask(None)[:, :, 2:3], "temperature": np.arange(1, 8)[:, None]}
    check_method(written(middle, inputs), method, sizes=LENGTHS[1], feed=feed)


@pytest.mark.parametrize("hidden", [-np.inf, LOWEST])
@pytest.mark.parametrize("softmax", [GUARD, "p = Softmax(masked)"])
def test_hidden_rows_and_blocks_are_as_in_the_written_graph(hidden, softmax):
    text = written(f"masked = Add(scores, mask) {softmax}", ", float[b,1,s,s] mask")
    check_method(text, "ring", sizes=LENGTHS[1], feed={"mask": awkward_mask(hidden)})


@pytest.mark.parametrize("method", METHODS)
def test_a_bool_mask_selects_written_scores(method):
    text = written(f"masked = Where(mask, scores, low) {GUARD}", ", bool[b,1,s,s] mask")
    check_method(text, method, sizes=LENGTHS[1], feed={"mask": awkward_mask(None)})


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_the_guard_also_hides_scores_that_are_not_finite(bad):
    mask = awkward_mask(-np.inf)
    mask[0, 0, 3, 4] = mask[1, 0, 0, 0] = bad
    text = written(f"masked = Add(scores, mask) {GUARD}", ", float[b,1,s,s] mask")
    check_method(text, "ring", sizes=LENGTHS[1], feed={"mask": mask})


@pytest.mark.parametrize("method", ["gather", "ring"])
@pytest.mark.parametrize("hidden", [None, -np.inf, LOWEST])
@pytest.mark.parametrize("opset", [23, 25])
@pytest.mark.parametrize("attributes", ["<softcap = 1.5, scale = 0.7>", "<is_causal = 1>"])
def test_hidden_rows_and_blocks_are_as_in_the_fused_op(method, hidden, opset, attributes):
    mask = f", {'float' if hidden else 'bool'}[b,1,s,s] mask"
    text = fused(attributes, mask, ", mask", heads=6)
    check_method(text, method, sizes=LENGTHS[1], feed={"mask": awkward_mask(hidden)}, opset=opset)


@pytest.mark.parametrize("method", ["gather", "ring"])
@pytest.mark.parametrize(("dtype", "hidden"), [("float16", -np.inf), ("double", np.finfo("d").min)])
def test_other_float_types(method, dtype, hidden):
    text = fused("<is_causal = 1>", f", {dtype}[b,1,s,s] mask", ", mask", dtype=dtype)
    check_method(text, method, sizes=LENGTHS[1], feed={"mask": awkward_mask(hidden)})


def test_a_ring_keeps_a_softmax_that_is_cast_to_float():
    middle = "wide = Cast <to = 1> (scores) soft = Softmax(wide) p = Cast <to = 10> (soft)"
    check_method(written(middle, dtype="float16"), "ring")


@pytest.mark.parametrize("method", METHODS)
def test_packed_heads_with_lengths_and_a_window(method):
    text = """
    g (float[b,s,24] q0, float[b,s,12] k0, float[b,s,6] v0, int64[b] n) => (float[?,?,?] y) {
        q = Neg(q0) k = Neg(k0) v = Neg(v0)
        attended = Attention <q_num_heads = 6, kv_num_heads = 3, left_window_size = 2,
            right_window_size = 1> (q, k, v, "", "", "", n)
        y = Tanh(attended)
    }"""
    check_method(text, method, sizes=LENGTHS[1], feed={"n": [7, 4]}, opset=25)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("make", [written, fused])
def test_cross_attention_to_unsplit_text_does_not_communicate(make, method):
    sharded = check(make(keys="t"), "cp=3", sizes=LENGTHS, opset=23, cp_attention=method)
    assert (sharded.collectives, sharded.warnings) == (["AllGather"], [])


@pytest.mark.parametrize("make", [written, fused])
def test_a_ring_takes_split_keys_of_another_length(make):
    sharded = check(
        make(keys="t"), "cp=3", "k=_,_,cp,_", "v=_,_,cp,_",
        sizes=LENGTHS, opset=23, cp_attention="ring",
    )  # fmt: skip
    assert Counter(sharded.collectives) == exchanges("ring", 3)


def test_a_ring_works_on_each_block_before_it_takes_the_next():
    sharded = check_method(written(), "ring", 4, sizes=LENGTHS[1])
    steps = [node.op_type for node in sharded.nodes if node.op_type in ("Permute", "ReduceMax")]
    assert steps == ["ReduceMax", *["Permute", "Permute", "ReduceMax"] * 3]


@pytest.mark.parametrize(("heads", "ranks", "share"), [(3, 2, 2 / 3), (2, 3, 1 / 2)])
def test_all_to_all_with_heads_that_do_not_divide(heads, ranks, share):
    for text in written(heads=heads), fused("<is_causal = 1>", heads=heads, kv=heads):
        sharded = check_method(text, "all-to-all", ranks)
        assert sharded.flop_share(make_model(text, sizes=LENGTHS[0])[1]) == pytest.approx(share)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("heads", "share"), [(4, 1 / 4), (5, 2 / 5)])
def test_heads_that_tp_has_split_already(method, heads, share):
    for text in written(heads=heads), fused(heads=heads, kv=heads):
        entries = [f"{name}=_,tp,cp,_" for name in "qkv"]
        options = {"sizes": LENGTHS[:2], "opset": 23, "cp_attention": method}
        sharded = check(text, "cp=2,tp=2", *entries, **options)
        assert Counter(sharded.collectives) == exchanges(method, 2) + Counter(["AllGather"])
        assert sharded.flop_share(make_model(text, sizes=LENGTHS[0])[1]) <= share


@pytest.mark.parametrize(
    ("text", "method", "why"),
    [
        (written(heads=1), "all-to-all", "head"),
        (written(outputs=", float[?,?,?,?] p"), "ring", "are outputs"),
        (written("soft = Softmax(scores) p = Mul(soft, soft)"), "ring", "go through Mul"),
        (
            written(
                "more = MatMul(v2, kt) both = Add(scores, more) p = Softmax(both)",
                ", float[b,3,s,4] v2",
            ),
            "ring",
            "several products",
        ),
        (written("p = Softmax <axis = 1> (scores)"), "ring", "not over the keys"),
    ],
)
def test_a_method_that_cannot_serve_gives_way_to_gather(text, method, why):
    sharded = check(text, "cp=2", sizes=LENGTHS, cp_attention=method)
    assert set(sharded.collectives) == {"AllGather"}
    (warning,) = sharded.warnings
    assert f"uses gather, not {method}" in warning
    assert why in warning


@pytest.mark.parametrize("method", METHODS)
def test_a_backward_pass_reads_the_probabilities(method):
    middle = """
        p = Softmax(scores)
        vt = Transpose <perm = [0,1,3,2]> (v) dp = MatMul(dy, vt) both = Mul(dp, p)
        last = Constant <value_ints = [-1]> () dot = ReduceSum(both, last)
        centred = Sub(dp, dot) ds = Mul(centred, p) dq = MatMul(ds, k)
        pt = Transpose <perm = [0,1,3,2]> (p) dv = MatMul(pt, dy)"""
    text = written(middle, ", float[b,3,s,2] dy", outputs=", float[?,?,?,?] dq, float[?,?,?,?] dv")
    sharded = check(text, "cp=3", sizes=LENGTHS[:3], cp_attention=method)
    split = "[b, 3:cp, s, s]" if method == "all-to-all" else "[b, 3, s:cp, s]"
    assert (sharded.spec("p"), sharded.spec("ds")) == (split, split)
    assert bool(sharded.warnings) == (method == "ring")


@pytest.mark.parametrize("method", METHODS)
def test_a_cache_is_no_fallback(method):
    text = """
    g (float[b,3,s,4] q, float[b,3,t,4] past_k, float[b,3,t,4] past_v)
        => (float[?,?,?,?] y, float[?,?,?,?] all_k, float[?,?,?,?] all_v) {
        k = Sin(q) v = Cos(q)
        y, all_k, all_v = Attention <is_causal = 1> (q, k, v, "", past_k, past_v)
    }"""
    sharded = check(text, "cp=3", sizes=LENGTHS, opset=23, cp_attention=method)
    assert not sharded.fallbacks
    assert ["keeps a cache" in warning for warning in sharded.warnings] == [True] * (
        method == "ring"
    )


def test_grouped_keys_are_gathered_before_they_are_repeated():
    text = """
    g (float[2,6,7,4] q, float[2,2,1,7,4] x) => (float[?,?,?,?] y)
    <int64[5] group = {1, 1, 3, 1, 1}, int64[4] by_head = {2, 6, 7, 4}> {
        once = Sin(x) repeated = Expand(once, group) k = Reshape(repeated, by_head)
        kt = Transpose <perm = [0,1,3,2]> (k)
        scores = MatMul(q, kt) p = Softmax(scores) y = MatMul(p, k)
    }"""
    sharded = check(text, "cp=2")
    gathers = [ops.metadata(n)[ops.CARRIES] for n in sharded.nodes if n.op_type == "AllGather"]
    assert gathers == ["once", "y"]


def test_a_ring_runs_on_real_ranks(tmp_path):
    model, feed = make_model(fused("<is_causal = 1>"), sizes=LENGTHS[2], opset=23)
    sharded = shard(model, "cp=3", cp_attention="ring", dump=tmp_path)
    onnx.checker.check_model(sharded.model.path)
    with graphshard.Session(sharded.model.path, threads=1) as session:
        assert_same({"y": session.run(None, feed)[0]}, run_stock(model, feed))


def test_a_model_without_attention_splits_its_sequence():
    text = "g (float[b,s,4] x, float[4,4] w) => (float[?,?,?] y) { h = MatMul(x, w) y = Tanh(h) }"
    sharded = check(text, "cp=3", weights="w", sizes=LENGTHS, cp_attention="ring")
    assert sharded.spec("h") == "[b, s:cp, 4]"
    assert sharded.warnings == ["--cp-attention ring has no effect: no attention was found"]


def test_streams_that_are_attended_together_are_each_split():
    text = """
    g (float[b,2,s,4] image, float[b,2,t,4] words, float[4,4] w) => (float[?,?,?,?] y) {
        left = MatMul(image, w) right = MatMul(words, w) x = Concat <axis = 2> (left, right)
        y = Attention(x, x, x)
    }"""
    sharded = check(text, "cp=2", weights="w", sizes=LENGTHS, opset=23)
    assert sharded.flop_share(make_model(text, "w", sizes={"b": 1, "s": 4, "t": 2})[1]) == 0.5


def check_real(folder, mesh, **options):
    """Returns the model sharded, and the busiest rank's share of the flops."""
    sharded = shard(folder / "model.onnx", mesh, **options)
    feeds = [dict(np.load(folder / name)) for name in ("inputs.npz", "inputs_odd.npz")]
    for feed in feeds:
        assert_same(sharded.run_unrolled(feed), run_stock(folder / "model.onnx", feed))
    assert not sharded.fallbacks
    assert not sharded.warnings
    return sharded, sharded.flop_share(feeds[0])


@pytest.mark.full
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["wan_t1d", "wan_t2d"])
def test_wan(corpus, name, method):
    sharded, share = check_real(corpus(name), "cp=2", cp_attention=method)
    assert share <= 0.65
    one = exchanges(method, 2)
    assert Counter(sharded.collectives) == one + one - Counter(["AllGather"])
    (timestep,) = (end for end in sharded.model.manifest.inputs if end.name == "timestep")
    assert [split.dim for split in timestep.spec.splits] == ([1] if name == "wan_t2d" else [])


@pytest.mark.full
@pytest.mark.parametrize("method", METHODS)
def test_wan_with_tp(corpus, method):
    assert check_real(corpus("wan_t2d"), "cp=2,tp=2", cp_attention=method)[1] <= 0.45


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "method"), [("distilgpt2", "gather"), ("distilgpt2_opset23", "ring")]
)
def test_distilgpt2(corpus, name, method):
    sharded, share = check_real(corpus(name), "cp=2", cp_attention=method)
    assert share <= 0.6
    assert len(sharded.collectives) == 2 * 6 + 1
