"""Each gradient rule against torch autograd, with dynamic sizes."""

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
