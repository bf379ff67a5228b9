"""Gradients through quantized ops equal torch's on the dequantized weights."""

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from graphshard.autodiff import NoGradient
from tests.autodiff.gradients import torch_gradients, with_gradients
from tests.harness import assert_same, make_model, run_stock


def pack(codes, bits):
    """Bytes along the last dimension, each with its first number in the lowest bits."""
    each = 8 // bits
    codes = np.pad(codes, [*[(0, 0)] * (codes.ndim - 1), (0, -codes.shape[-1] % each)])
    groups = codes.reshape(*codes.shape[:-1], -1, each)
    return (groups << bits * np.arange(each)).sum(-1).astype(np.uint8)


def declared(arrays):
    kinds = {"float32": "float", "float64": "double"}
    return ", ".join(
        f"{kinds.get(a.dtype.name, a.dtype.name)}{list(a.shape) or ''} {name}"
        for name, a in arrays.items()
    )


def check(body, arrays, real, function, opset=21):
    """`function` takes the arrays that `real` names, and the others are weights."""
    text = f"g ({declared(arrays)}) => (float[] y) {{ {body} }}"
    model, feed = make_model(text, arrays.keys() - set(real.split()), arrays, opset=opset)
    expected = torch_gradients(function, {name: feed[name] for name in real.split()}, real.split())
    differentiated = with_gradients(model, real.split())
    for optimize in True, False:
        found = run_stock(differentiated, feed, optimize)
        assert_same({name: found[name] for name in expected}, expected)


def normal(random, *shape, scale=1.0):
    return np.asarray(random.standard_normal(shape) * scale, np.float32)


@pytest.mark.parametrize(
    ("bits", "block", "depth", "points"),
    [
        (4, 32, 64, None),
        (4, 16, 40, "packed"),
        (4, 128, 24, "flat"),
        (4, 16, 40, "float"),
        (2, 16, 75, "packed"),
        (2, 32, 64, None),
        (8, 16, 40, "packed"),
        (8, 64, 128, None),
    ],
)
def test_matmul_n_bits(bits, block, depth, points):
    random, blocks = np.random.default_rng(0), -(-depth // block)
    codes = random.integers(1 << bits, size=(6, blocks, block))
    zeros = random.integers(1 << bits, size=(6, blocks))
    zeros = {None: zeros * 0 + (1 << bits - 1), "float": zeros + 0.25}.get(points, zeros)
    group = np.arange(depth) // block
    arrays = {
        "x": normal(random, 2, 3, depth),
        "w": pack(codes, bits),
        "s": normal(random, 6, blocks, scale=0.5**bits),
        "z": zeros.astype(np.float32) if points == "float" else pack(zeros, bits),
        "c": normal(random, 6),
    }
    if points == "flat":
        arrays |= {name: arrays[name].ravel() for name in "sz"}
    numbers = torch.tensor(codes.reshape(6, -1)[:, :depth] - zeros[:, group])
    body = f"""y = com.microsoft.MatMulNBits <K = {depth}, N = 6, bits = {bits},
        block_size = {block}> (x, w, s, {"z" if points else '""'}, "", c)"""

    def linear(x, s, c):
        return x @ (numbers * s.reshape(6, blocks)[:, group]).T + c

    check(body, arrays, "x s c", linear)


def test_the_scales_of_a_quantized_table():
    random = np.random.default_rng(0)
    codes, ids = random.integers(16, size=(5, 48)), np.array([[1, 4, 1], [0, 1, 3]])
    arrays = {"w": pack(codes, 4), "i": ids, "s": normal(random, 5, 3)}
    body = "y = com.microsoft.GatherBlockQuantized <block_size = 16> (w, i, s)"
    check(body, arrays, "s", lambda s: (torch.tensor(codes - 8) * s.repeat_interleave(16, 1))[ids])


@pytest.mark.parametrize(
    ("attributes", "shape", "spread"),
    [
        ("axis = 1", (), lambda s: s),
        ("axis = 0", (5,), lambda s: s[:, None]),
        ("axis = -1, block_size = 4", (5, 2), lambda s: s.repeat_interleave(4, 1)[:, :7]),
    ],
)
def test_rounding_is_passed_straight_through_and_clipping_is_not(attributes, shape, spread):
    random = np.random.default_rng(0)
    points = np.asarray(random.integers(-20, 20, size=shape), np.int8)
    scales = np.asarray(random.uniform(0.005, 0.01, size=shape), np.float32)
    body = f"""q = QuantizeLinear <{attributes}> (x, s, z)  t = Transpose (q)  u = Transpose (t)
        y = DequantizeLinear <{attributes}> (u, s, z)"""

    def fake_quantize(x, s):
        steps, zero = x / spread(s), spread(torch.tensor(points))
        code = steps + (steps.round() - steps).detach() + zero
        assert (code > 127).any()
        return (code.clamp(-128, 127) - zero) * spread(s)

    check(body, {"x": normal(random, 5, 7), "s": scales, "z": points}, "x s", fake_quantize)


def test_a_gradient_does_not_vanish_in_integers_beside_a_residual():
    text = """g (float[2,4] x, uint8[4,4] w) => (float[2,4] y) <float s = {0.1}, uint8 z = {3}> {
        q = QuantizeLinear (x, s, z)  p = QLinearMatMul (q, s, z, w, s, z, s, z)
        d = DequantizeLinear (p, s, z)  y = Add (x, d) }"""
    with pytest.raises(NoGradient, match="QLinearMatMul"):
        with_gradients(make_model(text, "w")[0], ["x"])
