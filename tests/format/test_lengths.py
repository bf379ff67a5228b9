"""Models whose cached keys go stale at some length."""

import numpy as np
import onnx
import pytest

import graphshard
from graphshard.format.lengths import Lengths
from tests.harness import run_stock, shard
from tests.large.decoders import FUSED, PLAIN, decoder, greedy

PROMPT = [5, 9, 13, 2, 40, 7, 21, 33, 8, 11]
LAST = "top = ReduceMax <keepdims = 0> (position_ids)"
TOTAL = "shape = Shape (attention_mask) n = Gather (shape, one)"


@pytest.mark.parametrize(
    ("nodes", "lengths"),
    [
        (f"{LAST} n = Add (top, one) y = Greater (n, limit)", {4097}),
        (f"{LAST} y = GreaterOrEqual (top, limit)", {4097}),
        (f"{TOTAL} y = Less (limit, n)", {4097}),
        (f"{TOTAL} y = Less (n, limit)", {4096}),
        ("n = ReduceSum (attention_mask) y = LessOrEqual (n, limit)", {4097}),
        (
            "p = Shape <start = 2, end = 3> (past) s = Shape <start = 1> (position_ids) n = Add (p, s) c = Constant <value_int = 3> () y = Greater (n, c)",
            {4},
        ),
        ("y = Greater (position_ids, limit)", set()),
        ("s = Shape <start = 1> (position_ids) y = Greater (s, one)", set()),
    ],
)
def test_the_forms_of_a_switch(nodes, lengths):
    def feed(new):
        return {
            "position_ids": np.array([new]),
            "attention_mask": np.ones((1, new.stop)),
            "past": np.zeros((1, 2, new.start, 16)),
        }

    text = f"g () => (y) <int64 one = {{1}}, int64 limit = {{4096}}> {{ {nodes} }}"
    assert Lengths(onnx.parser.parse_graph(text), feed).switches() == lengths


def with_switch(text):
    """Keys change sign once the text has more than 8 tokens."""
    length = "n = Identity (length)" if text is FUSED else "n = Size (input_ids)"
    keys = "most = Constant <value_int = 8> () long = Greater (n, most) near = MatMul (x, wk) far = Neg (near) k = Where (long, far, near)"
    return decoder(text.replace("k = MatMul (x, wk)", f"{length} {keys}"))


def test_tokens_are_those_of_a_run_without_a_cache():
    cached, plain = with_switch(FUSED), with_switch(PLAIN)
    sharded = shard(cached, "tp=2")
    prompts = [PROMPT[:length] for length in (3, 7, 8, 9)]
    results = graphshard.generate(sharded.model.path, prompts, max_new_tokens=12, threads=1)
    for prompt, result in zip(prompts, results, strict=True):
        tokens = list(prompt)
        for _ in range(12):
            logits = run_stock(plain, {"input_ids": np.array([tokens])})["logits"]
            tokens.append(int(logits[0, -1].argmax()))
        assert result.tokens == tokens[len(prompt) :]
        stale = greedy(cached.SerializeToString(), prompt, 12)
        assert (stale == result.tokens) == (len(prompt) > 8)
