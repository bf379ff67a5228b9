from collections import Counter

import numpy as np
import pytest

from tests.harness import assert_same, check, make_model, run_stock, shard

CUBE = "depth=2,row=2,col=2"
SIZES = [{"b": 8, "s": 3}, {"b": 5, "s": 2}, {"b": 1, "s": 1}]

BLOCK = """
g (float[b,s,16] x, float[16] gain, float[16,48] wqkv, float[16,16] wo, float[16,64] up,
   float[64] bias, float[64,16] down) => (float[?,?,?] y)
<int64[4] by_head = {0, 0, 4, 4}, int64[3] flat = {0, 0, 16}, float small = {0.02}> {
    normal = LayerNormalization(x, gain)
    qkv = MatMul(normal, wqkv)
    q, k, v = Split <axis = 2, num_outputs = 3> (qkv)
    q4 = Reshape(q, by_head) k4 = Reshape(k, by_head) v4 = Reshape(v, by_head)
    qt = Transpose <perm = [0,2,1,3]> (q4)
    kt = Transpose <perm = [0,2,3,1]> (k4)
    vt = Transpose <perm = [0,2,1,3]> (v4)
    scores = MatMul(qt, kt) scaled = Mul(scores, small) p = Softmax(scaled) o = MatMul(p, vt)
    ot = Transpose <perm = [0,2,1,3]> (o) merged = Reshape(ot, flat)
    mixed = MatMul(merged, wo) stream = Add(x, mixed)
    wide = MatMul(stream, up) shifted = Add(wide, bias) active = Relu(shifted)
    narrow = MatMul(active, down) y = Add(stream, narrow)
}"""
BLOCK_WEIGHTS = "gain wqkv wo up bias down"


def stored(sharded):
    return {weight.name: weight.spec for weight in sharded.model.manifest.weights}


@pytest.mark.parametrize(
    ("product", "shape", "local"),
    [("MatMul", "256,1024", (128, 512)), ("Gemm <transB = 1>", "1024,256", (512, 128))],
)
def test_a_lone_product(product, shape, local):
    text = f"g (float[16,256] x, float[{shape}] w) => (float[16,1024] y) {{ y = {product} (x, w) }}"
    sharded = check(text, CUBE, weights="w")
    (y,) = sharded.model.manifest.outputs
    gathered = [node.input[0] for node in sharded.nodes if node.op_type == "AllGather"]
    assert "[16:depth+row, 256:col]" in map(sharded.spec, gathered)
    for rank in range(8):
        assert stored(sharded)["w"].local_shape(rank) == local
        assert y.spec.local_shape(rank) == (4, 512)
    assert sharded.collectives == ["AllGather"] * 4  # x, w, and y along each dimension
    assert sharded.flop_share({}) == 1 / 8


@pytest.mark.parametrize(
    ("mesh", "batch", "ranks"),
    [("row=2,col=2", "row", 4), (CUBE, "depth+row", 8), ("dp=2,row=2,col=2", "dp+row", 8)],
)
def test_a_transformer_block(mesh, batch, ranks):
    sharded = check(BLOCK, mesh, weights=BLOCK_WEIGHTS, sizes=SIZES)
    assert not sharded.fallbacks
    assert sharded.spec("stream") == f"[b:{batch}, s, 16:col]"
    assert sharded.spec("active") == f"[b:{batch}, s, 64:col]"
    assert sharded.spec("p") == f"[b:{batch}, 4:col, s, s]"
    assert str(stored(sharded)["wqkv"]) == "[16:row, (3)(16:col)]"
    assert str(stored(sharded)["down"]) == "[64:row, 16:col]"
    # Two for each product, and two for the output.
    assert Counter(sharded.collectives)["AllGather"] == 2 * 4 + 2
    assert set(sharded.collectives) == {"AllGather", "AllReduce"}
    assert sharded.flop_share(make_model(BLOCK, BLOCK_WEIGHTS, sizes=SIZES[0])[1]) == 1 / ranks


def test_sizes_that_do_not_divide():
    sharded = check(BLOCK, "row=3,col=3", weights=BLOCK_WEIGHTS, sizes=SIZES[1])
    assert not sharded.fallbacks
    assert stored(sharded)["up"].local_shape(0) == (6, 22)


def test_a_table_is_looked_up_where_it_lies():
    text = """g (int64[b,s] ids, float[101,8] table) => (float[?,?,?] y)
        { found = Gather(table, ids) y = Tanh(found) }"""
    feed = {"ids": np.arange(-50, 100, 10).reshape(5, 3)}
    sharded = check(text, CUBE, weights="table", feed=feed)
    assert str(stored(sharded)["table"]) == "[101:row, 8:col]"
    assert sharded.collectives == ["ReduceScatter", "AllGather", "AllGather"]


def test_a_tied_table_is_stored_once():
    text = """g (int64[b,s] ids, float[100,8] table) => (float[?,?,?] y) {
        found = Gather(table, ids) h = Tanh(found) flipped = Transpose(table) y = MatMul(h, flipped)
    }"""
    feed = {"ids": np.arange(12).reshape(4, 3) * 9}
    sharded = check(text, "row=2,col=2", weights="table", feed=feed)
    assert {name: str(spec) for name, spec in stored(sharded).items()} == {
        "table": "[100:row, 8:col]"
    }
    assert sharded.flop_share(feed) == 1 / 4


def test_an_entry_outranks_the_strategy():
    text = "g (float[4,6] x, float[6,8] w) => (float[4,8] y) { y = MatMul(x, w) }"
    sharded = check(text, "row=2,col=2", "w=col,row", weights="w")
    assert str(stored(sharded)["w"]) == "[6:col, 8:row]"


@pytest.mark.full
@pytest.mark.parametrize(("mesh", "flops"), [("row=2,col=2", 0.3), (CUBE, 0.16)])
def test_minilm(corpus, mesh, flops):
    folder = corpus("minilm")
    sharded = shard(folder / "model.onnx", mesh)
    feeds = [dict(np.load(folder / name)) for name in ("inputs.npz", "inputs_odd.npz")]
    for feed in feeds:
        assert_same(sharded.run_unrolled(feed), run_stock(folder / "model.onnx", feed))
    assert not sharded.fallbacks
    assert sharded.weight_share() <= 0.3
    assert sharded.flop_share(feeds[0]) <= flops
