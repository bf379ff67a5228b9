"""A stack of GPT-2-size blocks with random weights: hidden states in, hidden states out."""

from pathlib import Path

import numpy as np
import onnx

from tools.bench.row import Feed

WIDTH, HEADS = 768, 12
HEAD_SIZE = WIDTH // HEADS
NORMS = "before", "after"


def layers(width: int = WIDTH) -> dict[str, tuple[int, ...]]:
    """The shape of each weight of a block."""
    feed_forward = {"up": (width, 4 * width), "down": (4 * width, width)}
    return {
        **dict.fromkeys("qkvo", (width, width)),
        **feed_forward,
        **dict.fromkeys(NORMS, (width,)),
    }


def write(blocks: int, folder: Path, width: int = WIDTH) -> None:
    """Write model.onnx. Block 0's weights are called `q0_weight`, `q0_bias` and so on."""
    head_size = width // HEADS
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 20]>
        stack (float[batch, seq, {width}] x0) => (float[batch, seq, {width}] x{blocks})
        <int64[4] by_head = {{0, 0, {HEADS}, {head_size}}}, int64[3] joined = {{0, 0, {width}}},
         float scale = {{{head_size**-0.5}}}, float[1] hidden = {{-1e9}}, int64 one = {{1}}> {{
            length = Shape <start = 1, end = 2> (x0)
            square = Concat <axis = 0> (length, length)
            all_hidden = Expand (hidden, square)
            mask = Trilu (all_hidden, one)
            {"".join(map(_block, range(blocks)))}
        }}""")
    random = np.random.default_rng(0)
    for block in range(blocks):
        for name, shape in layers(width).items():
            weight, bias = (
                0.02 * random.standard_normal(s, np.float32) for s in (shape, shape[-1:])
            )
            model.graph.initializer.extend(
                [
                    onnx.numpy_helper.from_array(weight + (name in NORMS), f"{name}{block}_weight"),
                    onnx.numpy_helper.from_array(bias, f"{name}{block}_bias"),
                ]
            )
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.data")


def read(model: Path) -> list[dict[str, tuple[np.ndarray, np.ndarray]]]:
    """For each block, the weight and bias of each layer."""
    arrays = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(model).graph.initializer}
    return [
        {name: (arrays[f"{name}{n}_weight"], arrays[f"{name}{n}_bias"]) for name in layers()}
        for n in range(sum(name.endswith("_weight") for name in arrays) // len(layers()))
    ]


def feed(tokens: int) -> Feed:
    return {"x0": np.random.default_rng(1).standard_normal((1, tokens, WIDTH), np.float32)}


def _block(n: int) -> str:
    def linear(name: str, source: str) -> str:
        return f"""
            {name}{n}_product = MatMul ({source}{n}, {name}{n}_weight)
            {name}{n} = Add ({name}{n}_product, {name}{n}_bias)"""

    def heads(name: str, order: list[int]) -> str:
        return f"""{linear(name, "before")}
            {name}{n}_split = Reshape ({name}{n}, by_head)
            {name}{n}_heads = Transpose <perm = {order}> ({name}{n}_split)"""

    return f"""
        before{n} = LayerNormalization (x{n}, before{n}_weight, before{n}_bias)
        {heads("q", [0, 2, 1, 3])}
        {heads("k", [0, 2, 3, 1])}
        {heads("v", [0, 2, 1, 3])}
        scores{n} = MatMul (q{n}_heads, k{n}_heads)
        scaled{n} = Mul (scores{n}, scale)
        masked{n} = Add (scaled{n}, mask)
        shares{n} = Softmax (masked{n})
        mixed{n} = MatMul (shares{n}, v{n}_heads)
        by_token{n} = Transpose <perm = [0, 2, 1, 3]> (mixed{n})
        attended{n} = Reshape (by_token{n}, joined)
        {linear("o", "attended")}
        y{n} = Add (x{n}, o{n})
        after{n} = LayerNormalization (y{n}, after{n}_weight, after{n}_bias)
        {linear("up", "after")}
        active{n} = Gelu <approximate = "tanh"> (up{n})
        {linear("down", "active")}
        x{n + 1} = Add (y{n}, down{n})"""
