"""A tiny Llama of transformers, and the same in the form that the genai builder gives it."""

import numpy as np
import onnx
import torch
import transformers

from tests.harness import make_model

HEADER = """g (int64[batch,seq] input_ids, int64[batch,total] attention_mask, {pasts})
    => (float[batch,seq,40] logits, {presents}) <int64[1] one = {{1}}, int64 second = {{1}}> {{
    count = ReduceSum <keepdims = 0> (attention_mask, one)  end = Sub (count, one)
    last = Cast <to = 6> (end)  shape = Shape (attention_mask)  length = Gather (shape, second)
    total = Cast <to = 6> (length)  table = Transpose (head)  sum0 = Gather (table, input_ids)
    x0 = SimplifiedLayerNormalization <epsilon = 1e-6> (sum0, norm0)
"""
LAYER = """qkv{n} = MatMul (x{n}, wqkv{n})
    a{n}, "present.{n}.key", "present.{n}.value" = com.microsoft.GroupQueryAttention
        <num_heads = 4, kv_num_heads = 2, do_rotary = 1, {window}>
        (qkv{n}, , , "past_key_values.{n}.key", "past_key_values.{n}.value", last, total, cos, sin)
    o{n} = MatMul (a{n}, wo{n})
    h{n}, , , mid{n} = {skip} (sum{n}, o{n}, post{n})
    g{n} = MatMul (h{n}, gate{n})  u{n} = MatMul (h{n}, up{n})  s{n} = Sigmoid (g{n})
    f{n} = Mul (g{n}, s{n})  p{n} = Mul (f{n}, u{n})  d{n} = MatMul (p{n}, down{n})
    x{next}, , , sum{next} = {skip} (mid{n}, d{n}, norm{next})
"""
SKIP = "com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 1e-6>"


def llama(window=None):
    """Mistral is a Llama with a sliding window."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 40}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    rest = {"tie_word_embeddings": True, "initializer_range": 0.2, "use_cache": False}
    if window:
        config = transformers.MistralConfig(**sizes, **heads, **rest, sliding_window=window)
        return transformers.MistralForCausalLM(config)
    config = transformers.LlamaConfig(**sizes, **heads, **rest)
    return transformers.LlamaForCausalLM(config)


def save_fused(module, path, window=-1):
    body = module.model
    cos, sin = body.rotary_emb(torch.zeros(1), torch.arange(32)[None])
    weights = {"head": module.lm_head.weight.T, "cos": cos[0, :, :8], "sin": sin[0, :, :8]}
    weights["norm2"] = body.norm.weight
    for n, layer in enumerate(body.layers):
        a, mlp = layer.self_attn, layer.mlp
        weights |= {
            f"norm{n}": layer.input_layernorm.weight,
            f"post{n}": layer.post_attention_layernorm.weight,
            f"wqkv{n}": torch.cat([a.q_proj.weight, a.k_proj.weight, a.v_proj.weight]).T,
            f"wo{n}": a.o_proj.weight.T,
            **{f"{k}{n}": getattr(mlp, f"{k}_proj").weight.T for k in ("gate", "up", "down")},
        }

    def caches(kind, length):
        names = (f"{kind}.{n}.{part}" for n in range(2) for part in ("key", "value"))
        return ", ".join(f'float[batch,2,{length},width] "{name}"' for name in names)

    text = HEADER.format(
        pasts=caches("past_key_values", "past"), presents=caches("present", "total")
    )
    window = f"local_window_size = {window}, sliding_window_cache = {int(window > 0)}"
    text += "".join(LAYER.format(n=n, next=n + 1, skip=SKIP, window=window) for n in range(2))
    sizes = dict.fromkeys(("batch", "seq", "total", "past", "width"), 1)
    model, _ = make_model(text + "logits = MatMul (x2, head) }", sizes=sizes)
    for name, weight in weights.items():
        array = np.ascontiguousarray(weight.detach())
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return path
