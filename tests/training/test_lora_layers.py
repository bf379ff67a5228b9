"""Adapters on each kind of linear layer. Most cases write TRAINED from made-up factors."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import graphshard
from graphshard.errors import InputError
from graphshard.plan.syntax import read_plan
from graphshard.training.compile.task import Task
from graphshard.training.settings import Settings
from graphshard.training.sharded_engine import ShardedEngine
from graphshard.training.trained import write_trained
from graphshard.training.worker import windows
from tests.training.reference import weights_of
from tests.training.test_lora import ops_of, read_adapter, run
from tests.training.test_programs import collectives, share
from tests.training.toys import Decoder

RANDOM = np.random.default_rng(0)
X = {"x": RANDOM.normal(size=(6, 32)).astype("f")}
W = RANDOM.normal(size=(32, 24)).astype("f") / 6
CODES = RANDOM.integers(-100, 100, (32, 24)).astype(np.int8)
INT8 = {"w": CODES, "s": np.float32(0.002)}
NBITS = {
    "w": RANDOM.integers(256, size=(24, 2, 8)).astype(np.uint8),
    "s": np.full((24, 2), 0.02, "f"),
}
DYNAMIC = "q, qs, qz = DynamicQuantizeLinear (x)"
# Each computes y from x: the text, the weights, and what the product is multiplied by.
FLOAT = {
    "matmul": ("y = MatMul (x, w)", {"w": W}, 1),
    "transposed": ("t = Transpose (w)  y = MatMul (x, t)", {"w": W.T}, 1),
    "cast": ("t = Cast <to = 1> (w)  y = MatMul (x, t)", {"w": W.astype(np.float16)}, 1),
    "gemm": (
        "t = Transpose (x)  y = Gemm <transA = 1, transB = 1, alpha = 0.5> (t, w, c)",
        {"w": W.T, "c": W[0]},
        0.5,
    ),
    "fused": (
        "t = Transpose (x)  y = com.microsoft.FusedMatMul <transA = 1, alpha = 3.0> (t, w)",
        {"w": W},
        3,
    ),
    "old fused": ("y = com.microsoft.TransposeMatMul <transB = 1> (x, w)", {"w": W.T}, 1),
    "half": (
        "h = Cast <to = 10> (x)  p = MatMul (h, w)  y = Cast <to = 1> (p)",
        {"w": W.astype("e")},
        1,
    ),
    "branches": (
        """y = If (on) <then_branch = a () => (float[b, 24] p) { p = MatMul (x, w) },
                        else_branch = b () => (float[b, 24] q) { q = Gemm (x, w) }>""",
        {"w": W, "on": np.array(False)},
        1,
    ),
}
QUANTIZED = {
    "int4": (
        "y = com.microsoft.MatMulNBits <K = 32, N = 24, bits = 4, block_size = 16> (x, w, s)",
        NBITS,
        1,
    ),
    "qdq": ("t = DequantizeLinear (w, s)  y = MatMul (x, t)", INT8, 1),
    "integer": (
        f"""{DYNAMIC}  i = MatMulInteger (q, w, qz)  f = Cast <to = 1> (i)
        both = Mul (qs, s)  y = Mul (f, both)""",
        INT8,
        1,
    ),
    "to float": (f"{DYNAMIC}  y = com.microsoft.MatMulIntegerToFloat (q, w, qs, s, qz)", INT8, 1),
    "dynamic": ("y = com.microsoft.DynamicQuantizeMatMul (x, w, s)", INT8, 1),
}


def save(path, body, weights, signature="(float[b, 32] x) => (float[b, 24] y)"):
    header = '<ir_version: 8, opset_import: ["" : 18, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    onnx.save(model, path)
    return path


def task_for(source, mesh="dp=1", loss="mse", lora=2, unfreeze=(), **options):
    settings = Settings.checked(loss, lora=lora, **options)
    return Task(source, read_plan(mesh, None, None), None, settings, (), unfreeze)


def write(task, path, adapter=None):
    """TRAINED as if all trained weights had come to random values, which it returns."""
    random, trained = np.random.default_rng(1), (w for w in task.weights if not w.frozen)
    values = {w.name: random.normal(0, 0.2, w.shape).astype("f") for w in trained}
    write_trained(task, path, list(values), lambda name: [values[name].ravel()], adapter)
    return values


def change(values, name, x):
    return 2 * x @ values[f"{name}.lora_A.weight"] @ values[f"{name}.lora_B.weight"]


@pytest.mark.parametrize("kind", [*FLOAT, *QUANTIZED])
def test_each_kind_of_layer_gains_the_product_of_its_factors(folder, kind, monkeypatch):
    monkeypatch.setattr(windows, "PIECE_ELEMENTS", 100)  # pieces end inside rows
    body, weights, alpha = (FLOAT | QUANTIZED)[kind]
    task = task_for(save("in.onnx", body, weights), lora_on="w")
    values = write(task, folder / "out.onnx")
    write(task, folder / "open.onnx", "open.onnx_adapter")
    base, tolerance = run("in.onnx", X), 1e-2 if kind in ("cast", "half") else 1e-5
    expected = base + alpha * change(values, "w", X["x"])
    np.testing.assert_allclose(run("out.onnx", X), expected, atol=tolerance)
    np.testing.assert_allclose(run("open.onnx", X), base, atol=tolerance)
    np.testing.assert_allclose(run("open.onnx", X, "open.onnx_adapter"), expected, atol=tolerance)
    if kind in FLOAT:
        assert ops_of("out.onnx") == ops_of("in.onnx")
    else:
        assert ops_of("out.onnx") == [*ops_of("in.onnx"), "MatMul", "MatMul", "Add"]
        np.testing.assert_array_equal(weights_of("out.onnx")["w"], weights["w"])
    for name in "out.onnx", "open.onnx":  # a further run starts from what the file computes
        again = task_for(name, lora=3, lora_alpha=5, lora_on="w")
        write_trained(again, folder / "again.onnx", [], None)
        np.testing.assert_allclose(run("again.onnx", X), run(name, X), atol=tolerance)
        assert ops_of("again.onnx") == ops_of("out.onnx")
        assert [each.name for each in onnx.load("again.onnx").graph.input] == ["x"]


def test_the_former_name_of_a_fused_product_trains(folder):
    body, weights, _ = FLOAT["old fused"]
    with graphshard.Trainer(save("in.onnx", body, weights), mesh="dp=1", loss="mse") as trainer:
        step = trainer.step(X | {"labels": np.zeros((6, 24))})
    gradient = X["x"].T @ X["x"] @ W * 2 / (6 * 24)
    assert step.grad_norm == pytest.approx(np.linalg.norm(gradient), rel=1e-5)


@pytest.mark.parametrize("unfreeze", [(), ["table"]])
def test_a_tied_weight_does_not_change_for_its_other_readers(folder, unfreeze):
    body = "h = Gather (table, ids)  t = Transpose (table)  y = MatMul (h, t)"
    source = save("in.onnx", body, {"table": W}, "(int64[b] ids) => (float[b, 32] y)")
    with pytest.raises(InputError, match="give --lora-on 'table'"):
        task_for(source)
    values = write(task_for(source, lora_on="table", unfreeze=unfreeze), folder / "out.onnx")
    table = values.get("table", W)
    expected = table[:5] @ table.T + change(values, "table", table[:5])
    np.testing.assert_allclose(run("out.onnx", {"ids": np.arange(5)}), expected, atol=1e-5)
    assert ops_of("out.onnx") == ops_of("in.onnx")


def test_the_end_of_a_block_is_no_last_projection(folder):
    body = "u = MatMul (x, up)  h = Relu (u)  d = MatMul (h, down)  y = Add (x, d)"
    source = save("in.onnx", body, {"up": W, "down": W.T}, "(float[b, 32] x) => (float[b, 32] y)")
    assert [adapter.name for adapter in task_for(source).adapters.all] == ["up", "down"]


@pytest.mark.parametrize("quantized", [False, True])
def test_a_fused_attention_trains_beside_its_packed_weight(folder, quantized):
    body, weights = "y = com.microsoft.Attention <num_heads = 2> (x, w, c, mask)", {"w": W}
    if quantized:
        body = f"{DYNAMIC} y = com.microsoft.QAttention <num_heads = 2> (q, w, c, qs, s, mask, qz)"
        weights = INT8
    signature = "(float[b, t, 32] x, int32[b, t] mask) => (float[b, t, 8] y)"
    source = save("in.onnx", body, weights | {"c": W[0]}, signature)
    batch = {"x": X["x"].reshape(2, 3, 32), "mask": np.array([[1, 1, 1], [1, 1, 0]], np.int32)}
    batch["labels"] = np.zeros((2, 3, 8), "f")
    with graphshard.Trainer(source, loss="mse", lora=2, lora_on="w", lr=0.02) as trainer:
        first = trainer.evaluate(batch)
        for _ in range(5):
            trainer.step(batch)
        trainer.save("out.onnx")
        trainer.save("open.onnx", "open.onnx_adapter")
        last = trainer.evaluate(batch)
    assert last < 0.8 * first
    found = run("in.onnx", batch), run("open.onnx", batch)
    found += run("out.onnx", batch), run("open.onnx", batch, "open.onnx_adapter")
    losses = [np.square(y).mean() for y in found]
    np.testing.assert_allclose(losses, [first, first, last, last], rtol=1e-4)
    assert ("Attention" in ops_of("out.onnx")) != quantized


def test_the_start_follows_the_seed_alone(folder):
    source = Decoder().export("in.onnx")
    starts = []
    for mesh, seed in ("dp=1", 1), ("tp=2", 1), ("dp=1", 2):
        task = task_for(source, mesh, "causal-lm", seed=seed)
        write_trained(task, folder / "out.onnx", [], None, "start.onnx_adapter")
        starts.append(read_adapter("start.onnx_adapter"))
    first, same, other = (start["wq.lora_A.weight"] for start in starts)
    np.testing.assert_array_equal(first, same)
    assert (first != other).all()
    assert (first != starts[0]["wk.lora_A.weight"]).all()


def test_under_tp_adapters_split_with_their_layers_and_send_nothing(folder):
    source = Decoder().export("in.onnx")
    tasks = [task_for(source, "tp=3", "causal-lm", lora, ["positions"]) for lora in (None, 2)]
    plain, engine = (ShardedEngine(task, None, lambda *_: None) for task in tasks)
    assert not tasks[1].fallbacks
    sent = [[n.op_type for n in collectives(e.compiled.shipped)] for e in (plain, engine)]
    assert sent[0] == sent[1]
    ((_, reduce, *_),) = engine.buckets
    assert [node.op_type for node in collectives(reduce)] == ["AllReduce"]
    shares = {name: share(weight.spec) for name, weight in engine.compiled.weights.items()}
    for layer, factor in zip(("wq", "wk", "wv", "wo", "up", "down"), "BBBABA", strict=True):
        assert shares[f"{layer}.lora_{factor}.weight"] == shares[layer] < 0.4


def test_float16_adapters_send_nothing_either(folder):
    body = """a = Add (x, c)  u = MatMul (a, up)  h = Tanh (u)  d = MatMul (h, down)
        y = Add (x, d)"""
    weights = {"c": W[:, 0], "up": W, "down": W.T}
    weights = {name: array.astype(np.float16) for name, array in weights.items()}
    source = save("in.onnx", body, weights, "(float16[b, 32] x) => (float16[b, 32] y)")
    engine = ShardedEngine(task_for(source, "tp=2", unfreeze=["c"]), None, lambda *_: None)
    assert [node.op_type for node in collectives(engine.compiled.shipped)] == ["AllReduce"] * 2


def test_a_model_that_carries_adapters_is_another_model(folder):
    task = task_for(save("in.onnx", *QUANTIZED["int4"][:2]), lora_on="w")
    write(task, folder / "out.onnx")
    assert task_for("out.onnx", lora_on="w").identity != task.identity


def test_a_failed_write_leaves_neither_file(folder, monkeypatch):
    task = task_for(save("in.onnx", *FLOAT["matmul"][:2]), lora_on="w")
    with pytest.raises(InputError, match="cannot write"):
        write(task, folder / "gone" / "out.onnx", "out.onnx_adapter")
    monkeypatch.setattr(ort.AdapterFormat, "export_adapter", lambda *_: None)  # as on a full disk
    with pytest.raises(InputError, match=r"cannot write out\.onnx_adapter"):
        write(task, folder / "out.onnx", "out.onnx_adapter")
    assert [file.name for file in folder.iterdir()] == ["in.onnx"]


@pytest.fixture
def int4_block(folder):
    """As the genai builder writes one: 4 heads of queries and 2 of keys, in one packed weight."""
    layers = {"qkv": (64, 128), "o": (64, 64), "up": (64, 128), "down": (128, 64)}
    random, weights, products = np.random.default_rng(0), {}, {}
    for name, (depth, width) in layers.items():
        weights[name] = random.integers(256, size=(width, depth // 16, 8)).astype(np.uint8)
        weights[f"{name}_s"] = np.full((width, depth // 16), 0.02, "f")
        products[name] = f"com.microsoft.MatMulNBits <K = {depth}, N = {width}, block_size = 16>"
    body = f"""
        shape = Shape (x)  tokens = Gather (shape, one)  total = Cast <to = 6> (tokens)
        packed = {products["qkv"]} (x, qkv, qkv_s)
        a, keys, values = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2>
            (packed, "", "", "", "", last, total)
        p = {products["o"]} (a, o, o_s)  h = Add (x, p)
        u = {products["up"]} (h, up, up_s)  t = Tanh (u)
        d = {products["down"]} (t, down, down_s)  y = Add (h, d)"""
    signature = "(float[b, s, 64] x, int32[b] last) => (float[b, s, 64] y)"
    batch = {"x": random.normal(size=(2, 5, 64)).astype("f"), "last": np.full(2, 4, np.int32)}
    return save("in.onnx", body, weights | {"one": np.array(1)}, signature), batch


@pytest.mark.parametrize("adapter", [None, "out.onnx_adapter"])
def test_a_trained_int4_model_splits_as_the_original_does(int4_block, folder, adapter):
    write(task_for(int4_block[0]), folder / "out.onnx", adapter)
    for name in "in", "out":
        assert not graphshard.rewrite(f"{name}.onnx", f"{name}.tp.onnx", mesh="tp=2").warnings
    sent = [[op for op in ops_of(f"{n}.tp.onnx") if op.startswith("All")] for n in ("in", "out")]
    assert sent == [["AllReduce"] * 2] * 2


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"amp": True, "accumulate": 2}, marks=pytest.mark.full)], ids=str
)
def test_int4_trains_under_tp_to_what_onnxruntime_then_computes(int4_block, options):
    source, batch = int4_block
    batch["labels"] = batch["x"]
    with graphshard.Trainer(source, mesh="tp=2", loss="mse", lora=4, lr=0.01, **options) as trainer:
        losses = [trainer.step(batch).loss for _ in range(8)]
        trainer.save("out.onnx")
        losses.append(trainer.step(batch).loss)
    assert not trainer.fallbacks
    assert losses[-1] < 0.8 * losses[0]
    stock = [np.square(run(name, batch) - batch["x"]).mean() for name in (source, "out.onnx")]
    np.testing.assert_allclose([losses[0], losses[-1]], stock, rtol=1e-2 if options else 1e-4)
