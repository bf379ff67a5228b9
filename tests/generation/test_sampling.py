"""From generation_config.json to tokens, against transformers."""

import numpy as np
import pytest

from graphshard.errors import InputError
from graphshard.generation.config import GenerationConfig
from graphshard.generation.sampling import Sampler, Sampling, probabilities

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZE, COUNT = 12, 16
PROMPTS = [3], [5, 1, 5, 7, 1], [4, 4]


def settings(entries, file="generation_config.json", **given):
    config = GenerationConfig(lambda name: entries if name == file else {})
    return config.fill({"eos_token_id": config.end_tokens(), "max_new_tokens": COUNT} | given)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=SIZE, n_embd=8, n_layer=1, n_head=1, initializer_range=0.4, eos_token_id=None
    )
    return transformers.GPT2LMHeadModel(config).eval()


def run(model, prompt, **entries):
    ids = torch.tensor([prompt])
    wanted = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=COUNT, **wanted, **entries
    )


@pytest.mark.parametrize(
    "entries",
    [
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.6},
        *({"no_repeat_ngram_size": size} for size in (2, 3)),
        {"no_repeat_ngram_size": 1, "eos_token_id": [0, 2]},
        {"suppress_tokens": [1, 4, 99], "begin_suppress_tokens": [0, 2, 3]},
        {"bad_words_ids": [[2], [6], [3, 8], [7, 1, 0], [4, 4, 4]], "eos_token_id": 2},
        {"sequence_bias": [[[1], 9.0], [[1], 2.0], [[1, 1], -4.0]], "repetition_penalty": 1.3},
        {"min_length": 7, "eos_token_id": list(range(9))},
        {"min_length": 12, "min_new_tokens": 3, "eos_token_id": list(range(9))},
        {"min_length": 12, "min_new_tokens": 0, "eos_token_id": list(range(9))},
        {"forced_bos_token_id": 9, "forced_eos_token_id": [8, 6], "begin_suppress_tokens": [9, 1]},
        {"exponential_decay_length_penalty": [2, 1.4], "eos_token_id": 0, "min_new_tokens": 5},
        {"remove_invalid_values": True, "bad_words_ids": [[1]], "suppress_tokens": [2]},
    ],
    ids=" ".join,
)
def test_greedy_scores_and_tokens(model, entries):
    for prompt in PROMPTS:
        expected, sampler = run(model, prompt, **entries), Sampler(settings(entries), prompt)
        for logits, scores in zip(expected.logits, expected.scores, strict=True):
            assert not sampler.finished
            np.testing.assert_allclose(sampler.scores(logits[0].numpy()), scores[0], rtol=1e-6)
            sampler.append(sampler.pick(logits[0].numpy()))
        assert sampler.finished and sampler.tokens == expected.sequences[0].tolist()


@pytest.mark.parametrize(
    "entries",
    [
        {"top_k": 0},
        {"top_k": 3},
        {"top_p": 0.0},
        {"top_p": 0.7},
        {"min_p": 0.3},
        {"top_k": 7, "top_p": 0.9, "min_p": 0.2},
    ],
    ids=str,
)
def test_the_odds_of_sampling(model, entries):
    expected = run(model, PROMPTS[1], do_sample=True, temperature=1.5, **entries)
    for logits, scores in zip(expected.logits, expected.scores, strict=True):
        found = probabilities(logits[0].numpy(), settings(entries, temperature=1.5))
        np.testing.assert_allclose(found, scores[0].softmax(0), rtol=1e-5)


# Flags replace the first line. The rest change no token, or only with a setting that is refused.
WITHOUT_EFFECT = """
    do_sample temperature max_length max_new_tokens
    early_stopping length_penalty num_beam_groups diversity_penalty low_memory renormalize_logits
    use_cache cache_config max_cache_len prefill_chunk_size compile_config disable_compile
    continuous_batching_config pad_token_id bos_token_id decoder_start_token_id
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule speculation_type
    assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size
    assistant_early_exit assistant_lookbehind target_lookbehind
    transformers_version _from_model_config
"""


def test_every_setting_of_transformers_is_followed_or_refused_by_name():
    for name in transformers.GenerationConfig().to_dict().keys() - set(WITHOUT_EFFECT.split()):
        value = "quantized" if name == "cache_implementation" else 7
        try:
            assert settings({name: value}, temperature=1) != settings({}, temperature=1), name
        except InputError as error:
            assert f"generation_config.json sets {name} to" in str(error)


def test_greedy_is_the_default_and_the_caller_has_the_last_word():
    entries = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "typical_p": 0.5}
    assert settings(entries | {"num_beams": 1, "top_h": None}) == Sampling(COUNT)
    assert settings({"repetition_penalty": 2}, repetition_penalty=1) == Sampling(COUNT)


def test_the_older_files():
    entries = {"repetition_penalty": 1.2, "top_k": 50}
    expected = Sampling(COUNT, temperature=1, repetition_penalty=1.2)
    assert settings(entries, "config.json", temperature=1) == expected
    assert settings({"search": entries}, "genai_config.json", temperature=1) == expected


def test_no_token_is_left():
    assert Sampler(Sampling(suppress_tokens=(0, 1)), [0]).pick(np.zeros(2)) is None
    assert Sampler(Sampling(), [0]).pick(np.array([0, np.nan])) is None


def test_a_seed_draws_as_numpys_choice_does():
    chances, random = np.array([0.1, 0, 0.5, 0.15, 0.25]), np.random.default_rng(7)
    sampler = Sampler(Sampling(temperature=1, seed=7), [0])
    with np.errstate(divide="ignore"):
        for _ in range(50):
            sampler.append(sampler.pick(np.log(chances)))
    assert sampler.tokens[1:] == [random.choice(5, p=chances) for _ in range(50)]
