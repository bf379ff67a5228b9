"""Each kind of cache, from onnxruntime-genai's builder and from `export`, against transformers."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tokenizers

import graphshard
from tests.harness import shard

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.full

RANDOM = np.random.default_rng(0)
PROMPTS = [RANDOM.integers(3, 96, n).tolist() for n in (3, 7, 7, 8, 9, 300, 20, 1)]
PROMPTS += [[*PROMPTS[5][:280], 5], [*PROMPTS[1], 4, 4]]
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
SIZES |= {"initializer_range": 0.3, "pad_token_id": 0, "tie_word_embeddings": False}
WINDOW = {"head_dim": 16, "sliding_window": 6}
ORIGINAL = {"original_max_position_embeddings": 8}
LONGROPE = {"rope_type": "longrope", "type": "longrope", "rope_theta": 1e4, **ORIGINAL}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
FAMILIES = {
    "Gemma2": WINDOW | {"query_pre_attn_scalar": 16},
    "GptOss": WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2, "eos_token_id": 2},
    "Lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "Phi3": ORIGINAL | {"rope_parameters": LONGROPE},
    "Llama": {"max_position_embeddings": 8, "rope_parameters": DYNAMIC},
}


def saved(folder, model_class, settings):
    """What transformers generates after each prompt."""
    torch.manual_seed(0)
    model_class(model_class.config_class(**settings)).save_pretrained(folder)
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(folder / "tokenizer.json"))
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))

    def expected(prompt):
        # Loaded anew, since dynamic rope remembers its longest text.
        model = model_class.from_pretrained(folder, attn_implementation="eager")
        ids = torch.tensor([prompt])
        tokens = model.generate(
            ids, attention_mask=ids * 0 + 1, max_new_tokens=12, eos_token_id=None
        )
        return tokens[0, -12:].tolist()

    return list(map(expected, PROMPTS))


def built(source, folder):
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
    folders = ["-i", source, "-o", folder, "-c", folder / "cache"]
    subprocess.run([*builder, *folders, "--extra_options", "hf_token=false"], check=True)
    return folder / "model.onnx"


def exported(source, folder, kv_cache=True):
    return graphshard.export(source, folder / "model.onnx", kv_cache=kv_cache).path


def assert_generates(path, expected, **options):
    for mesh in "tp=2", "dp=2", "pp=2":
        sharded = shard(path, mesh)
        found = graphshard.generate(
            sharded.model.path, PROMPTS, max_new_tokens=12, max_batch=4, threads=1, **options
        )
        assert [each.tokens for each in found] == expected, mesh


@pytest.mark.parametrize(
    ("family", "make"),
    [
        *((family, built) for family in ("Gemma2", "GptOss", "Lfm2", "Phi3")),
        *((family, exported) for family in ("Gemma2", "Phi3", "Llama")),
    ],
)
def test_decoders(tmp_path, family, make):
    model_class = getattr(transformers, f"{family}ForCausalLM")
    expected = saved(tmp_path / "source", model_class, SIZES | FAMILIES[family])
    assert_generates(make(tmp_path / "source", tmp_path), expected)


@pytest.mark.parametrize("kv_cache", [True, False])
def test_an_encoder_decoder(tmp_path, kv_cache):
    sizes = {
        "vocab_size": 96,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 2,
        "num_heads": 4,
    }
    sizes |= {"initializer_factor": 3.0, "decoder_start_token_id": 0, "tie_word_embeddings": False}
    expected = saved(source := tmp_path / "source", transformers.T5ForConditionalGeneration, sizes)
    assert_generates(exported(source, tmp_path, kv_cache), expected, tokenizer=source, eos=[])
