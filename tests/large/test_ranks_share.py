"""onnxruntime copies a constant for each node that reads it, which a rank must not let it do."""

import numpy as np

import graphshard
from tests.harness import assert_same, check, make_model, run_stock, shard
from tests.large.watched import Watched

SIDE = 1024


def test_a_weight_that_many_layers_read_is_held_once(watched):
    def resident(layers):
        nodes = " ".join(f"m{n} = MatMul (x{n}, w) x{n + 1} = Tanh (m{n})" for n in range(layers))
        text = f"g (float[n, {SIDE}] x0, float[{SIDE}, {SIDE}] w) => (float[n, {SIDE}] x{layers}) {{ {nodes} }}"
        weight = np.random.default_rng(0).standard_normal((SIDE, SIDE)) / 40
        model, feed = make_model(text, "w", {"w": weight}, {"n": 2})
        sharded = shard(model, "dp=1")
        with graphshard.Session(sharded.model.path, threads=1) as session:
            assert_same({f"x{layers}": session.run(None, feed)[0]}, run_stock(model, feed))
            return session._ranks.call(Watched.resident)

    assert resident(12) - resident(1) < 3 * 4 * SIDE * SIDE


def test_a_tied_table_is_not_transposed_for_its_look_up():
    text = """
    g (int64[b, s] ids, float[16, 301] head) => (float[b, s, 301] logits) {
        table = Transpose (head)
        x = Gather (table, ids)
        y = Tanh (x)
        logits = MatMul (y, head)
    }"""
    sharded = check(text, "tp=2", weights="head", feed={"ids": [[0, 300, -2], [151, 150, 7]]})
    assert sharded.collectives == ["AllReduce", "AllGather"]
    assert {node.op_type for node in sharded.nodes if "head" in node.input} == {"Gather", "MatMul"}


def test_each_session_draws_anew_and_its_ranks_agree():
    text = "g (float[4, 64] x) => (float[4, 64] y) { r = RandomUniform <shape = [64]> () y = Add (x, r) }"
    model, feed = make_model(text, feed={"x": np.zeros((4, 64))})
    sharded = shard(model, "a=2", "x=a,_")
    first, second = (graphshard.run(sharded.model.path, feed, threads=1)["y"] for _ in range(2))
    assert (first == first[0]).all()
    assert (first != second).any()
