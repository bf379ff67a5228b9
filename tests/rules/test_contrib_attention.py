import numpy as np
import pytest

from tests.harness import assert_same, check, make_model, run_stock, shard


def grouped(heads, kv_heads, packed=True, extra="", inputs=""):
    """A layer as onnxruntime's model builder writes it, with heads of 16."""
    q, kv = heads * 16, kv_heads * 16
    cache = f"float[batch, {kv_heads}, past, width]"
    weights = f"float[8, {q + 2 * kv}] w, float[{q + 2 * kv}] b"
    project = "product = MatMul(x, w) qkv = Add(product, b)"
    if not packed:
        weights = f"float[8, {q}] w, float[8, {kv}] wk, float[8, {kv}] wv"
        project = "q = MatMul(x, w) k = MatMul(x, wk) v = MatMul(x, wv)"
    return f"""g (float[batch, seq, 8] x, {cache} past_k, {cache} past_v, int32[batch] lengths,
            int32 total, {weights}, float[{q}, 8] out, float[12, 8] cos, float[12, 8] sin{inputs})
            => (float[batch, seq, 8] y, float[] present_k, float[] present_v) {{
        {project}
        heads, present_k, present_v = com.microsoft.GroupQueryAttention
            <num_heads = {heads}, kv_num_heads = {kv_heads}, do_rotary = 1>
            ({'qkv, "", ""' if packed else "q, k, v"}, past_k, past_v, lengths, total, cos, sin{extra})
        y = MatMul(heads, out)
    }}"""


def check_grouped(text, mesh, *entries, weights="w b wk wv out cos sin sink", **feed):
    """A prompt, a step, and a step in a buffer with room to spare."""
    sharded = None
    for seq, past, total in (4, 0, 4), (1, 4, 5), (1, 9, 5):
        sizes = {"batch": 3, "seq": seq, "past": past, "width": 16, "total": total}
        own = {name: array[:, :seq] for name, array in feed.items()}
        lengths = {"lengths": total - np.array([1, 2, 1]), "total": total}
        model, arrays = make_model(text, weights, own | lengths, sizes)
        if sharded is None:
            sharded, first = shard(model, mesh, *entries), model
        assert_same(sharded.run_unrolled(arrays), run_stock(first, arrays))
    return sharded


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("ranks", [2, 4])
def test_grouped_heads_and_their_cache_are_split(packed, ranks):
    sharded = check_grouped(grouped(6, 3, packed), f"tp={ranks}")
    assert sorted(sharded.collectives) == ["AllGather", "AllGather", "AllReduce"]
    assert sharded.model.manifest.outputs[1].spec.factors(1) == [(3, ("tp",))]
    assert not sharded.fallbacks
    assert sharded.weight_share() < (0.72 if ranks == 2 else 0.45)


@pytest.mark.parametrize("ranks", [2, 4])
def test_one_kv_head_splits_its_group(ranks):
    sharded = check_grouped(grouped(3, 1), f"tp={ranks}")
    assert sharded.spec("heads") == "[batch, seq, (3:tp)(16)]"
    assert (sharded.collectives.count("AllReduce"), sharded.fallbacks) == (1, [])


@pytest.mark.parametrize("mesh", ["dp=4", "dp=2,tp=3"])
def test_grouped_attention_on_an_empty_batch(mesh):
    sharded = check_grouped(grouped(4, 2), mesh)
    assert not sharded.fallbacks
    assert sharded.spec("heads").startswith("[batch:dp")


def test_sinks_follow_the_heads_and_positions_keep_the_batch():
    text = grouped(4, 2, extra=', ids, "", sink', inputs=", int64[batch, seq] ids, float[4] sink")
    sharded = check_grouped(text, "tp=2,x=2", "x=x,_,_", ids=np.arange(12).reshape(3, 4))
    assert sharded.spec("sink") == "[4:tp]"
    assert sharded.fallbacks == ["GroupQueryAttention"]


def test_a_name_reaches_the_parts_of_a_packed_weight():
    sharded = check_grouped(grouped(4, 2), "x=2", "w=colwise", "out=rowwise")
    assert sharded.spec("w/64:96") == "[8, 32:x]"
    assert sharded.collectives.count("AllReduce") == 1


MASKS = {
    "int32[batch] mask": np.array([5, 2, 3]),
    "int32[6] mask": np.array([5, 4, 3, 0, 1, 0]),
    "int32[batch, seq] mask": np.tri(3, 5, 2),
    "int32[batch, seq, seq] mask": np.tile(np.tri(5), (3, 1, 1)),
}
SIZES = {"batch": 3, "seq": 5, "keys": 4}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("mesh", ["tp=2", "dp=4", "dp=2,tp=4"])
def test_attention_with_its_projection_inside(mask, mesh):
    batch = 3 if "6" in mask else "batch"
    text = f"""g (float[{batch}, seq, 8] x, {mask}, float[8, 36] w, float[36] b, float[12, 8] out)
            => (float[] y) {{
        heads = com.microsoft.Attention<num_heads = 3, qkv_hidden_sizes = [12, 12, 12]>(x, w, b, mask)
        y = MatMul(heads, out)
    }}"""
    sharded = check(text, mesh, weights="w b out", feed={"mask": MASKS[mask]}, sizes=SIZES)
    assert sharded.collectives == ["AllReduce"] * ("tp" in mesh) + ["AllGather"] * ("dp" in mesh)


