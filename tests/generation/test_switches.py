"""Models whose cached keys go stale at some length."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import tokenizers

import graphshard
from graphshard.generation.switches import Lengths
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
    length = "n = Size (attention_mask)" if text is FUSED else "n = Size (input_ids)"
    keys = "most = Constant <value_int = 8> () long = Greater (n, most) near = MatMul (x, wk) far = Neg (near) k = Where (long, far, near)"
    return decoder(text.replace("k = MatMul (x, wk)", f"{length} {keys}"))


def test_tokens_are_those_of_a_run_without_a_cache():
    cached, plain = with_switch(FUSED), with_switch(PLAIN)
    sharded = shard(cached, "tp=2")
    with graphshard.Session(sharded.model.path, threads=1) as session:
        for length in 3, 7, 8, 9:
            tokens = PROMPT[:length]
            for _ in range(12):
                logits = run_stock(plain, {"input_ids": np.array([tokens])})["logits"]
                tokens.append(int(logits[0, -1].argmax()))
            found = graphshard.generate(session, PROMPT[:length], max_new_tokens=12).tokens
            assert found == tokens[length:]
            stale = greedy(cached.SerializeToString(), PROMPT[:length], 12)
            assert (stale == found) == (length > 8)


def saved(folder, name, **config):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 80, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.5, "pad_token_id": 0}
    model_class = getattr(transformers, name)
    model_class(model_class.config_class(**sizes, **config)).save_pretrained(folder)

    def expected(prompt):
        model = model_class.from_pretrained(folder)  # dynamic rope remembers its longest text
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=12, eos_token_id=None)
        return tokens[0, len(prompt) :].tolist()

    return {length: expected(PROMPT[:length]) for length in (3, 7, 8, 9)}


def assert_generates(path, meshes, expected):
    for mesh in meshes:
        sharded = shard(path, mesh)
        with graphshard.Session(sharded.model.path, threads=1) as session:
            for length, tokens in expected.items():
                found = graphshard.generate(session, PROMPT[:length], max_new_tokens=12)
                assert found.tokens == tokens, (mesh, length)


@pytest.mark.full
def test_longrope_from_export_and_from_the_builder(tmp_path):
    source, original = tmp_path / "phi", {"original_max_position_embeddings": 8}
    rope = {"rope_type": "longrope", "type": "longrope", "rope_theta": 1e4, **original}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    expected = saved(
        source, "Phi3ForCausalLM", max_position_embeddings=64, rope_parameters=rope, **original
    )
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(source / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
    folders = ["-i", source, "-o", tmp_path, "-c", tmp_path / "cache"]
    subprocess.run([*builder, *folders, "--extra_options", "hf_token=false"], check=True)
    exported = graphshard.export(source, tmp_path / "exported.onnx", kv_cache=True).path
    for path in exported, tmp_path / "model.onnx":
        assert_generates(path, ["tp=2", "dp=2", "pp=2"], expected)


@pytest.mark.full
def test_dynamic_rope_keeps_its_cache_as_in_transformers(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    expected = saved(tmp_path, "LlamaForCausalLM", max_position_embeddings=8, rope_parameters=rope)
    path = graphshard.export(tmp_path, tmp_path / "out.onnx", kv_cache=True).path
    assert_generates(path, ["tp=2"], expected)
