"""Many requests at once, on real ranks, against stock onnxruntime on each alone."""

import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import graphshard
from graphshard.generation.batcher import Batcher
from graphshard.generation.requests import Request
from graphshard.generation.sampling import Sampling
from tests.harness import make_model, run_stock, shard
from tests.large.decoders import FUSED, PASTS, PLAIN, PRESENTS, VOCABULARY, decoder, greedy

CONTEXT, POISON, FOREIGN = 320, 254, 255
# As an export has it: a cache that each step copies, a mask, and a table of positions.
EXPORTED = f"""
g (int64[b, s] input_ids, int64[b, total] attention_mask, int64[b, s] position_ids, float[b, 2, past, 16] "{PASTS[0]}", float[b, 2, past, 16] "{PASTS[1]}",
   float[{FOREIGN}, 32] table, float[{CONTEXT}, 32] places, float[32, 32] wq, float[32, 32] wk, float[32, 32] wv, float[32, 32] wo, float[32, {VOCABULARY}] head)
  => (float[b, s, {VOCABULARY}] logits, float[b, 2, total, 16] "{PRESENTS[0]}", float[b, 2, total, 16] "{PRESENTS[1]}")
<int64[2] middle = {{1, 2}}, int64[1] one = {{1}}> {{
    words = Gather (table, input_ids) place = Gather (places, position_ids) x = Add (words, place)
    q = MatMul (x, wq) k = MatMul (x, wk) v = MatMul (x, wv)
    flags = Cast <to = 9> (attention_mask) row = Unsqueeze (flags, middle)
    count = Shape <start = 1> (input_ids) rows = Concat <axis = 0> (count, one) mask = Expand (row, rows)
    a, "{PRESENTS[0]}", "{PRESENTS[1]}" = Attention <q_num_heads = 2, kv_num_heads = 2, is_causal = 1> (q, k, v, mask, "{PASTS[0]}", "{PASTS[1]}")
    o = MatMul (a, wo) y = Add (x, o) logits = MatMul (y, head)
}}"""
RANDOM = np.random.default_rng(0)
PROMPTS = [RANDOM.integers(250, size=n).tolist() for n in (3, 7, 3, 290, 20, 1)]
PROMPTS += [[*PROMPTS[3][:270], 5], [*PROMPTS[1], 4, 4]]
COUNTS = [25, 4, 12, 6, 9, 1, 7, 15]


def exported():
    random = np.random.default_rng(2)
    weights = {name: random.standard_normal((32, 32)) / 4 for name in ("wq", "wk", "wv", "wo")}
    shapes = {"table": (FOREIGN, 32), "places": (CONTEXT, 32), "head": (32, VOCABULARY)}
    weights |= {name: random.standard_normal(shape) for name, shape in shapes.items()}
    weights["table"][POISON] = np.nan
    weights["head"][:, [POISON, FOREIGN]] = 0
    sizes = {"b": 1, "s": 1, "total": 1, "past": 0}
    return make_model(EXPORTED, " ".join(weights), weights, sizes, opset=23)[0]


MODELS = {"fused": decoder(FUSED), "exported": exported()}


def alone(kind, prompt, count):
    return greedy(MODELS[kind].SerializeToString(), prompt, count)


@pytest.fixture(scope="module")
def opened():
    sessions, folders = {}, []

    def open_once(kind, mesh="tp=2"):
        if (kind, mesh) not in sessions:
            folders.append(sharded := shard(MODELS[kind], mesh))
            sessions[kind, mesh] = graphshard.Session(sharded.model.path, threads=1)
        return sessions[kind, mesh]

    yield open_once
    for session in sessions.values():
        session.close()


def drain(batcher):
    updates = defaultdict(list)
    while batcher.busy:
        for update in batcher.step():
            updates[update.id].append(update)
    return updates


def joined(updates, field="tokens"):
    return [each for update in updates for each in getattr(update, field)]


