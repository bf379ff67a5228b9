import numpy as np
import pytest

from tests.harness import assert_same, check, make_model, run_stock, shard

# Over 3 ranks: uneven, and with empty shards.
SIZES = [{"b": 4, "s": 7, "t": 5, "p": 2, "all": 7}, {"b": 1, "s": 2, "t": 2, "p": 3, "all": 5}]
EVEN = {"b": 3, "s": 6, "t": 6, "p": 2, "all": 8}
QKV = "float[b,6,s,4] q, float[b,2,t,4] k, float[b,2,t,3] v"
PACKED = "float[b,s,24] q, float[b,t,8] k, float[b,t,6] v"
HEADS = "q_num_heads = 6, kv_num_heads = 2"


def attention(attributes="is_causal = 1", inputs=QKV, operands="", rank=4):
    return f"""g ({inputs}) => (float[{",".join("?" * rank)}] y)
        {{ y = Attention <{attributes}> (q, k, v{operands}) }}"""


def check_local(text, entry, gathers=1, **options):
    """Nothing but the outputs' gathers may communicate."""
    sharded = check(text, "x=3", entry, **{"sizes": SIZES, "opset": 24, **options})
    assert (sharded.collectives, sharded.fallbacks) == (["AllGather"] * gathers, [])
    return sharded


@pytest.mark.parametrize(
    ("text", "entry", "share"),
    [
        (attention(), "q=x,...", 1 / 3),
        (attention(), "q=_,x,...", 1 / 2),
        (attention(), "q=_,_,x,_", 1 / 3),
        (attention(f"{HEADS}, is_causal = 1", PACKED, rank=3), "q=_,x,_", 1 / 3),
        (attention(f"{HEADS}, softcap = 2.0", PACKED, rank=3), "q=_,_,x", 1 / 2),
    ],
)
def test_batch_heads_and_queries_split_freely(text, entry, share):
    sharded, feed = check_local(text, entry), make_model(text, sizes=EVEN)[1]
    assert sharded.flop_share(feed) == pytest.approx(share)
    assert str(sharded.model.manifest.flops) == "84*b*s*t"  # 2 * 6 heads * (4 + 3)


def test_one_head_of_keys_serves_split_query_heads():
    inputs = "float[b,s,16] q, float[b,t,4] k, float[b,t,4] v"
    check_local(attention("q_num_heads = 4, kv_num_heads = 1", inputs, rank=3), "q=_,_,x")


@pytest.mark.parametrize("mask", ["float[s,t]", "bool[6,s,t]", "float[b,1,s,t]", "bool[1,6,s,t]"])
def test_masks_follow_every_split(mask):
    text = attention(inputs=f"{QKV}, {mask} m", operands=", m")
    for entry in "q=x,...", "q=_,x,...", "q=_,_,x,_":
        check_local(text, entry, sizes=SIZES[0])


@pytest.mark.parametrize("mask", ["float[s,p]", "bool[b,1,1,p]"])
def test_a_short_mask_hides_the_other_keys(mask):
    text = attention(inputs=f"{QKV}, {mask} m", operands=", m")
    check_local(text, "q=_,_,x,_", sizes=SIZES[0], opset=25)


@pytest.mark.parametrize("entry", ["q=x,...", "q=_,_,x,_"])
def test_lengths_move_the_causal_frontier(entry):
    text = attention(inputs=f"{QKV}, int64[b] n", operands=', "", "", "", n')
    check_local(text, entry, sizes=SIZES[0], feed={"n": [5, 0, 2, 4]})


@pytest.mark.parametrize(("entry", "gathers"), [("q=x,...", 4), ("q=_,_,x", 4), ("q=_,x,_", 2)])
def test_a_rank_without_queries_still_has_the_cache(entry, gathers):
    text = f"""
    g ({PACKED}, float[s,all] m, float[b,2,p,4] past_k, float[b,2,p,3] past_v)
        => (float[?,?,?] y, float[?,?,?,?] all_k, float[?,?,?,?] all_v, float[?,?,?,?] scores) {{
        y, all_k, all_v, scores = Attention <{HEADS}, is_causal = 1, qk_matmul_output_mode = 3>
            (q, k, v, m, past_k, past_v)
    }}"""
    check_local(text, entry, gathers)
    # Each rank alone must be right, not only the first, whose replicated outputs are read.
    check(text, "x=3", entry, "all_k=_,_,_,x", "all_v=_,_,_,x", sizes=SIZES[1], opset=24)


def test_split_keys_exchange_statistics():
    text = attention(inputs=f"{QKV}, float[s,t] m", operands=", m")
    sizes = [{"b": 2, "s": 3, "t": t} for t in (40, 2)]
    sharded = check(text, "x=3", "k=_,_,x,_", "v=_,_,x,_", sizes=sizes, opset=23)
    assert (sharded.collectives, sharded.fallbacks) == (["AllReduce"] * 3, [])


@pytest.mark.parametrize(
    ("x", "attributes", "entries"),
    [
        ("b,2,s,4", "interleaved = 1", ["x=x,...", "x=_,x,...", "x=_,_,x,_"]),
        ("b,s,12", "num_heads = 2, rotary_embedding_dim = 4", ["x=x,...", "x=_,x,_", "x=_,_,x"]),
    ],
)
@pytest.mark.parametrize("table", ["b,s,2", "9,2"])
def test_rotary_embedding(x, attributes, entries, table):
    ids = table == "9,2"
    text = f"""
    g (float[{x}] x, float[{table}] cos, float[{table}] sin{", int64[b,s] ids" * ids})
        => (float[{x}] y) {{ y = RotaryEmbedding <{attributes}> (x, cos, sin{", ids" * ids}) }}"""
    feed = {"ids": np.arange(8).reshape(2, 4)[::-1]} if ids else {}
    for entry in entries:
        check_local(text, entry, sizes={"b": 2, "s": 4}, feed=feed)


@pytest.mark.full
def test_distilgpt2_with_fused_attention(corpus):
    folder = corpus("distilgpt2_opset23")
    feed = dict(np.load(folder / "inputs_odd.npz"))
    sharded = shard(folder / "model.onnx", "tp=2")
    assert len(sharded.collectives) <= 15
    assert sharded.weight_share() <= 0.55
    assert not sharded.fallbacks
    assert_same(sharded.run_unrolled(feed), run_stock(folder / "model.onnx", feed))

    one = {name: array[:1] for name, array in feed.items()}
    sharded = shard(folder / "model.onnx", "dp=2")
    assert sharded.collectives == ["AllGather"]
    assert_same(sharded.run_unrolled(one), run_stock(folder / "model.onnx", one))
