import numpy as np
import pytest

from tests.harness import check

SIZES = {"batch": 3, "seq": 5}
SPECS = ["x,_,_", "_,x,_", "_,_,x"]


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize(
    "node",
    [
        "y = com.microsoft.BiasGelu(a, bias)",
        "y = com.microsoft.FastGelu(a, bias)",
        "t = com.microsoft.FastGelu(a) u = com.microsoft.Gelu(t) y = com.microsoft.QuickGelu(u)",
        "y = SimplifiedLayerNormalization<axis = -1, epsilon = 0.1>(a, gain)",
        'n, "", "", s = com.microsoft.SkipSimplifiedLayerNormalization(a, skip, gain, bias) '
        "y = Mul(n, s)",
        'n, "", "", s = com.microsoft.SkipLayerNormalization(a, row, gain, shift, bias) '
        "y = Mul(n, s)",
    ],
)
def test_gelus_and_normalizations(node, spec):
    text = f"""g (float[batch, seq, 6] a, float[batch, seq, 6] skip, float[seq, 6] row,
        float[6] gain, float[6] shift, float[6] bias) => (float[] y) {{ {node} }}"""
    sharded = check(text, "x=4", f"a={spec}", weights="gain shift bias", sizes=SIZES)
    statistics = ["AllReduce"] * ("Norm" in node and spec == "_,_,x")
    assert (sharded.collectives, sharded.fallbacks) == ([*statistics, "AllGather"], [])


@pytest.mark.parametrize("mesh", ["dp=4", "tp=2"])
@pytest.mark.parametrize("inputs", ["ids, kinds, words, places, types, gain, shift, mask",
    'ids, "", words, places, "", gain, shift, "", kinds'])  # fmt: skip
def test_embed_layer_normalization(mesh, inputs):
    text = f"""g (int32[batch, seq] ids, int32[batch, seq] kinds, int32[batch, seq] mask,
            float[900, 8] words, float[6, 8] places, float[2, 8] types, float[8] gain, float[8] shift)
            => (float[] y, int32[] lengths, float[] total) {{
        y, lengths, total = com.microsoft.EmbedLayerNormalization({inputs})
    }}"""
    feed = {"ids": np.arange(15).reshape(3, 5) * 60, "kinds": np.eye(3, 5), "mask": np.tri(3, 5, 1)}
    sharded = check(text, mesh, weights="words places types gain shift", feed=feed, sizes=SIZES)
    assert sharded.collectives == (["AllReduce"] if mesh == "tp=2" else ["AllGather"] * 3)
    assert mesh == "dp=4" or sharded.weight_share() < 0.52


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize(
    ("left", "right", "attributes"),
    [
        ("2, 3, 5", "5, 7", "alpha = 0.5"),
        ("2, 5, 3", "2, 7, 5", "transA = 1, transB = 1"),
        ("3, 2, 5", "7, 2, 5", "transBatchA = 1, transBatchB = 1, transB = 1"),
    ],
)
def test_fused_matmul(left, right, attributes, spec):
    text = f"""g (float[{left}] a, float[{right}] b) => (float[] y) {{
        y = com.microsoft.FusedMatMul<{attributes}>(a, b)
    }}"""
    sharded = check(text, "x=4", f"a={spec}")
    assert (len(sharded.collectives), sharded.fallbacks) == (1, [])


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(256, size=shape)