@pytest.mark.parametrize(
    ("kind", "mesh"),
    [("fused", "tp=2"), ("exported", "tp=2"), ("fused", "dp=2,tp=2"), ("exported", "dp=2,pp=2")],
)
def test_each_request_comes_out_as_it_does_alone(opened, kind, mesh):
    batcher = Batcher(opened(kind, mesh), max_batch=3)
    requests = [
        Request(prompt, Sampling(count), logprobs=1 if count == 9 else None)
        for prompt, count in zip(PROMPTS, COUNTS, strict=True)
    ]
    ids = list(map(batcher.add, requests))
    updates = drain(batcher)
    for number, prompt, count in zip(ids, PROMPTS, COUNTS, strict=True):
        assert joined(updates[number]) == alone(kind, prompt, count)
        assert [u.finish_reason for u in updates[number] if u.finish_reason] == ["length"]
    assert [entry.top[0][0] for entry in joined(updates[4], "logprobs")] == joined(updates[4])


@pytest.mark.parametrize("kind", MODELS)
def test_requests_share_their_steps(opened, kind, monkeypatch):
    monkeypatch.setattr("graphshard.generation.batcher._MOST_STEPS", 1)
    batcher = Batcher(opened(kind))
    for prompt in *PROMPTS[:2], PROMPTS[5]:
        batcher.add(Request(prompt, Sampling(5)))
    assert [len(batcher.step()) for _ in range(7)] == [1, 1, 3, 3, 3, 3, 1]


@pytest.mark.parametrize("kind", MODELS)
def test_the_prefix_cache(opened, kind):
    batcher = Batcher(opened(kind), max_batch=2)

    def reused(prompt):
        number = batcher.add(Request(prompt, Sampling(6)))
        updates = drain(batcher)[number]
        assert joined(updates) == alone(kind, prompt, 6)
        return updates[0].cached_tokens

    first = PROMPTS[4]
    assert reused(first) == 0
    assert reused([*first[:5], 251, 251]) == 5
    assert reused([*first, *alone(kind, first, 6), 1, 2]) == 25
    assert reused(first) == 19


def test_a_seeded_sample_does_not_depend_on_its_neighbours(opened):
    def sample(prompts, **options):
        results = graphshard.generate(
            opened("fused"), prompts, max_new_tokens=20, temperature=15, top_p=0.9, **options
        )
        return [result.tokens for result in results]

    together = sample(PROMPTS[:3], seed=3)
    assert together == [sample([prompt], seed=3)[0] for prompt in PROMPTS[:3]]
    first, second = sample([PROMPTS[0]] * 2)
    assert first != second != sample([PROMPTS[0]])[0]


def test_log_probabilities_of_a_long_prompt_and_of_what_follows(opened):
    batcher, prompt = Batcher(opened("fused")), PROMPTS[3]
    batcher.add(Request(prompt, Sampling(1)))
    drain(batcher)  # a cached prefix has no logits
    sampling = Sampling(4, temperature=9, seed=0)
    number = batcher.add(Request(prompt, sampling, logprobs=3, score_prompt=True))
    only = batcher.add(Request(prompt[:9], Sampling(0), score_prompt=True))
    updates = drain(batcher)
    tokens = prompt + joined(updates[number])
    logits = run_stock(decoder(PLAIN), {"input_ids": np.array([tokens[:-1]])})["logits"][0]
    expected = logits - np.logaddexp.reduce(logits.astype(float), axis=1, keepdims=True)
    own = expected[range(len(expected)), tokens[1:]]
    found = updates[number][0].prompt_logprobs + joined(updates[number], "logprobs")
    np.testing.assert_allclose([entry.logprob for entry in found], own, atol=1e-3)
    top = np.array([entry.top for entry in found])
    np.testing.assert_array_equal(top[..., 0], np.argsort(-expected)[:, :3])
    np.testing.assert_allclose(top[..., 1], -np.sort(-expected)[:, :3], atol=1e-3)
    (update,) = updates[only]
    assert (update.tokens, update.finish_reason) == ([], "length")
    np.testing.assert_allclose([e.logprob for e in update.prompt_logprobs], own[:8], atol=1e-3)


