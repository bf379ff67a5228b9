"""Write a Llama-shaped decoder with no weight file, for the planner to work on.

    python -m tools.llama_graph llama-70b.onnx

It is spelled out as an exporter writes it, with rotary embeddings and repeated key heads.
"""

import math
import sys
from pathlib import Path
from typing import NamedTuple

import onnx


class Llama(NamedTuple):
    layers: int = 80
    width: int = 8192
    heads: int = 64
    kv_heads: int = 8
    feed_forward: int = 28672
    vocabulary: int = 128256


def _norm(y: str, x: str) -> str:
    return f"""
        {y}_32 = Cast <to = 1> ({x})
        {y}_square = Mul ({y}_32, {y}_32)
        {y}_mean = ReduceMean ({y}_square, last)
        {y}_shifted = Add ({y}_mean, epsilon)
        {y}_root = Sqrt ({y}_shifted)
        {y}_unit = Div ({y}_32, {y}_root)
        {y}_16 = Cast <to = 10> ({y}_unit)
        {y} = Mul ({y}_16, {y}_gain)"""


def _heads(y: str) -> str:
    return f"""
        {y}_flat = MatMul (a#, w{y})
        {y}_split = Reshape ({y}_flat, {"by_head" if y == "q#" else "by_kv_head"})
        {y} = Transpose <perm = [0, 2, 1, 3]> ({y}_split)"""


def _rotated(x: str) -> str:
    return f"""
        {x}_low = Slice ({x}, zero, half, last)
        {x}_high = Slice ({x}, half, whole, last)
        {x}_minus = Neg ({x}_high)
        {x}_turned = Concat <axis = -1> ({x}_minus, {x}_low)
        {x}_cos = Mul ({x}, cos)
        {x}_sin = Mul ({x}_turned, sin)
        {x}_rotated = Add ({x}_cos, {x}_sin)"""


def _repeated(x: str) -> str:
    return f"""
        {x}_one = Unsqueeze ({x}, two)
        {x}_group = Expand ({x}_one, by_group)
        {x}_all = Reshape ({x}_group, all_heads)"""


_START = """
    x0 = Gather (table, input_ids)
    batch = Shape <end = 1> (input_ids)
    seq = Shape <start = 1> (input_ids)
    all_heads = Concat <axis = 0> (batch, heads, seq, whole)
    square = Concat <axis = 0> (seq, seq)
    barred = Expand (lowest, square)
    mask = Trilu (barred, one)
    cos = Slice (cosines, zero, seq, zero)
    sin = Slice (sines, zero, seq, zero)"""
_LAYER = f"""
    {_norm("a#", "x#")} {_heads("q#")} {_heads("k#")} {_heads("v#")}
    {_rotated("q#")} {_rotated("k#")} {_repeated("k#_rotated")} {_repeated("v#")}
    keys# = Transpose <perm = [0, 1, 3, 2]> (k#_rotated_all)
    scores# = MatMul (q#_rotated, keys#)
    masked# = Add (scores#, mask)
    shares# = Softmax (masked#)
    mixed# = MatMul (shares#, v#_all)
    tokens# = Transpose <perm = [0, 2, 1, 3]> (mixed#)
    joined# = Reshape (tokens#, by_width)
    o# = MatMul (joined#, wo#)
    y# = Add (x#, o#)
    {_norm("b#", "y#")}
    gate# = MatMul (b#, wgate#)
    up# = MatMul (b#, wup#)
    open# = Sigmoid (gate#)
    silu# = Mul (gate#, open#)
    wide# = Mul (silu#, up#)
    down# = MatMul (wide#, wdown#)
    x@ = Add (y#, down#)"""
_POSITIONS = 8192


def llama(shape: Llama, data: str = "absent.data") -> tuple[onnx.ModelProto, int]:
    """A float16 model whose weights are said to lie in `data`, and that file's length."""
    layers, width, heads, kv_heads, _, vocabulary = shape
    size = width // heads
    blocks = (_LAYER.replace("#", str(n)).replace("@", str(n + 1)) for n in range(layers))
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 20]>
        g (int64[batch, seq] input_ids) => (float16[batch, seq, {vocabulary}] logits)
        <int64[1] zero = {{0}}, int64 one = {{1}}, int64[1] two = {{2}}, int64[1] last = {{-1}},
         int64[1] half = {{{size // 2}}}, int64[1] whole = {{{size}}}, int64[1] heads = {{{heads}}},
         int64[4] by_head = {{0, 0, {heads}, {size}}}, int64[3] by_width = {{0, 0, {width}}},
         int64[4] by_kv_head = {{0, 0, {kv_heads}, {size}}},
         int64[5] by_group = {{1, 1, {heads // kv_heads}, 1, 1}},
         float epsilon = {{1e-5}}, float16 lowest = {{64511}}> {{
            {_START} {"".join(blocks)} {_norm("final", f"x{layers}")}
            logits = MatMul (final, head)
        }}""")
    offset = 0
    for name, dims in _weights(shape).items():
        tensor = model.graph.initializer.add(name=name, dims=dims)
        tensor.data_type, tensor.data_location = tensor.FLOAT16, tensor.EXTERNAL
        length = 2 * math.prod(dims)
        for key, value in {"location": data, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        offset += length
    return model, offset


def _weights(shape: Llama) -> dict[str, tuple[int, ...]]:
    layers, width, heads, kv_heads, wide, vocabulary = shape
    size = width // heads
    layer = {
        **dict.fromkeys(["a#_gain", "b#_gain"], (width,)),
        **dict.fromkeys(["wq#", "wo#"], (width, width)),
        **dict.fromkeys(["wk#", "wv#"], (width, kv_heads * size)),
        **dict.fromkeys(["wgate#", "wup#"], (width, wide)),
        "wdown#": (wide, width),
    }
    return {
        "table": (vocabulary, width),
        **dict.fromkeys(["cosines", "sines"], (_POSITIONS, size)),
        **{name.replace("#", str(n)): dims for n in range(layers) for name, dims in layer.items()},
        "final_gain": (width,),
        "head": (width, vocabulary),
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(llama(Llama())[0].SerializeToString())
