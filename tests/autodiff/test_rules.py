"""Each gradient rule against torch autograd, with dynamic sizes."""

from functools import partial

import numpy as np
import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional

from tests.autodiff.gradients import check_gradients  # noqa: E402

X = "float[n,m] x"
SPREAD = np.linspace(-4, 4, 15).reshape(3, 5)  # with 0, where many functions have a kink
INSIDE, ABOVE = {"x": SPREAD / 5}, {"x": SPREAD + 5.5}


@pytest.mark.parametrize(
    ("op", "function", "feed"),
    [
        *((op, getattr(torch, op.lower()), None) for op in ["Abs", "Asinh", "Atan", "Cos", "Cosh"]),
        *(
            (op, getattr(torch, op.lower()), None)
            for op in ["Erf", "Neg", "Relu", "Sigmoid", "Sin"]
        ),
        *((op, getattr(torch, op.lower()), None) for op in ["Sinh", "Tanh", "Exp"]),
        *((op, getattr(torch, op.lower()), INSIDE) for op in ["Acos", "Asin", "Atanh", "Tan"]),
        *((op, getattr(torch, op.lower()), ABOVE) for op in ["Acosh", "Log", "Reciprocal", "Sqrt"]),
        *((op, getattr(F, op.lower()), None) for op in ["Gelu", "HardSwish", "Mish", "Selu"]),
        *((op, getattr(F, op.lower()), None) for op in ["Softplus", "Softsign", "Elu"]),
        ("Identity", lambda x: x, None),
        ('Gelu <approximate = "tanh">', lambda x: F.gelu(x, approximate="tanh"), None),
        ("Elu <alpha = 0.3>", lambda x: F.elu(x, 0.3), None),
        ("Celu <alpha = 2.0>", lambda x: F.celu(x, 2.0), None),
        ("LeakyRelu <alpha = 0.2>", lambda x: F.leaky_relu(x, 0.2), None),
        ("HardSigmoid <alpha = 0.16666667>", F.hardsigmoid, None),
        ("Shrink <lambd = 1.0, bias = 1.0>", lambda x: F.softshrink(x, 1.0), None),
        ("Softmax", lambda x: x.softmax(-1), None),
        ("Softmax <axis = 0>", lambda x: x.softmax(0), None),
        ("LogSoftmax <axis = -2>", lambda x: x.log_softmax(0), None),
        ("LpNormalization", F.normalize, None),
        ("LpNormalization <p = 1, axis = 0>", lambda x: F.normalize(x, 1, 0), None),
        ("Trilu", torch.triu, None),
        ("Transpose", lambda x: x.T, None),
        ("Flatten <axis = 0>", lambda x: x.reshape(1, -1), None),
        ("Dropout", lambda x: x, None),
    ],
)
def test_one_operand(op, function, feed):
    check_gradients(X, f"y = {op} (x)", function, feed=feed or {"x": SPREAD})


@pytest.mark.parametrize(
    ("left", "right"),
    [("k", "k"), ("k", "k,m"), ("n,k", "k"), ("n,k", "k,m"), ("2,n,k", "k,m"), ("2,n,k", "k"),
     ("k", "n,k,m"), ("m,k", "n,k,2"), ("n,1,2,k", "m,k,3")],
)  # fmt: skip
def test_matmul(left, right):
    check_gradients(f"float[{left}] a, float[{right}] b", "y = MatMul (a, b)", torch.matmul)


@pytest.mark.parametrize("flips_a", [0, 1])
@pytest.mark.parametrize(("flips_b", "bias"), [(0, "m"), (1, "n,1")])
def test_gemm(flips_a, flips_b, bias):
    check_gradients(
        f"float[{['n,k', 'k,n'][flips_a]}] a, float[{['k,m', 'm,k'][flips_b]}] b, float[{bias}] c",
        f"y = Gemm <transA = {flips_a}, transB = {flips_b}, alpha = 0.5, beta = 2.0> (a, b, c)",
        lambda a, b, c: 0.5 * (a.T if flips_a else a) @ (b.T if flips_b else b) + 2 * c,
    )


