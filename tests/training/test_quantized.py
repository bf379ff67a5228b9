"""Quantized files train as torch does on their dequantized weights, and stay quantized."""

import ml_dtypes
import numpy as np
import onnx
import pytest

pytest.importorskip("torch")

import torch
from onnxruntime.quantization import QuantType, quantize_dynamic

import graphshard
from graphshard.format import ops
from tests.autodiff.test_quantization import declared, normal, pack
from tests.harness import make_model, run_stock
from tests.training.peaks import growth
from tests.training.reference import curve, weights_of
from tests.training.test_programs import collectives, compiled, share

WIDTH, HIDDEN = 32, 128


def n_bits(random, name, x, depth, columns):
    """A linear layer's nodes, their weights, and the matrix that they stand for."""
    codes = random.integers(16, size=(columns, depth // 16, 16))
    zeros = random.integers(16, size=codes.shape[:2])
    scales = normal(random, *zeros.shape, scale=0.02)
    text = f"""{name} = com.microsoft.MatMulNBits <K = {depth}, N = {columns}, bits = 4,
        block_size = 16, accuracy_level = 4> ({x}, {name}_w, {name}_s, {name}_z)"""
    matrix = ((codes - zeros[..., None]) * scales[..., None]).reshape(columns, depth).T
    return text, {"w": pack(codes, 4), "s": scales, "z": pack(zeros, 4)}, matrix


def int8(text):
    def layer(random, name, x, depth, columns):
        codes = random.integers(-60, 60, size=(depth, columns), dtype=np.int8)
        zeros = random.integers(-9, 9, size=columns, dtype=np.int8)
        scales = np.abs(normal(random, columns, scale=0.004))
        arrays = {"w": codes, "s": scales, "z": zeros}
        return text.replace("@", name).replace("$", x), arrays, (codes - zeros) * scales

    return layer


ROUNDED = "@_q, @_qs, @_qz = DynamicQuantizeLinear ($)  "
LAYERS = {
    "n_bits": n_bits,
    "qdq": int8("@_d = DequantizeLinear (@_w, @_s, @_z)  @ = MatMul ($, @_d)"),
    "integer": int8(
        ROUNDED + "@_i = MatMulInteger (@_q, @_w, @_qz, @_z)  @_f = Cast <to = 1> (@_i)"
        "  @_both = Mul (@_qs, @_s)  @ = Mul (@_f, @_both)"
    ),
    "to_float": int8(
        ROUNDED + "@ = com.microsoft.MatMulIntegerToFloat (@_q, @_w, @_qs, @_s, @_qz, @_z)"
    ),
    "fused": int8("@ = com.microsoft.DynamicQuantizeMatMul ($, @_w, @_s, @_z)"),
}


def blocks(path, kinds):
    """Saves a residual MLP of each kind, each with a gain before it. Returns it in torch."""
    random, lines, arrays, matrices = np.random.default_rng(0), [], {}, []
    for at, kind in enumerate(kinds):
        arrays[f"gain{at}"] = 1 + normal(random, WIDTH, scale=0.1)
        lines.append(f"n{at} = Mul (x{at}, gain{at})")
        for name, x, *shape in (
            (f"up{at}", f"n{at}", WIDTH, HIDDEN),
            (f"down{at}", f"t{at}", HIDDEN, WIDTH),
        ):
            text, own, matrix = LAYERS[kind](random, name, x, *shape)
            arrays |= {f"{name}_{key}": array for key, array in own.items()}
            matrices.append(torch.tensor(matrix).float())
            lines += [
                text,
                f"t{at} = Tanh ({name})" if x[0] == "n" else f"x{at + 1} = Add (x{at}, {name})",
            ]
    rows = f"float[batch, seq, {WIDTH}]"
    text = f"g ({rows} x0, {declared(arrays)}) => ({rows} x{len(kinds)}) {{ {'  '.join(lines)} }}"
    onnx.save(make_model(text, list(arrays), arrays, {"batch": 1, "seq": 1})[0], path)
    gains = [torch.tensor(arrays[f"gain{at}"], requires_grad=True) for at in range(len(kinds))]

    def forward(x):
        for gain, up, down in zip(gains, matrices[::2], matrices[1::2], strict=True):
            x = x + (x * gain @ up).tanh() @ down
        return x

    return forward, gains


def assert_step(source, forward, weights, batch, tolerance=1e-4, **options):
    """One step of SGD changes `weights`, by name, as in torch, and no other weight."""
    x, labels = map(torch.tensor, batch.values())
    loss = torch.nn.functional.mse_loss(forward(x), labels)
    gradients = dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))
    output = source.with_name("out.onnx")
    with graphshard.Trainer(source, loss="mse", optimizer="sgd", lr=1, **options) as trainer:
        assert trainer.step(batch).loss == pytest.approx(loss.item(), rel=tolerance)
        evaluated = trainer.evaluate(batch)
        trainer.save(output)
    before, after = weights_of(source), weights_of(output)
    assert before.keys() == after.keys()
    for name in before.keys() - weights.keys():
        np.testing.assert_array_equal(after[name], before[name], strict=True)
    for name, gradient in gradients.items():
        limit = tolerance * gradient.abs().max().item()
        np.testing.assert_allclose(before[name] - after[name], gradient, rtol=0, atol=limit)
    # Of all roundings, evaluation has those that are ops, and none that a kernel chooses.
    name, saved = next(iter(batch)), onnx.load(output)
    for attribute in (each for node in saved.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    parts = np.array_split(batch[name], options.get("accumulate", 1))  # each has its own scale
    y = np.concatenate(
        [y for part in parts for y in run_stock(saved, {name: part}, False).values()]
    )
    assert evaluated == pytest.approx(np.mean((y - batch["labels"]) ** 2), rel=5e-4)


@pytest.mark.parametrize(
    ("mesh", "accumulate"),
    [("tp=2", 1), *(pytest.param(mesh, 2, marks=pytest.mark.full) for mesh in ("fsdp=2", "pp=2"))],
)
def test_a_step_is_torchs_on_the_dequantized_weights(tmp_path, mesh, accumulate):
    forward, gains = blocks(tmp_path / "in.onnx", LAYERS)
    random = np.random.default_rng(1)
    batch = {name: normal(random, 5, 3, WIDTH) for name in ("x0", "labels")}
    weights = {f"gain{at}": gain for at, gain in enumerate(gains)}
    assert_step(tmp_path / "in.onnx", forward, weights, batch, mesh=mesh, accumulate=accumulate)


@pytest.mark.parametrize("kind", LAYERS)
def test_tp_gathers_nothing_and_fsdp_gathers_codes(tmp_path, kind):
    blocks(source := tmp_path / "in.onnx", [kind])
    engine = compiled(source, "tp=2", loss="mse")
    assert [node.op_type for node in collectives(engine.compiled.shipped)] == ["AllReduce"] * 2
    assert [share(engine.compiled.weights[name].spec) for name in ("up0_w", "down0_w")] == [0.5] * 2
    reasons = {weight.name: weight.frozen for weight in engine._task.weights}
    assert reasons.pop("gain0") is None
    assert set(reasons.values()) == {"quantized"}

    moves = collectives(compiled(source, "fsdp=2", loss="mse").compiled.shipped)
    gathered = [ops.metadata(n)[ops.CARRIES] for n in moves if n.op_type == "AllGather"]
    assert [name for name in gathered if name.endswith("_w")] == [
        "up0_w",
        "down0_w",
        "down0_w",
        "up0_w",
    ]
    assert all(name[-2:] in ("_w", "_s") for name in gathered)


SPEECH = """g (float[batch, 2, seq] x, float[8,2,3] filters, float[8] shift, float[1,32,8] w,
    float[1,32,8] r, float[8,24] qkv, float[24] qkv_bias) => (float[batch, seq, 8] y) {
    c = Conv <pads = [1, 1]> (x, filters, shift)  t = Transpose <perm = [2, 0, 1]> (c)
    h = LSTM <hidden_size = 8> (t, w, r)  axes = Constant <value_ints = [1]> ()
    s = Squeeze (h, axes)  rows = Transpose <perm = [1, 0, 2]> (s)
    y = com.microsoft.Attention <num_heads = 2> (rows, qkv, qkv_bias) }"""


def test_what_quantize_dynamic_makes_of_conv_lstm_and_attention(tmp_path):
    weights = "filters shift w r qkv qkv_bias"
    model, feed = make_model(SPEECH, weights, sizes={"batch": 3, "seq": 5})
    source, floats = tmp_path / "in.onnx", {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(model, source, weight_type=QuantType.QUInt8, extra_options=floats)
    kinds = {node.op_type for node in onnx.load(source).graph.node}
    assert kinds >= {"ConvInteger", "DynamicQuantizeLSTM", "QAttention"}
    stored = {name: torch.tensor(array).float() for name, array in weights_of(source).items()}
    filters, w, r, qkv = (
        (stored[f"{name}_quantized"] - stored[f"{name}_zero_point"]) * stored[f"{name}_scale"]
        for name in ("filters", "w", "r", "qkv")
    )
    trained = {name: stored[name].requires_grad_() for name in ("shift", "qkv_bias")}

    def forward(x):
        steps = torch.conv1d(x, filters, trained["shift"], padding=1).permute(2, 0, 1)
        zeros, cell = torch.zeros(1, 3, 8), [each[0].T.unflatten(0, (4, 8)) for each in (w, r)]
        cell = [each[[0, 2, 3, 1]].flatten(0, 1) for each in cell]
        rows = torch.lstm(steps, (zeros, zeros), cell, False, 1, 0, True, False, False)[0]
        heads = (rows @ qkv + trained["qkv_bias"]).unflatten(2, (3, 2, 4)).permute(2, 1, 3, 0, 4)
        return torch.nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)

    batch = feed | {"labels": normal(np.random.default_rng(0), 3, 5, 8)}
    assert_step(source, forward, trained, batch, mesh="dp=2")


@pytest.mark.parametrize(("kind", "low", "zeros"), [("int4", -8, False), ("uint4", 0, True)])
def test_weights_of_four_bit_types(tmp_path, kind, low, zeros):
    random, dtype = np.random.default_rng(0), getattr(ml_dtypes, kind)
    arrays, real = {"gain": 1 + normal(random, 64, scale=0.1)}, {}
    for name in "table", "w":
        codes, points = (random.integers(low, low + 16, size=(64, n)) for n in (64, 2))
        scales = normal(random, 64, 2, scale=0.1)
        arrays |= {name: codes.astype(dtype), f"{name}_s": scales}
        arrays |= {f"{name}_z": points.astype(dtype)} if zeros else {}
        real[name] = torch.tensor((codes - zeros * points.repeat(32, 1)) * scales.repeat(32, 1))
    text = f"""g (int64[batch] ids, {declared(arrays)}) => (float[batch, 64] y) {{
        x = com.microsoft.GatherBlockQuantized <block_size = 32> (table, ids, table_s{", table_z" * zeros})
        d = DequantizeLinear <block_size = 32> (w, w_s{", w_z" * zeros})
        h = Mul (x, gain)  y = MatMul (h, d) }}"""
    model, _ = make_model(text, list(arrays), arrays, {"batch": 1}, opset=21)
    onnx.save(model, source := tmp_path / "in.onnx")
    gain = torch.tensor(arrays["gain"], requires_grad=True)
    batch = {"ids": np.array([3, 60, 7]), "labels": normal(random, 3, 64)}

    def forward(ids):
        return ((real["table"][ids] * gain) @ real["w"]).float()

    assert_step(source, forward, {"gain": gain}, batch, mesh="fsdp=2" if zeros else "dp=1")


@pytest.mark.full
@pytest.mark.parametrize(("name", "loss"), [("minilm_int8", "mse"), ("genai_int4", "causal-lm")])
def test_a_published_file_trains_alike_on_two_meshes(corpus, tmp_path, name, loss):
    source, output = corpus(name) / "model.onnx", tmp_path / "out.onnx"
    ids = np.random.default_rng(0).integers(1000, 2000, size=(2, 6))
    batch = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}
    if loss == "mse":
        batch |= {"token_type_ids": ids * 0, "labels": np.ones((2, 6, 384), np.float32)}
    curves, size = [], sum(array.nbytes for array in weights_of(source).values())
    for mesh in {"minilm_int8": ("dp=2", "pp=2"), "genai_int4": ("fsdp=2", "tp=2")}[name]:
        with graphshard.Trainer(source, mesh=mesh, loss=loss, lr=2e-3, optimizer="sgd") as trainer:
            steps = []
            grown = growth(lambda: steps.extend(vars(trainer.step(batch)) for _ in range(2)))  # noqa: B023
            assert grown < 2 * size  # in float32, the weights take four to eight times that
            curves.append(curve(steps))
            trainer.save(output)
    np.testing.assert_allclose(*curves, rtol=1e-3)
    assert curves[0][1, 0] < curves[0][0, 0]
    before, after = weights_of(source), weights_of(output)
    changed = {key for key in before if not np.array_equal(before[key], after[key])}
    assert changed and changed <= {weight.name for weight in trainer.weights if not weight.frozen}
    assert not any("quantized" in key or "scale" in key or "Q4" in key for key in changed)
    feed = dict(np.load(corpus(name) / "inputs.npz"))
    old, new = (next(iter(run_stock(path, feed).values())) for path in (source, output))
    assert np.isfinite(new).all() and not np.array_equal(old, new)
