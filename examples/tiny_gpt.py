"""Write a tiny GPT with random weights into the current folder, for the examples of the manual.

model.onnx       two blocks with four heads: input_ids [batch, tokens] to logits
cached.onnx      the same with a KV cache
in.npz           inputs for model.onnx
text.npz         rows of text to train on
tokenizer.json   a token for each ASCII character
"""

import json
from pathlib import Path

import numpy as np
import onnx

VOCABULARY, WIDTH, HEADS, BLOCKS = 128, 64, 4, 2
TEXT = "each rank holds a slice of the weights. "


def gpt(cache: bool) -> onnx.ModelProto:
    random = np.random.default_rng(0)
    graph = onnx.GraphProto(name="tiny_gpt")

    def declare(where, name, shape, dtype=onnx.TensorProto.FLOAT):
        where.append(onnx.helper.make_tensor_value_info(name, dtype, shape))
        return name

    def node(module, op, *inputs, outputs=(), **attributes):
        """Named as torch's exporter names it, so that plans can speak of modules."""
        name = f"/{module.replace('.', '/')}/{op}"
        outputs = outputs or [f"{module}.{op.lower()}"]
        graph.node.append(onnx.helper.make_node(op, inputs, outputs, name, **attributes))
        return outputs[0]

    def weight(module, array):
        name = f"{module}.weight"
        graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
        return name

    def linear(module, x, rows=WIDTH, columns=WIDTH, **options):
        matrix = random.standard_normal((rows, columns)) / rows**0.5
        return node(module, "MatMul", x, weight(module, matrix), **options)

    def norm(module, x):
        return node(module, "LayerNormalization", x, weight(module, np.ones(WIDTH)))

    def attention(module, x, block):
        inputs = [linear(f"{module}.{part}", x) for part in ("query", "key", "value")]
        outputs = [f"{module}.heads"]
        if cache:
            inputs.append("")  # no mask
            for part in f"{block}.key", f"{block}.value":
                past, total = (["batch", HEADS, n, WIDTH // HEADS] for n in ("past", "total"))
                inputs.append(declare(graph.input, f"past_key_values.{part}", past))
                outputs.append(declare(graph.output, f"present.{part}", total))
        counts = {"q_num_heads": HEADS, "kv_num_heads": HEADS}
        heads = node(module, "Attention", *inputs, outputs=outputs, is_causal=1, **counts)
        return linear(f"{module}.out", heads)

    def mlp(module, x):
        wide = node(module, "Gelu", linear(f"{module}.up", x, columns=4 * WIDTH))
        return linear(f"{module}.down", wide, rows=4 * WIDTH)

    ids = declare(graph.input, "input_ids", ["batch", "tokens"], onnx.TensorProto.INT64)
    logits = declare(graph.output, "logits", ["batch", "tokens", VOCABULARY])
    x = node("embed", "Gather", weight("embed", random.standard_normal((VOCABULARY, WIDTH))), ids)
    for block in range(BLOCKS):
        at = f"blocks.{block}"
        mixed = attention(f"{at}.attention", norm(f"{at}.norm1", x), block)
        x = node(f"{at}.skip", "Add", x, mixed)
        x = node(at, "Add", x, mlp(f"{at}.mlp", norm(f"{at}.norm2", x)))
    linear("head", norm("norm", x), columns=VOCABULARY, outputs=[logits])
    opsets = [onnx.helper.make_opsetid("", 23)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=11)


if __name__ == "__main__":
    onnx.save(gpt(cache=False), "model.onnx")
    onnx.save(gpt(cache=True), "cached.onnx")
    ids = np.array([ord(character) for character in 3 * TEXT])
    rows = np.lib.stride_tricks.sliding_window_view(ids, len(TEXT))[: len(TEXT)]
    np.savez("in.npz", input_ids=rows[:4, :16])
    np.savez("text.npz", input_ids=rows, labels=rows)
    characters = {chr(number): number for number in range(VOCABULARY)}
    tokenizer = {
        "model": {"type": "BPE", "vocab": characters, "merges": []},
        "decoder": {"type": "Fuse"},
    }
    Path("tokenizer.json").write_text(json.dumps(tokenizer))