def test_layer_normalization():
    check_gradients(
        "float[n,m,4] x, float[m,4] w, float[m,4] c",
        "y = LayerNormalization <axis = 1, epsilon = 0.1> (x, w, c)",
        lambda x, w, c: F.layer_norm(x, w.shape, w, c, 0.1),
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(reduction):
    check_gradients(
        "float[n,m] x, int64[n] t",
        f'y = SoftmaxCrossEntropyLoss <reduction = "{reduction}", ignore_index = -100> (x, t)',
        lambda x, t: F.cross_entropy(x, t, reduction=reduction),
        feed={"t": [4, -100, 0]},
    )


@pytest.mark.parametrize(
    ("axis", "shape", "at"),
    [(0, "[2,k]", [[0, 2, 2, -1], [0, 0, 1, 2]]), (1, "", -2), (-1, "[k]", [4, 4, 0, 1])],
)
def test_gather(axis, shape, at):
    check_gradients(
        f"{X}, int64{shape} i",
        f"y = Gather <axis = {axis}> (x, i)",
        lambda x, i: x[:, i] if axis else x[i],
        feed={"i": at},
    )


def test_ops_without_a_slope_pass_no_gradient():
    body = "a = Floor (x) b = Sign (x) c = Cast <to = 7> (x) d = Cast <to = 1> (c) y = Sum (a, b, d, w)"
    check_gradients(
        f"{X}, float[m] w", body, lambda x, w: (x.floor() + x.sign() + x.long()).detach() + w
    )


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("Add", torch.add),
        ("Sub", torch.sub),
        ("Mul", torch.mul),
        ("Div", torch.div),
        ("Pow", torch.pow),
        ("Max", torch.maximum),
        ("Min", torch.minimum),
        ("Mean", lambda a, b: (a + b) / 2),
        ("Mod <fmod = 1>", torch.fmod),
    ],
)
def test_two_operands(op, function):
    feed = {"a": [[[1.0, 2, 0]], [[3, 0.5, 2]]], "b": [[2.0], [1.25], [3]]}  # with ties
    check_gradients("float[2,1,n] a, float[n,1] b", f"y = {op} (a, b)", function, feed=feed)


def test_sizes_that_may_or_may_not_be_one():
    sizes = [{"n": n, "m": m} for n, m in [(1, 4), (4, 1), (4, 4), (1, 1), (0, 1)]]
    check_gradients("float[2,n,3] a, float[m,1] b", "y = Mul (a, b)", torch.mul, sizes=sizes)


def ints(name, *values):
    return f"{name} = Constant <value = int64[{len(values)}] {{{', '.join(map(str, values))}}}> () "


def number(name, value):
    return f"{name} = Constant <value = float {{{value}}}> () "