def quantized(depth, block, bits, zero_points, flat=False):
    blocks = -(-depth // block)
    points = {"uint8": -(-blocks * bits // 8), "float": blocks, None: 1}[zero_points]
    scale_shape, point_shape = ([6 * n] if flat else [6, n] for n in (blocks, points))
    text = f"""g (float[batch, seq, {depth}] a, uint8[6, {blocks}, {block * bits // 8}] w,
            float{scale_shape} scales, {zero_points or "float"}{point_shape} points, float[6] bias)
            => (float[] y) {{
        y = com.microsoft.MatMulNBits<K = {depth}, N = 6, bits = {bits}, block_size = {block}>
            (a, w, scales, {"points" if zero_points else '""'}, "", bias)
    }}"""
    feed = {"w": random_bytes(6, blocks, block * bits // 8), "points": random_bytes(*point_shape)}
    return text, {"weights": "w scales points bias", "feed": feed, "sizes": SIZES}


@pytest.mark.parametrize(
    ("mesh", "entry", "collective"),
    [("x=4", "w=colwise", "AllGather"), ("x=2", "w=rowwise", "AllReduce"),
     ("x=4", "w=rowwise", "AllReduce"), ("x=4", "a=x,_,_", "AllGather")],
)  # fmt: skip
@pytest.mark.parametrize(
    "form",
    [
        (80, 16, 4, None),
        (160, 32, 4, "uint8"),
        (160, 32, 4, "uint8", True),
        (80, 16, 4, "float"),
        (80, 16, 8, "uint8"),
        (80, 16, 2, "uint8"),
        (136, 32, 4, "uint8"),
    ],
    ids=str,
)
def test_matmul_on_quantized_blocks(form, mesh, entry, collective):
    text, options = quantized(*form)
    sharded = check(text, mesh, entry, **options)
    assert (sharded.collectives[-1], sharded.fallbacks) == (collective, [])
    assert set(sharded.collectives[:-1]) <= ({"AllToAll"} if form[0] % form[1] else set())


@pytest.mark.parametrize("points", ["", ", points"])
@pytest.mark.parametrize("entry", ["table=rowwise", "table=colwise", "ids=x,_"])
def test_lookup_in_quantized_blocks(entry, points):
    text = f"""g (int64[batch, seq] ids, uint8[6, 24] table, float[6, 3] scales, uint8[6, 2] points)
            => (float[] y) {{
        y = com.microsoft.GatherBlockQuantized<bits = 4, block_size = 16>(table, ids, scales{points})
    }}"""
    feed = {"table": random_bytes(6, 24), "points": random_bytes(6, 2)}
    feed["ids"] = np.arange(-7, 8).reshape(3, 5)
    entry = "table=_,x" if points and "colwise" in entry else entry
    sharded = check(text, "x=4", entry, weights="table scales points", feed=feed, sizes=SIZES)
    assert len(sharded.collectives) == 1
    assert bool(sharded.fallbacks) == (entry == "table=_,x")


@pytest.mark.parametrize("mesh", ["tp=2", "dp=2,tp=4", "dp=4"])
@pytest.mark.parametrize(
    ("attributes", "rows"),
    [
        ('k = 2, activation_type = "relu"', 5),
        ('k = 3, activation_type = "swiglu", swiglu_fusion = 1, normalize_routing_weights = 1', 10),
    ],
)
@pytest.mark.parametrize("ties", [False, True])
def test_mixture_of_experts(mesh, attributes, rows, ties):
    text = f"""g (float[batch, seq, 8] a, float[8, 5] gate, float[5, {rows}, 8] up, float[5, {rows}] b,
            float[5, 8, 5] down, float[5, 8] c) => (float[] y) {{
        shape = Constant<value_ints = [-1, 8]>()
        flat = Reshape(a, shape)
        exact = MatMul(flat, gate)
        logits = {"Sign" if ties else "Identity"}(exact)
        y = com.microsoft.MoE<{attributes}>(a, logits, up, b, down, c)
    }}"""
    sharded = check(text, mesh, "gate=replicate", weights="gate up b down c", sizes=SIZES)
    assert sharded.collectives == ["AllReduce"] * ("tp" in mesh) + ["AllGather"] * ("dp" in mesh)
    assert mesh == "dp=4" or sharded.spec("down") == "[5:tp, 8, 5]"


@pytest.mark.parametrize("ties", [False, True])
def test_quantized_mixture_of_experts(ties):
    text = """g (float[7, 32] a, float[7, 4] logits, uint8[4, 64, 16] up, float[4, 64] s,
            uint8[4, 32, 16] down, float[4, 32] t) => (float[] y) {
        y = com.microsoft.QMoE<k = 2, activation_type = "swiglu", swiglu_fusion = 1,
            normalize_routing_weights = 1, expert_weight_bits = 4>(a, logits, up, s, "", down, t)
    }"""
    feed = {"up": random_bytes(4, 64, 16), "down": random_bytes(4, 32, 16)}
    feed |= {"logits": random_bytes(7, 4) % 2} if ties else {}
    sharded = check(text, "tp=2", weights="up s down t", feed=feed)
    assert (sharded.collectives, sharded.spec("up")) == (["AllReduce"], "[4:tp, 64, 16]")