@pytest.mark.parametrize("more", ['"", past', '"", "", bias'])
def test_attention_with_a_past_or_a_bias(more):
    text = f"""g (float[batch, seq, 8] x, float[2, batch, 3, keys, 4] past, float[1, 3, seq, 5] bias,
            float[8, 36] w, float[36] b) => (float[] y, float[] present) {{
        y, present = com.microsoft.Attention<num_heads = 3, unidirectional = 1>(x, w, b, {more})
    }}"""
    sharded = check(text, "dp=2,tp=2", weights="w b", sizes=SIZES, strict=True)
    assert sharded.spec("w") == "[8, (3)(3:tp)(4)]"


@pytest.mark.parametrize("spec", ["x,_,_", "_,x,_", "_,_,x"])
@pytest.mark.parametrize("ranks", [2, 4])
def test_multi_head_attention(spec, ranks):
    text = """g (float[batch, seq, 12] q, float[batch, keys, 12] k, float[batch, keys, 12] v,
            float[36] b, int32[batch, keys] mask, float[batch, 3, seq, keys] bias) => (float[] y) {
        y = com.microsoft.MultiHeadAttention<num_heads = 3>(q, k, v, b, mask, bias)
    }"""
    feed = {"mask": np.tri(3, 4, 1)}
    sharded = check(text, f"x={ranks}", f"q={spec}", weights="b", feed=feed, sizes=SIZES)
    assert (sharded.collectives, sharded.fallbacks) == (["AllGather"], [])


@pytest.mark.parametrize(("spec", "fallbacks"), [("_,_,x", 0), ("_,x,_", 1)])
def test_causal_multi_head_attention_with_a_cache(spec, fallbacks):
    text = """g (float[batch, seq, 12] q, float[batch, seq, 12] k, float[batch, seq, 12] v,
            float[batch, 3, keys, 4] pk, float[batch, 3, keys, 4] pv)
            => (float[] y, float[] nk, float[] nv) {
        y, nk, nv = com.microsoft.MultiHeadAttention<num_heads = 3, unidirectional = 1>
            (q, k, v, "", "", "", pk, pv)
    }"""
    assert len(check(text, "x=4", f"q={spec}", sizes=SIZES).fallbacks) == fallbacks


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ("batch, seq, 24", "interleaved = 1"),
        ("batch, seq, 48", "num_heads = 3, rotary_embedding_dim = 8"),
        ("batch, 3, seq, 8", "interleaved = 0"),
    ],
)
@pytest.mark.parametrize("spec", ["x,...", "_,x,...", "_,_,x,..."])
def test_rotary_embedding(shape, attributes, spec):
    text = f"""g (float[{shape}] a, int64[batch, seq] ids, float[15, 4] cos, float[15, 4] sin)
        => (float[] y) {{ y = com.microsoft.RotaryEmbedding<{attributes}>(a, ids, cos, sin) }}"""
    feed = {"ids": np.arange(15).reshape(3, 5)}
    sharded = check(text, "x=4", f"a={spec}", weights="cos sin", feed=feed, sizes=SIZES)
    assert (sharded.collectives, sharded.fallbacks) == (["AllGather"], [])


@pytest.mark.parametrize(
    "scales", ["64", "4, 16", "1, 4, 16", "4, 1, 16", "1, 4, 1, 16", "1, 64", "2, 32"]
)
def test_the_scales_of_a_quantized_cache_follow_the_heads(scales):
    cache = "int8[2, 4, 3, 16]"
    text = f"""g (float[2, 1, 128] q, float[2, 1, 64] k, float[2, 1, 64] v, {cache} past_k, {cache} past_v,
            int32[2] lengths, int32 total, float[{scales}] ks, float[{scales}] vs)
            => (float[2, 1, 128] y, int8[] present_k, int8[] present_v) {{
        y, present_k, present_v = com.microsoft.GroupQueryAttention <num_heads = 8, kv_num_heads = 4,
            kv_cache_bit_width = 8, k_quant_type = "PER_CHANNEL", v_quant_type = "PER_CHANNEL">
            (q, k, v, past_k, past_v, lengths, total, "", "", "", "", "", ks, vs) }}"""
    random, shape = np.random.default_rng(0), [int(size) for size in scales.split(",")]
    feed = {name: random.integers(-99, 99, (2, 4, 3, 16)) for name in ("past_k", "past_v")}
    feed |= {name: random.uniform(0.01, 0.03, shape) for name in ("ks", "vs")}
    feed |= {"lengths": [3, 3], "total": 4}
    sharded = check(text, "x=3", "past_k=_,x,_,_", weights="ks vs total", feed=feed)
    assert bool(sharded.fallbacks) == (scales == "2, 32")


@pytest.mark.parametrize("mesh", ["dp=2", "tp=2"])
def test_the_lengths_of_padded_queries_follow_the_batch(mesh):
    text = grouped(4, 2, extra=', ""' * 7 + ", valid", inputs=", int32[batch] valid")
    feed = {"lengths": [6, 3, 4], "total": 8, "valid": [3, 1, 2]}
    sizes = {"batch": 3, "seq": 3, "past": 8, "width": 16}
    model, feed = make_model(text, "w b out cos sin", feed, sizes)
    sharded = shard(model, mesh)
    actual, expected = sharded.run_unrolled(feed), run_stock(model, feed)
    valid = np.arange(3) < feed["valid"][:, None]  # the other rows are unspecified
    assert_same({"y": actual["y"][valid]}, {"y": expected["y"][valid]})
    assert not sharded.fallbacks
    assert mesh[:2] in sharded.spec("heads")
