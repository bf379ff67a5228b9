"""Tiny language models of each kind of signature, and what stock onnxruntime makes of them."""

import numpy as np
import onnxruntime

from tests.harness import make_model

VOCABULARY = 256
WEIGHTS = f"float[{VOCABULARY}, 96] table, float[96, 96] wq, float[96, 48] wk, float[96, 48] wv, float[96, 96] wo, float[96, {VOCABULARY}] head"
PROJECT = "x = Gather (table, input_ids) q = MatMul (x, wq) k = MatMul (x, wk) v = MatMul (x, wv)"
PREDICT = "o = MatMul (a, wo) y = Add (x, o) logits = MatMul (y, head)"
PASTS = ["past_key_values.0.key", "past_key_values.0.value"]
PRESENTS = ["present.0.key", "present.0.value"]

# As onnxruntime's model builder writes it: a symbolic head size, and lengths from the mask.
FUSED = f"""
g (int64[b, s] input_ids, int64[b, total] attention_mask, float[b, 3, past, width] "{PASTS[1]}", float[b, 3, past, width] "{PASTS[0]}", {WEIGHTS})
  => (float[b, s, {VOCABULARY}] logits, float[b, 3, total, width] "{PRESENTS[0]}", float[b, 3, total, width] "{PRESENTS[1]}")
<int64[1] ones = {{1}}, int64 one = {{1}}> {{
    counts = ReduceSum <keepdims = 0> (attention_mask, ones)
    last = Sub (counts, ones)
    last32 = Cast <to = 6> (last)
    shape = Shape (attention_mask)
    length = Gather (shape, one)
    length32 = Cast <to = 6> (length)
    {PROJECT}
    a, "{PRESENTS[0]}", "{PRESENTS[1]}" = com.microsoft.GroupQueryAttention <num_heads = 6, kv_num_heads = 3> (q, k, v, "{PASTS[0]}", "{PASTS[1]}", last32, length32)
    {PREDICT}
}}"""
# The same model without a cache.
PLAIN = f"""
g (int64[b, s] input_ids, {WEIGHTS}) => (float[b, s, {VOCABULARY}] logits) {{
    {PROJECT}
    a = Attention <q_num_heads = 6, kv_num_heads = 3, is_causal = 1> (q, k, v)
    {PREDICT}
}}"""


def decoder(text):
    sizes = {"b": 1, "s": 1, "total": 1, "past": 0, "width": 16}
    random = np.random.default_rng(1)
    shapes = {"wq": (96, 96), "wk": (96, 48), "wv": (96, 48), "wo": (96, 96)}
    weights = {name: random.standard_normal(shape) / 6 for name, shape in shapes.items()}
    weights["table"] = random.standard_normal((VOCABULARY, 96))
    weights["head"] = random.standard_normal((96, VOCABULARY))
    return make_model(text, "table wq wk wv wo head", weights, sizes, opset=23)[0]


def greedy(model, prompt, count, width=16):
    """The next tokens by stock onnxruntime, with the cache passed in and out."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    inputs = {each.name: each.shape for each in session.get_inputs()}
    cache = {n: np.zeros((1, s[1], 0, width), np.float32) for n, s in inputs.items() if "past" in n}
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in cache)]
    tokens, start = list(prompt), 0
    for _ in range(count):
        feed = {
            "input_ids": np.array([tokens[start:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(start, len(tokens))[None],
            "use_cache_branch": np.array([start > 0]),
        }
        logits, *presents = session.run(outputs, {n: (feed | cache)[n] for n in inputs})
        cache, start = dict(zip(cache, presents, strict=True)), len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]
