import numpy as np
import pytest
import tokenizers

import graphshard
from tests.harness import assert_same, run_stock, shard
from tests.large.decoders import greedy
from tests.large.watched import Watched

pytestmark = pytest.mark.full
PROMPT = "The three largest cities of Europe are"


@pytest.mark.parametrize("name", ["distilgpt2_kv", "distilgpt2_merged"])
def test_a_cache_split_by_head(corpus, name, watched):
    source = corpus(name) / "model.onnx"
    sharded = shard(source, "tp=2", strict=True)
    assert sharded.weight_share() <= 0.56
    pasts = [each for each in sharded.model.manifest.inputs if "past" in each.name]
    assert {str(each.spec) for each in pasts} == {"[batch, 12:tp, past, 64]"}
    feeds = [dict(np.load(corpus(name) / file)) for file in ("inputs.npz", "inputs_odd.npz")]
    if "use_cache_branch" in feeds[0]:
        first = {n: array[:, :, :0] if "past" in n else array for n, array in feeds[0].items()}
        first["attention_mask"] = np.ones_like(first["input_ids"])
        feeds.append(first | {"use_cache_branch": np.array([False])})
        assert {feed["use_cache_branch"].item() for feed in feeds} == {False, True}
    with graphshard.Session(sharded.model.path, threads=1) as session:
        names = [output.name for output in session.get_outputs()]
        for feed in feeds:
            actual = dict(zip(names, session.run(None, feed), strict=True))
            assert_same(actual, run_stock(source, feed))
        tokens = graphshard.generate(session, [464, 1115, 4387], max_new_tokens=20).tokens
        assert (
            session._ranks.call(Watched.resident)
            < 0.56 * sharded.model.manifest.weight_bytes + 150e6
        )
    assert tokens == greedy(source, [464, 1115, 4387], 20, width=64)


@pytest.fixture(scope="module")
def fifty_tokens(corpus):
    tokenizer = tokenizers.Tokenizer.from_file(str(corpus("genai_fp32") / "tokenizer.json"))
    tokens = greedy(corpus("genai_fp32") / "model.onnx", tokenizer.encode(PROMPT).ids, 50, width=64)
    return tokens, tokenizer.decode(tokens)


@pytest.mark.parametrize("mesh", ["tp=2", "tp=3"])
def test_fifty_greedy_tokens_and_only_they_travel(corpus, mesh, fifty_tokens, traffic):
    folder, totals = corpus("genai_fp32"), []
    sharded = shard(folder / "model.onnx", mesh, strict=True)
    result = graphshard.generate(
        sharded.model.path,
        PROMPT,
        tokenizer=folder,
        max_new_tokens=50,
        eos=[],
        threads=1,
        on_text=lambda text: totals.append(sum(traffic)),
    )
    assert (result.tokens, result.text) == fifty_tokens
    assert totals[-1] - totals[0] < 46_080  # the bytes of one token's cache


def test_verify_needs_no_inputs(corpus):
    source = corpus("genai_int4") / "model.onnx"
    sharded = shard(source, "tp=2")
    assert graphshard.verify(source, sharded.model.path, threads=1)