def test_the_context_ends_with_length(opened):
    session, prompt = opened("exported"), PROMPTS[3]
    assert Batcher(session).context_length == CONTEXT
    result = graphshard.generate(session, prompt)
    assert result.tokens == alone("exported", prompt, CONTEXT - len(prompt))
    assert result.finish_reason == "length"
    assert graphshard.generate(session, prompt, max_context=295).tokens == result.tokens[:5]
    assert graphshard.generate(session, [1] * CONTEXT).tokens == []
    with pytest.raises(graphshard.InputError, match="321 tokens, but the context holds 320"):
        graphshard.generate(session, [1] * (CONTEXT + 1))


def test_bad_requests_fail_alone(opened):
    batcher = Batcher(opened("exported"))
    for bad in Request([VOCABULARY]), Request([1], Sampling(top_k=2.5)), Request([1], logprobs=-1):
        with pytest.raises(graphshard.InputError):
            batcher.add(bad)
    sampled = Request(PROMPTS[1], Sampling(200, temperature=3, top_k=99, seed=1))
    first = batcher.add(sampled)
    undisturbed = joined(drain(batcher)[first])
    good = batcher.add(sampled), batcher.add(Request(PROMPTS[0], Sampling(200)))
    early = [update for _ in range(2) for update in batcher.step()]
    nothing_left = Sampling(suppress_tokens=tuple(range(VOCABULARY)))
    bad = {
        batcher.add(Request([1, POISON])): "logits after 2 tokens are not finite",
        batcher.add(Request([1], nothing_left)): "leave no token",
        batcher.add(Request([1, 2, FOREIGN])): "cannot go on from 3 tokens",
    }
    updates = drain(batcher)
    for number, message in bad.items():
        assert message in str(updates[number][-1].error)
    texts = [joined([u for u in early if u.id == n] + updates[n]) for n in good]
    assert texts == [undisturbed, alone("exported", PROMPTS[0], 200)]


def test_a_cancelled_request_frees_its_place(opened):
    batcher = Batcher(opened("fused"), max_batch=1)
    endless, waiting, last = (batcher.add(Request([n], Sampling(10**6 // n**9))) for n in (1, 2, 4))
    assert [update.id for update in batcher.step()] == [endless]
    batcher.cancel(endless)
    batcher.cancel(waiting)
    assert {n: joined(u) for n, u in drain(batcher).items()} == {last: alone("fused", [4], 3)}


def test_a_batcher_goes_on_when_the_ranks_have_been_started_again(opened):
    batcher = Batcher(session := opened("fused"))
    number = batcher.add(Request(PROMPTS[0], Sampling(9)))
    first = batcher.step()
    session._ranks.close()
    assert joined(first + drain(batcher)[number]) == alone("fused", PROMPTS[0], 9)


def test_under_a_launcher_all_ranks_get_the_same_sample(opened, tmp_path):
    script = f"""
import os, graphshard
with graphshard.Session({str(opened("fused").path)!r}, threads=1) as session:
    found = graphshard.generate(session, {PROMPTS[:3]}, temperature=9, logprobs=1)
    found.append(graphshard.generate(session, {PROMPTS[0]}, max_new_tokens=9).tokens)
open(os.path.join({str(tmp_path)!r}, os.environ["PMI_RANK"]), "w").write(repr(found))
"""
    mpiexec = Path(sys.executable).with_name("mpiexec")
    subprocess.run([mpiexec, "-n", "2", sys.executable, "-c", script], check=True, timeout=120)
    first, second = ((tmp_path / rank).read_text() for rank in "01")
    assert first == second and first.endswith(f"{alone('fused', PROMPTS[0], 9)}]")
