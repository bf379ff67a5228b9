"""Small models that are written twice, in torch and in ONNX's text form, with the same weights."""

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH, HEADS, POSITIONS = 23, 24, 3, 16


def save(path, text, weights=(), **options):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {text}')
    for name, array in dict(weights).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    onnx.save(model, path, **options)
    return path


class Toy(nn.Module):
    def __init__(self, **shapes):
        super().__init__()
        random = torch.Generator().manual_seed(0)
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(0.3 * torch.randn(shape, generator=random)))

    def export(self, path, **options):
        return save(path, self.text, self.state_dict(), **options)


class Mlp(Toy):
    text = """mlp (float[batch, 16] x) => (float[batch, 5] y) <float half = {0.5}> {
        a = Gemm (x, w1, b1)  h = Tanh (a)  o = MatMul (h, w2)  s = Mul (o, half)  y = Add (s, b2)
    }"""

    def __init__(self):
        super().__init__(w1=(16, 60), b1=60, w2=(60, 5), b2=5)

    def forward(self, x):
        return torch.tanh(x @ self.w1 + self.b1) @ self.w2 * 0.5 + self.b2

    @staticmethod
    def data(rows, seed=0):
        random = np.random.default_rng(seed)
        return {
            "x": random.normal(size=(rows, 16)).astype("f"),
            "labels": random.integers(5, size=rows),
        }


class Decoder(Toy):
    """One block with three heads, a tied table, and positions sliced by the run-time length."""

    def __init__(self, dropout=0.0):
        square = WIDTH, WIDTH
        super().__init__(
            table=(VOCABULARY, WIDTH),
            positions=(POSITIONS, WIDTH),
            **dict.fromkeys(("wq", "wk", "wv", "wo"), square),
            up=(WIDTH, 40),
            down=(40, WIDTH),
            gain=WIDTH,
            bias=WIDTH,
        )
        self.register_buffer("mask", torch.full((POSITIONS, POSITIONS), -1e9).triu(1))
        self.text = f"""decoder (int64[batch, seq] ids) => (float[batch, seq, {VOCABULARY}] logits)
        <int64[1] zero = {{0}}, int64[2] zeros = {{0, 0}}, int64[4] split = {{0, 0, {HEADS}, 8}},
         int64[3] join = {{0, 0, {WIDTH}}}, float scale = {{0.25}}, float ratio = {{{dropout}}},
         bool training = {{1}}> {{
            length = Shape <start = 1> (ids)  lengths = Concat <axis = 0> (length, length)
            own = Slice (positions, zero, length)  causal = Slice (mask, zeros, lengths)
            tokens = Gather (table, ids)  placed = Add (tokens, own)
            x = Dropout (placed, ratio, training)
            q0 = MatMul (x, wq)  q1 = Reshape (q0, split)  q = Transpose <perm = [0, 2, 1, 3]> (q1)
            k0 = MatMul (x, wk)  k1 = Reshape (k0, split)  k = Transpose <perm = [0, 2, 3, 1]> (k1)
            v0 = MatMul (x, wv)  v1 = Reshape (v0, split)  v = Transpose <perm = [0, 2, 1, 3]> (v1)
            s0 = MatMul (q, k)  s1 = Mul (s0, scale)  s = Add (s1, causal)  p0 = Softmax (s)
            p = Dropout (p0, ratio, training)
            c0 = MatMul (p, v)  c1 = Transpose <perm = [0, 2, 1, 3]> (c0)  c = Reshape (c1, join)
            o = MatMul (c, wo)  h = Add (x, o)
            u0 = MatMul (h, up)  u = Tanh (u0)  d = MatMul (u, down)  e = Add (h, d)
            n = LayerNormalization (e, gain, bias)
            head = Transpose (table)  logits = MatMul (n, head)
        }}"""

    def forward(self, ids):
        length = ids.shape[1]
        x = self.table[ids] + self.positions[:length]
        q, k, v = (
            (x @ w).unflatten(2, (HEADS, 8)).transpose(1, 2) for w in (self.wq, self.wk, self.wv)
        )
        p = (q @ k.mT * 0.25 + self.mask[:length, :length]).softmax(-1)
        h = x + (p @ v).transpose(1, 2).flatten(2) @ self.wo
        e = h + torch.tanh(h @ self.up) @ self.down
        return functional.layer_norm(e, (WIDTH,), self.gain, self.bias) @ self.table.T

    @staticmethod
    def data(rows, seed=0, length=7):
        ids = np.random.default_rng(seed).integers(VOCABULARY, size=(rows, length))
        return {"ids": ids, "labels": ids.copy()}


class Convolutional(Toy):
    text = """convolutional (float[batch, 3, 6, 6] x) => (float[batch, 4] y) {
        c = Conv <pads = [1, 1, 1, 1]> (x, kernel)
        n, new_mean, new_variance = BatchNormalization <training_mode = 1> (c, gain, bias, mean, variance)
        r = Relu (n)  p = GlobalAveragePool (r)  f = Flatten (p)  y = MatMul (f, head)
    }"""

    def __init__(self):
        super().__init__(kernel=(10, 3, 3, 3), gain=10, bias=10, head=(10, 4))
        self.register_buffer("mean", torch.zeros(10))
        self.register_buffer("variance", torch.ones(10))

    def forward(self, x):
        c = functional.conv2d(x, self.kernel, padding=1)
        n = functional.batch_norm(c, self.mean, self.variance, self.gain, self.bias, self.training)
        return n.relu().mean((2, 3)) @ self.head

    @staticmethod
    def data(rows, seed=0):
        random = np.random.default_rng(seed)
        x = random.normal(1, 2, size=(rows, 3, 6, 6)).astype("f")
        return {"x": x, "labels": random.integers(4, size=rows)}
