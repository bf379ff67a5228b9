"""A gradient graph shards like the forward one: no fallback, and no activation is gathered."""

import numpy as np
import pytest

pytest.importorskip("torch")

from graphshard.format import ops
from tests.autodiff.gradients import with_gradients
from tests.harness import assert_same, make_model, run_stock, shard

TRANSFORMER = """g (int64[batch,seq] ids, int64[batch,seq] labels, float[30,16] table, float[16] gain,
    float[16,16] wq, float[16,8] wk, float[16,8] wv, float[16,16] wo, float[16,48] up,
    float[24,16] down) => (float y) {
    x = Gather (table, ids)  n = RMSNormalization (x, gain)
    q = MatMul (n, wq)  k = MatMul (n, wk)  v = MatMul (n, wv)
    a = Attention <q_num_heads = 4, kv_num_heads = 2, is_causal = 1> (q, k, v)
    o = MatMul (a, wo)  h = Add (x, o)  m = LayerNormalization (h, gain)
    both = MatMul (m, up)  gate, u = Split <axis = -1, num_outputs = 2> (both)
    g = Gelu (gate)  p = Mul (g, u)  d = MatMul (p, down)  e = Add (h, d)
    head = Transpose (table)  logits = MatMul (e, head)
    scores = Transpose <perm = [0, 2, 1]> (logits)
    y = SoftmaxCrossEntropyLoss <ignore_index = -100> (scores, labels)
}"""
CONVOLUTIONAL = """g (float[batch,3,h,w] x, float[8,3,3,3] first, float[8] gain, float[8] shift,
    float[4,8,3,3] second, float[4,2,1,1] grouped) => (float y) {
    c = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, first)
    n = InstanceNormalization (c, gain, shift)  r = Relu (n)
    p = MaxPool <kernel_shape = [2, 2]> (r)
    d = Conv <pads = [1, 1, 1, 1]> (p, second)  e = Conv <group = 2> (d, grouped)
    a = AveragePool <kernel_shape = [2, 2]> (e)  m = GlobalAveragePool (a)
    y = ReduceMean <keepdims = 0> (m)
}"""


def sharded_gradients(text, weights, feed, sizes, mesh, *entries):
    """The collectives other than those that give a gradient, and a rank's share of the flops."""
    weights = weights.split()
    model, feed = make_model(text, weights, feed, sizes, opset=23)
    for weight in model.graph.initializer:  # so that the softmaxes do not saturate
        weight.raw_data = (np.frombuffer(weight.raw_data, np.float32) / 4).tobytes()
    model = with_gradients(model, weights, mesh)
    sharded = shard(model, mesh, *entries)
    assert_same(sharded.run_unrolled(feed), run_stock(model, feed))
    assert sharded.fallbacks == []
    moves = [n for n in sharded.nodes if n.domain == ops.DOMAIN and ops.communicates(n)]
    inner = [n.op_type for n in moves if not any(name.startswith("d_") for name in n.output)]
    return inner, sharded.flop_share(feed)


def transformer(batch, mesh, *entries):
    ids = np.random.default_rng(0).integers(30, size=(batch, 6))
    feed = {"ids": ids, "labels": np.where(ids < 8, -100, ids[:, ::-1])}
    weights = "table gain wq wk wv wo up down"
    return sharded_gradients(TRANSFORMER, weights, feed, {}, mesh, *entries)


@pytest.mark.parametrize(("batch", "share"), [(5, 0.6), (1, 1)])
def test_a_transformer_by_batch(batch, share):
    inner, flops = transformer(batch, "dp=2")
    assert set(inner) == {"AllReduce"}  # of the loss's sum and count
    assert len(inner) <= 3
    assert flops == pytest.approx(share)


def test_a_transformer_by_heads_and_width():
    columns, rows = [f"{w}=_,m" for w in ("wq", "wk", "wv", "up")], ["wo=m,_", "down=m,_"]
    inner, flops = transformer(3, "m=2", *columns, *rows)
    assert inner == ["AllReduce"] * 4  # two forward and two backward
    assert flops < 0.65


@pytest.mark.parametrize(
    ("mesh", "entries", "reductions", "share"),
    [("dp=2", [], 1, 0.6), ("m=2", ["first=m,...", "second=_,m,..."], 1, 0.55)],
)
def test_a_convolutional_net(mesh, entries, reductions, share):
    weights, sizes = "first gain shift second grouped", {"batch": 5, "h": 9, "w": 8}
    inner, flops = sharded_gradients(CONVOLUTIONAL, weights, None, sizes, mesh, *entries)
    assert inner == ["AllReduce"] * reductions
    assert flops <= share + 1e-9