END = 2**63 - 1
BODIES = [
    ("y = Mul (x, x)", lambda x: x * x),
    (number("p", 2) + "y = Pow (x, p)", lambda x: x**2),
    (ints("p", 3) + "y = Pow (x, p)", lambda x: x**3),
    (number("a", -1) + number("b", 0) + "y = Clip (x, a, b)", lambda x: x.clamp(-1, 0)),
    (number("a", 0) + "y = Clip (x, a)", lambda x: x.clamp(min=0)),
    (number("b", 1) + "y = Clip (x, , b)", lambda x: x.clamp(max=1)),
    ("y = ThresholdedRelu (x)", lambda x: F.threshold(x, 1, 0)),
    ("h = Cast <to = 11> (x) s = Sin (h) y = CastLike (s, x)", torch.sin),
    (ints("s", -1, 1) + "y = Reshape (x, s)", lambda x: x.reshape(-1, 1)),
    (ints("a", 1) + "u = Unsqueeze (x, a) y = Squeeze (u, a)", lambda x: x),
    (ints("s", 2, 1, 1) + "y = Expand (x, s)", lambda x: x.expand(2, -1, -1)),
    (ints("r", 2, 3) + "y = Tile (x, r)", lambda x: x.repeat(2, 3)),
    ("s = Sin (x) y = Concat <axis = -1> (x, s, x)", lambda x: torch.cat([x, x.sin(), x], 1)),
    ("y, rest = Split <axis = 1, num_outputs = 2> (x)", lambda x: x[:, :3]),
    (ints("a", 1, -4) + ints("b", END, -1) + "y = Slice (x, a, b)", lambda x: x[1:, -4:-1]),
    (ints("a", 7) + ints("b", 9) + "y = Slice (x, a, b)", lambda x: x[7:9]),
    (
        ints("a", -1, 1) + ints("b", -END, END) + ints("d", 0, 1) + ints("s", -1, 2)
        + "y = Slice (x, a, b, d, s)",
        lambda x: x.flip(0)[:, 1::2],
    ),
    (ints("p", 1, -1, 0, 2) + "y = Pad (x, p)", lambda x: F.pad(x, (-1, 2, 1, 0))),
    *(
        (
            ints("p", 0, 2, 0, 1) + f'y = Pad <mode = "{mode}"> (x, p)',
            lambda x, mode=theirs: F.pad(x, (2, 1), mode),
        )
        for mode, theirs in [("edge", "replicate"), ("reflect", "reflect"), ("wrap", "circular")]
    ),
    (ints("a", 1) + "y = CumSum (x, a)", lambda x: x.cumsum(1)),
    (
        ints("a", 0) + "y = CumSum <exclusive = 1, reverse = 1> (x, a)",
        lambda x: x.flip(0).cumsum(0).flip(0) - x,
    ),
    (ints("k", 2) + "y, i = TopK (x, k)", lambda x: x.topk(2).values),
]  # fmt: skip


@pytest.mark.parametrize(("body", "function"), BODIES, ids=[b.split("() ")[-1] for b, _ in BODIES])
def test_small_graphs(body, function):
    check_gradients(X, body, function, feed={"x": SPREAD})


def test_operands_that_are_seldom_trained():
    check_gradients(
        f"{X}, float[m] s, float low, float high, float fill",
        ints("p", 1, 0, 0, 0) + "a = PRelu (x, s) c = Clip (a, low, high) y = Pad (c, p, fill)",
        lambda x, s, low, high, fill: torch.cat(
            [fill.expand(1, 5), F.prelu(x, s).clamp(low, high)]
        ),
        feed={"x": SPREAD, "low": -0.3, "high": 2},
    )


def test_swish():
    check_gradients(X, "y = Swish <alpha = 2.0> (x)", lambda x: x * (2 * x).sigmoid(), opset=24)


def test_slice_with_bounds_that_only_the_run_knows():
    inputs, feed = f"{X}, int32[1] a, int32[1] b", {"a": [1], "b": [-1]}
    check_gradients(inputs, "y = Slice (x, a, b)", lambda x, a, b: x[1:-1], feed=feed)


def test_where_hides_the_gradient_of_what_it_does_not_choose():
    check_gradients(
        f"{X}, float[m] z, bool[n,1] c",
        "w = Where (c, x, z) y = Sin (w)",
        lambda x, z, c: torch.where(c, x, z).sin(),
        feed={"c": [[True], [False], [True]]},
    )


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("Sum", torch.sum),
        ("Mean", torch.mean),
        ("Max", torch.amax),
        ("Min", torch.amin),
        ("Prod", torch.prod),
        ("LogSumExp", torch.logsumexp),
        ("LogSum", lambda x, *dims: x.sum(*dims).log()),
        ("SumSquare", lambda x, *dims: x.square().sum(*dims)),
        ("L1", lambda x, *dims: x.abs().sum(*dims)),
        ("L2", lambda x, *dims: x.norm(2, *dims)),
    ],
)
def test_reductions(op, function):
    feed = {"x": [[0, 2, 2, 1, 0.5], [0, 0, 1, 3, -1], [1, 2, -1, 0.5, 0.25]]}  # ties and zeros
    body = ints("a", -1) + f"y = Reduce{op} <keepdims = 0> (x, a) z = Reduce{op} (x)"
    check_gradients(
        X, body, lambda x: (function(x, 1), function(x.flatten(), 0)), feed=feed, outputs="y,z"
    )


