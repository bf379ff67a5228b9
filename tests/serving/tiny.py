"""Tiny models with their tokenizers, in folders as the Hugging Face Hub has them."""

import json

import numpy as np
import onnx
import tokenizers

import graphshard

CONTEXT = 512
TEXT = "the quick brown fox jumps over the lazy dog, and then the dog wakes up: naïve café ☕"
_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}<assistant>"


def write_tokenizer(folder):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], 288, 1, False, ["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>", "chat_template": _TEMPLATE}
    write_json(folder / "tokenizer_config.json", settings)


def write_llama(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=288,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=CONTEXT,
        initializer_range=0.3,
        bos_token_id=None,
        eos_token_id=0,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    write_tokenizer(folder)
    graphshard.export(folder, folder / "model.onnx", kv_cache=True)


def write_encoder(folder):
    """One attention layer, whose every output depends on the mask."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 20]>
        g (int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask)
            => (float[batch, tokens, 8] last_hidden_state)
        <int64[1] one = {1}> {
            x = Gather (table, input_ids)
            keys = Transpose <perm = [0, 2, 1]> (x)
            scores = MatMul (x, keys)
            seen = Cast <to = 1> (attention_mask)
            bias = Log (seen)
            rows = Unsqueeze (bias, one)
            masked = Add (scores, rows)
            shares = Softmax (masked)
            last_hidden_state = MatMul (shares, x)
        }""")
    table = np.random.default_rng(0).normal(0, 0.5, (288, 8)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, folder / "model.onnx")
    write_tokenizer(folder)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 64})
    write_modules(folder, Pooling={"pooling_mode_mean_tokens": True}, Normalize=None)


def write_modules(folder, **configs):
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, config in configs.items():
        modules.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            write_json(folder / kind / "config.json", config)
    write_json(folder / "modules.json", modules)


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
