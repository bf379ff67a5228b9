import json
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import tokenizers

import graphshard
from graphshard.generation.vocabulary import Vocabulary
from tests.harness import make_model, run_stock, shard
from tests.large.decoders import FUSED, PLAIN, VOCABULARY, decoder, greedy

PROMPT = [5, 17, 200]
COMMIT = "0a1b" * 10
MODEL = decoder(FUSED)
EXPECTED = greedy(MODEL.SerializeToString(), PROMPT, 30)


@pytest.fixture(scope="module")
def session():
    sharded = shard(MODEL, "tp=2", strict=True)
    with graphshard.Session(sharded.model.path, threads=1) as session:
        yield session


@pytest.fixture
def folder(tmp_path):
    """A tokenizer with a token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.enable_truncation(2)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def test_greedy_tokens_are_onnxruntimes(session):
    assert len(set(EXPECTED)) > 10
    result = graphshard.generate(session, PROMPT, max_new_tokens=30)
    assert (result.tokens, result.ended) == (EXPECTED, False)


def test_without_a_cache():
    sharded = shard(decoder(PLAIN), "tp=2")
    results = graphshard.generate(sharded.model.path, [PROMPT, [9]], max_new_tokens=30, threads=1)
    assert [r.tokens for r in results] == [EXPECTED, greedy(MODEL.SerializeToString(), [9], 30)]


def test_only_tokens_travel(session, traffic):
    graphshard.generate(session, PROMPT, max_new_tokens=1)
    traffic.clear()
    graphshard.generate(session, PROMPT, max_new_tokens=400)
    # Half of the logits, which holds even on a machine so slow that each token takes a call.
    assert sum(traffic) < 400 * 2 * VOCABULARY


def test_sampling_follows_the_seed_and_the_models_odds(session):
    def draw(seed, count=1, **options):
        return graphshard.generate(
            session, PROMPT, max_new_tokens=count, seed=seed, **options
        ).tokens

    assert draw(1, 9, temperature=20) == draw(1, 9, temperature=20) != draw(2, 9, temperature=20)
    assert draw(1, 9, temperature=20, top_k=1) == EXPECTED[:9]
    logits = run_stock(decoder(PLAIN), {"input_ids": np.array([PROMPT])})["logits"][0, -1]
    second, first = np.argsort(logits)[-2:]
    one_in_five = float(logits[first] - logits[second]) / np.log(4)
    drawn = [draw(seed, temperature=one_in_five, top_k=2)[0] for seed in range(100)]
    assert set(drawn) == {first, second}
    assert 10 <= drawn.count(second) <= 30


@pytest.mark.parametrize("file", ["generation_config.json", "config.json", "genai_config.json"])
def test_ends_at_an_end_of_text_token(session, folder, file):
    entry = {"eos_token_id": [999, EXPECTED[4]]}
    (folder / file).write_text(json.dumps({"model": entry} if "genai" in file else entry))
    result = graphshard.generate(session, PROMPT, tokenizer=folder)
    assert (result.tokens, result.ended) == (EXPECTED[: EXPECTED.index(EXPECTED[4]) + 1], True)
    assert not graphshard.generate(
        session, PROMPT, tokenizer=folder, eos=[], max_new_tokens=9
    ).ended


def test_the_generation_config_is_followed_unless_turned_off(session, folder):
    def tokens(**options):
        return graphshard.generate(
            session, PROMPT, tokenizer=folder, max_new_tokens=5, **options
        ).tokens

    config = {"suppress_tokens": [EXPECTED[2]], "do_sample": True, "temperature": 50.0, "top_k": 1}
    (folder / "generation_config.json").write_text(json.dumps(config))
    assert tokens()[:2] == EXPECTED[:2] and EXPECTED[2] not in tokens()
    assert tokens(temperature=50) == tokens() != tokens(temperature=50, top_k=99)
    assert tokens(generation_config=False) == EXPECTED[:5]


def test_characters_stream_whole(folder):
    vocabulary = Vocabulary(folder / "tokenizer.json")
    prompt, tokens = (vocabulary.encode(text, chat=False) for text in ("né", " é🙂"))
    stream = vocabulary.text_after(prompt)
    assert [*map(stream.step, tokens), stream.finish()] == [" ", "", "é", "", "", "", "🙂", ""]


def test_the_chat_template_takes_the_prompt_as_text(folder):
    template = "{{ bos_token }}{{ messages[0].content }}{% if add_generation_prompt %}>{% endif %}"
    settings = {"chat_template": template, "bos_token": {"content": "<"}, "eos_token": "!"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    vocabulary = Vocabulary(folder)
    assert vocabulary.encode("{{ 1 }}", chat=True) == vocabulary.encode("<{{ 1 }}>", chat=False)
    assert vocabulary.end_tokens() == set(vocabulary.encode("!", chat=False))


def test_a_chat_and_a_list_of_chats(session, folder):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    hello = [{"role": "user", "content": "hi"}]
    longer = [*hello, {"role": "assistant", "content": "yes"}, *hello]
    ask = partial(graphshard.generate, session, tokenizer=folder, max_new_tokens=9)
    assert ask(messages=[hello, longer]) == ask(["user:hi;", "user:hi;assistant:yes;user:hi;"])
    assert ask("hi", system="be") == ask(messages=hello, system="be") == ask("system:be;user:hi;")


@pytest.mark.parametrize(
    ("stop", "pieces"),
    [
        (["c d"], ["a", "b", "", "", "c a", "b", "", "", ""]),
        (["é", "bc a"], ["a", "", "", "", ""]),
        (["d!"], [*"abc abc ", "", "d"]),
    ],
)
def test_what_may_begin_a_stop_text_is_held_back(folder, stop, pieces):
    vocabulary = Vocabulary(folder)
    stream = vocabulary.text_after([0], stop)
    found = [
        stream.step(t) for t in vocabulary.encode("abc abc d", chat=False) if not stream.stopped
    ]
    assert found + ([] if stream.stopped else [stream.finish()]) == pieces


def test_a_stop_text_ends_only_its_own_prompt(session, folder):
    seen = []
    ask = partial(graphshard.generate, session, ["one", "other"], tokenizer=folder, logprobs=0)
    whole, other = ask(max_new_tokens=40)
    stop = next(c for c in whole.text[5:] if c not in other.text)
    cut, same = ask(max_new_tokens=40, stop=stop, on_text=seen.append)
    assert (cut.text, cut.finish_reason, cut.ended) == (whole.text.split(stop)[0], "stop", False)
    assert len(cut.logprobs) == len(cut.tokens) < 40
    assert (same.text, same.finish_reason) == (other.text, "length")
    assert "".join(seen) == cut.text + same.text


def test_the_command_prints_what_follows_the_prompt(session, folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokens = greedy(MODEL.SerializeToString(), tokenizer.encode("Déjà [b]").ids, 20)
    repository = folder / "hub" / "models--some--bytes"
    (repository / "snapshots" / COMMIT).mkdir(parents=True)
    (repository / "snapshots" / COMMIT / "tokenizer.json").symlink_to(folder / "tokenizer.json")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder / "hub")}
    flags = ["--prompt", "Déjà [b]", "--tokenizer", "some/bytes", "--max-new-tokens", "20"]
    command = [sys.executable, "-m", "graphshard", "generate", session.path, *flags]
    done = subprocess.run(command, capture_output=True, timeout=120, env=offline)
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.decode() == tokenizer.decode(tokens) + "\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": "\udcff"}, "cannot encode the prompt"),
        ({"prompt": [[[1, 2]]]}, "as a list of token ids"),
        ({"prompt": [VOCABULARY]}, "token id 256, which is out of range"),
        ({"tokenizer": None}, "needs a tokenizer"),
        ({"tokenizer": "/no/such/folder"}, "cannot load the tokenizer /no/such/folder: no such"),
        ({"tokenizer": __file__}, "cannot load the tokenizer"),
        ({"chat": True}, "no chat template"),
        ({"temperature": float("nan")}, "--temperature is nan"),
        ({"top_k": 5}, "with a --temperature"),
        ({"top_p": 0.5}, "--top-p is for sampling"),
        ({"min_p": 2, "temperature": 1}, "--min-p is 2"),
        ({"repetition_penalty": 0}, "--repetition-penalty is 0"),
        ({"max_new_tokens": -1}, "--max-new-tokens is -1"),
        ({"max_tokens": 5}, "no keyword 'max_tokens': did you mean 'max_new_tokens'"),
        ({"messages": [{"role": "user"}]}, "either a prompt or messages"),
        ({"prompt": None, "messages": "hi"}, "give messages as a list"),
        ({"stop": [""]}, "--stop takes texts"),
        ({"logprobs": 1.5}, "logprobs is 1.5"),
        ({"max_batch": 0}, "--max-batch is 0"),
        ({"threads": 2}, "leave out threads"),
    ],
)
def test_bad_input(session, folder, options, message):
    with pytest.raises(graphshard.InputError, match=message):
        graphshard.generate(session, **{"prompt": "a", "tokenizer": folder} | options)


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ("", "float[b, s] hidden", "must be the `logits`"),
        (", float[b, 3] pixels", "float[b, s] logits", "feed 'pixels'"),
        (", float[b, p, 4] past_0", "float[b, s] logits", "goes with the input 'past_0'"),
        (
            ", float[b, p, w] past_0",
            "float[b, s] logits, float[b, p, w] present_0",
            "one of p, w with --dim",
        ),
    ],
)
def test_a_model_that_is_no_decoder(inputs, outputs, message):
    first = outputs.split(", float")[0].split()[-1]
    nodes = f"{first} = Cast <to = 1> (input_ids)" + " present_0 = Neg (past_0)" * (
        "present" in outputs
    )
    text = f"g (int64[b, s] input_ids{inputs}) => ({outputs}) {{ {nodes} }}"
    sharded = shard(make_model(text, sizes=dict.fromkeys("bspw", 2))[0], "dp=2")
    with pytest.raises(graphshard.InputError, match=message):
        graphshard.generate(sharded.model.path, PROMPT)


def test_verify_makes_up_a_cache_with_a_symbolic_head_size(tmp_path):
    (tmp_path / "in.onnx").write_bytes(MODEL.SerializeToString())
    sharded = shard(tmp_path / "in.onnx", "tp=2")
    assert graphshard.verify(tmp_path / "in.onnx", sharded.model.path, threads=1)