IMAGE = "float[n,4,h,w] x"
IMAGE_SIZES = [{"n": 2, "h": 7, "w": 9}, {"n": 3, "h": 8, "w": 6}]


@pytest.mark.parametrize(
    ("op", "opset", "function"),
    [
        ("InstanceNormalization", 20, lambda x, s, c: F.instance_norm(x, weight=s, bias=c)),
        ("GroupNormalization <num_groups = 2>", 21, lambda x, s, c: F.group_norm(x, 2, s, c)),
    ],
)
def test_normalization_by_channel(op, opset, function):
    inputs = f"{IMAGE}, float[4] s, float[4] c"
    check_gradients(inputs, f"y = {op} (x, s, c)", function, sizes=IMAGE_SIZES[:1], opset=opset)


@pytest.mark.parametrize(("op", "opset"), [("RMS", 23), ("SimplifiedLayer", 20)])
def test_root_mean_square_normalization(op, opset):
    check_gradients(
        "float[n,m,4] x, float[4] w",
        f"y = {op}Normalization <epsilon = 0.1> (x, w)",
        lambda x, w: F.rms_norm(x, [4], w, 0.1),
        outputs="float[n,m,4] y",
        opset=opset,
    )


@pytest.mark.parametrize("training", [False, True])
def test_batch_normalization(training):
    def normalize(x, s, c, mean, var):
        if training:
            return F.batch_norm(x, None, None, s, c, True)
        return ((x.movedim(1, -1) - mean) / (var + 1e-5).sqrt() * s + c).movedim(-1, 1)

    check_gradients(
        f"{IMAGE}, float[4] s, float[4] c, float[4] mean, float[4] var",
        f"y{', a, b' * training} = BatchNormalization <training_mode = {training:d}>"
        "(x, s, c, mean, var)",
        normalize,
        sizes=IMAGE_SIZES[:1],
        feed={"var": [1, 2, 3, 0.5]},
    )


@pytest.mark.parametrize("op", ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"])
@pytest.mark.parametrize("labels", [[[4, 1], [1, 1], [0, 3]], [[1, 1]] * 3])
def test_losses_with_class_weights_and_ignored_labels(op, labels):
    loss = F.cross_entropy if op.startswith("Softmax") else F.nll_loss
    reduction = "mean" if np.ptp(labels) else "sum"
    check_gradients(
        "float[n,m,2] x, int32[n,2] t, float[m] w",
        f'y = {op} <ignore_index = 1, reduction = "{reduction}"> (x, t, w)',
        lambda x, t, w: loss(x, t.long(), w, ignore_index=1, reduction=reduction),
        feed={"t": labels, "w": [1, 2, 3, 4, 0.5]},
        wrt=["x"],
    )


def test_cross_entropy_whose_log_probabilities_are_used():
    check_gradients(
        f"{X}, int64[n] t",
        "y, z = SoftmaxCrossEntropyLoss (x, t)",
        lambda x, t: (F.cross_entropy(x, t), x.log_softmax(1)),
        feed={"t": [4, 1, 0]},
        outputs="y,z",
    )


@pytest.mark.parametrize(
    ("op", "shape", "at", "function"),
    [
        (
            "GatherElements <axis = 1>",
            "2,3,2",
            [[[0, 4]] * 3, [[-1, 2]] * 3],
            lambda x, i: x.gather(1, i % 5),
        ),
        ("GatherND", "3,2", [[0, 1], [-1, -2], [0, 1]], lambda x, i: x[i[:, 0], i[:, 1]]),
        ("GatherND <batch_dims = 1>", "n,2,1", [[[1], [1]]] * 3, lambda x, i: x[:, [1, 1]]),
    ],
)
def test_other_gathers(op, shape, at, function):
    inputs = f"float[n,m,k] x, int64[{shape}] i"
    check_gradients(inputs, f"y = {op} (x, i)", function, feed={"i": at})


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_scatters(reduction):
    adds = reduction == "add"
    check_gradients(
        f"{X}, int64[2,1] i, float[2,m] u, float[2,1] v",
        f'y = ScatterND <reduction = "{reduction}"> (x, i, u) '
        f'z = ScatterElements <reduction = "{reduction}", axis = 1> (x, i, v)',
        lambda x, i, u, v: (
            x.index_put([i[:, 0]], u, adds),
            x.scatter_add(1, i, v) if adds else x.scatter(1, i, v),
        ),
        feed={"i": [[2], [0]]},
        outputs="y,z",
    )


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bij,bjk->bik", ["2,n,m", "2,m,k"]),
        ("...ij,...jk", ["3,2,n,m", "3,1,m,k"]),
        ("ij,k,jl->i", ["n,m", "k", "m,2"]),
        ("ij->j", ["n,m"]),
    ],
)
def test_einsum(equation, shapes):
    names = "abc"[: len(shapes)]
    check_gradients(
        ", ".join(f"float[{shape}] {name}" for shape, name in zip(shapes, names, strict=True)),
        f'y = Einsum <equation = "{equation}"> ({", ".join(names)})',
        lambda *operands: torch.einsum(equation, *operands),
    )


