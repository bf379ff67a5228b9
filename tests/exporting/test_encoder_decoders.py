"""An encoder-decoder with a KV cache decodes as in torch, and runs its encoder once."""

import numpy as np
import onnx
import pytest

import graphshard
from graphshard.format.sharded import ShardedModel
from tests.exporting.test_architectures import BART, IDS, RNG, T5, WORDS, call, saved
from tests.harness import assert_same, run_stock

pytestmark = pytest.mark.full

WHISPER = BART | {"num_mel_bins": 6, "max_source_positions": 10, "max_target_positions": 32}
WHISPER |= {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
SOUNDS = {"input_features": RNG.normal(size=(3, 6, 20)).astype("f")}


@pytest.mark.parametrize(
    ("name", "config", "source"),
    [
        ("T5", T5 | {"num_decoder_layers": 2}, WORDS),
        ("Bart", BART | {"init_std": 0.3}, WORDS),
        ("Whisper", WHISPER | {"init_std": 0.3}, SOUNDS),
    ],
)
def test_decoding(tmp_path, name, config, source):
    model, folder = saved(tmp_path, f"{name}ForConditionalGeneration", config)
    path = graphshard.export(folder, tmp_path / "out.onnx", kv_cache=True).path
    onnx.checker.check_model(path)
    graph = onnx.load(path).graph
    outside = {name for node in graph.node for name in node.input}
    assert [t.name for t in graph.initializer if t.name in outside and _encodes(t.name)] == []

    empty = {
        past.name: np.zeros([d.dim_value for d in past.type.tensor_type.shape.dim], "f")
        for past in graph.input
        if past.name.startswith("past_key_values")
    }
    cache = {name: array.reshape(3, *array.shape[1:]) for name, array in empty.items()}
    graphshard.rewrite(path, tmp_path / "tp.onnx", mesh="tp=2", strict=True)
    manifest = ShardedModel.load(tmp_path / "tp.onnx").manifest
    caches = [b for b in (*manifest.inputs, *manifest.outputs) if b.name.endswith(("key", "value"))]
    assert [str(b.spec).split(", ")[1] for b in caches] == ["2:tp"] * 2 * len(cache)
    expected = call(model, source | {"decoder_input_ids": IDS}).logits.numpy()
    with graphshard.Session(tmp_path / "tp.onnx") as session:
        for start, stop in (0, 1), (1, 8), (8, 9):
            feed = source | cache | {"decoder_input_ids": IDS[:, start:stop].copy()}
            found = run_stock(path, feed)
            assert_same({"logits": found["logits"]}, {"logits": expected[:, start:stop]}, 1e-4)
            assert_same(dict(zip(found, session.run(list(found), feed), strict=True)), found, 1e-4)
            cache = {name: found[name.replace("past_key_values", "present")] for name in cache}


def _encodes(weight):
    cross = ("EncDecAttention.k", "EncDecAttention.v", "encoder_attn.k", "encoder_attn.v")
    return weight.startswith(("encoder.", "model.encoder.")) or any(s in weight for s in cross)