def same_padding(x, w, c):
    sides = [
        max((-(-n // 2) - 1) * 2 + taps - n, 0) for n, taps in zip(x.shape[2:], (3, 2), strict=True)
    ]
    halves = [half for side in sides[::-1] for half in (side // 2, side - side // 2)]
    return F.conv2d(F.pad(x, halves), w, c, stride=2)


@pytest.mark.parametrize(
    ("op", "kernel", "function"),
    [
        ("Conv", "6,4,1,1", F.conv2d),
        ("Conv <strides = [2, 2]>", "6,4,1,1", partial(F.conv2d, stride=2)),
        ("Conv <pads = [1, 2, 1, 2]>", "6,4,3,2", partial(F.conv2d, padding=(1, 2))),
        (
            "Conv <strides = [2, 3], dilations = [2, 1], group = 2, pads = [1, 0, 1, 0]>",
            "6,2,3,2",
            partial(F.conv2d, stride=(2, 3), dilation=(2, 1), groups=2, padding=(1, 0)),
        ),
        ('Conv <strides = [2, 2], auto_pad = "SAME_UPPER">', "6,4,3,2", same_padding),
        (
            "ConvTranspose <strides = [2, 3], pads = [1, 0, 1, 0], output_padding = [1, 2], group = 2>",
            "4,3,3,2",
            partial(
                F.conv_transpose2d, stride=(2, 3), padding=(1, 0), output_padding=(1, 2), groups=2
            ),
        ),
    ],
)
def test_convolutions(op, kernel, function):
    inputs = f"{IMAGE}, float[{kernel}] k, float[6] c"
    check_gradients(inputs, f"y = {op} (x, k, c)", function, sizes=IMAGE_SIZES)


@pytest.mark.parametrize(("space", "function"), [("7", F.conv1d), ("5,4,7", F.conv3d)])
def test_convolutions_of_fixed_sizes_in_other_ranks(space, function):
    count = space.count(",") + 1
    check_gradients(
        f"float[n,2,{space}] x, float[3,2{',2' * count}] k",
        f"y = Conv <strides = {[2] * count}> (x, k)",
        partial(function, stride=2),
    )


POOL = "kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 1, 1]"
THEIR_POOL = {"kernel_size": (3, 2), "stride": 2, "padding": 1}


@pytest.mark.parametrize(
    ("body", "function"),
    [
        (f"y = MaxPool <{POOL}> (x)", partial(F.max_pool2d, **THEIR_POOL)),
        (
            f"r = Relu (x) s = Sign (r) t = Mul (r, s) y = MaxPool <{POOL}, ceil_mode = 1, dilations = [2, 1]> (t)",
            lambda x: F.max_pool2d(x.relu(), **THEIR_POOL, ceil_mode=True, dilation=(2, 1)),
        ),
        (
            f"y = AveragePool <{POOL}> (x)",
            partial(F.avg_pool2d, **THEIR_POOL, count_include_pad=False),
        ),
        (
            f"y = AveragePool <{POOL}, count_include_pad = 1, ceil_mode = 1> (x)",
            partial(F.avg_pool2d, **THEIR_POOL, ceil_mode=True),
        ),
        ("y = GlobalAveragePool (x)", lambda x: x.mean((2, 3))),
        ("y = GlobalMaxPool (x)", lambda x: x.amax((2, 3))),
        ('y = DepthToSpace <blocksize = 2, mode = "CRD"> (x)', lambda x: F.pixel_shuffle(x, 2)),
        ("d = DepthToSpace <blocksize = 2> (x) y = SpaceToDepth <blocksize = 2> (d)", lambda x: x),
        (
            "y = MeanVarianceNormalization (x)",
            lambda x: F.batch_norm(x, None, None, training=True, eps=1e-12),
        ),
        (
            "s = Constant <value = float[4] {1, 1, 2, 3}> () "
            'y = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (x, , s)',
            partial(F.interpolate, scale_factor=(2, 3)),
        ),
        *(
            (
                ints("s", 5, 11) + f'y = Resize <mode = "{mode}", axes = [2, 3]> (x, , , s)',
                partial(F.interpolate, size=(5, 11), mode=f"bi{mode}"),
            )
            for mode in ["linear", "cubic"]
        ),
    ],
)
def test_images(body, function):
    check_gradients(IMAGE, body, function, sizes=IMAGE_SIZES)


attend = partial(F.scaled_dot_product_attention, enable_gqa=True)
HEADS = "float[n,4,m,6] q, float[n,2,k,6] key, float[n,2,k,3] v"


def test_causal_attention_with_grouped_heads():
    body = "y = Attention <is_causal = 1, scale = 0.3> (q, key, v)"
    check_gradients(HEADS, body, partial(attend, is_causal=True, scale=0.3), opset=23)


@pytest.mark.parametrize("kind", ["bool", "float"])
def test_attention_with_a_mask_that_hides_a_whole_row(kind):
    seen = np.tri(5, 4, -1, bool)
    mask = seen if kind == "bool" else np.where(seen, SPREAD.flat[:4], -np.inf)
    inputs, body = f"{HEADS}, {kind}[m,k] mask", "y = Attention (q, key, v, mask)"
    check_gradients(inputs, body, attend, feed={"mask": mask}, opset=23)


def test_packed_attention_with_a_cache_and_a_cap():
    def function(q, key, v, past_key, past_v):
        q, key, v = (x.unflatten(-1, (2, 3)).transpose(1, 2) for x in (q, key, v))
        key, v = torch.cat([past_key, key], 2), torch.cat([past_v, v], 2)
        scores = 2 * torch.tanh(q @ key.mT / 3**0.5 / 2)
        scores = scores.masked_fill(~torch.ones(5, 9).tril(4).bool(), -torch.inf)
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2), key

    check_gradients(
        "float[n,m,6] q, float[n,m,6] key, float[n,m,6] v, float[n,2,k,3] a, float[n,2,k,3] b",
        "y, z, w = Attention <q_num_heads = 2, kv_num_heads = 2, softcap = 2.0, is_causal = 1>"
        "(q, key, v, , a, b)",
        function,
        opset=23,
        outputs="y,z",
    )


def test_rotary_embedding():
    def rotate(x, cos, sin, at):
        (a, b, rest), cos, sin = x.split(2, -1), cos[at][:, None], sin[at][:, None]
        return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], -1)

    check_gradients(
        "float[n,2,m,6] x, float[9,2] cos, float[9,2] sin, int64[n,m] at",
        "y = RotaryEmbedding <rotary_embedding_dim = 4> (x, cos, sin, at)",
        rotate,
        feed={"at": np.arange(15).reshape(3, 5) % 9},
        opset=23,
        wrt=["x"],
    )
