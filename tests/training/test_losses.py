"""The losses against torch's, whatever the parts that a batch is cut into."""

import re

import numpy as np
import onnx
import pytest

from graphshard import InputError, Trainer
from tests.training.reference import weights_of

torch = pytest.importorskip("torch")
F = torch.nn.functional

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(6, 4)).astype("f"), RNG.normal(size=(7, 6)).astype("f")
CLASS_WEIGHTS = np.array([0.5, 3, 1, 2], "f")
# The first micro-batch of three has no label that counts.
Y, MASK = np.array([-100, -100, -100, 1, 3, 0, -100]), np.array([0, 0, 0, 1, 1, 0, 1], "f")
BATCH = {"x": X, "y": Y, "mask": MASK}


def write(folder, body, outputs="float loss", batch="batch", metadata=None):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 20]>
        g (float[{batch}, 6] x, int64[{batch}] y, float[{batch}] mask) => ({outputs})
        <float one = {{1}}, int64[1] first = {{0}}, int64[1] last = {{-1}}> {{
            z = MatMul (x, w)  squares = Mul (z, z)
            each = ReduceMean <keepdims = 0> (squares, last)  kept = Mul (each, mask)
            {body} }}""")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (W, CLASS_WEIGHTS), "wc"))
    for node in (node for node in model.graph.node if node.output == ["t9"]):
        node.metadata_props.add(key="graphshard.role", value="detach")
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, folder / "in.onnx")
    return folder / "in.onnx"


def assert_trains_like(function, source, batch, **options):
    w = torch.tensor(W, requires_grad=True)
    loss = function(torch.tensor(X) @ w, w)
    loss.backward()
    halves = [{name: a[rows] for name, a in batch.items()} for rows in (slice(4), slice(4, 7))]
    with Trainer(source, optimizer="sgd", lr=1, **{"mesh": "dp=1"} | options) as trainer:
        assert trainer.evaluate(halves) == pytest.approx(loss.item(), rel=1e-5)
        assert trainer.step(batch).loss == pytest.approx(loss.item(), rel=1e-5)
        assert trainer.fallbacks == []
        trainer.save(trained := source.with_name("out.onnx"))
    np.testing.assert_allclose(weights_of(trained)["w"], (w - w.grad).detach(), atol=1e-5)
    return trained


def each(z):
    return z.square().mean(-1)


y, mask, class_weights = map(torch.tensor, (Y, MASK, CLASS_WEIGHTS))
ENTROPY = "SoftmaxCrossEntropyLoss <ignore_index = -100>"
SUM, MEAN = "ReduceSum <keepdims = 0>", "ReduceMean <keepdims = 0>"
# Each term is weighed in another way.
TERMS = {
    f"t0 = {ENTROPY} (z, y)": lambda z, w: F.cross_entropy(z, y),
    f"t1 = {ENTROPY} (z, y, c)": lambda z, w: F.cross_entropy(z, y, class_weights),
    f"s = {SUM} (kept)  n = {SUM} (mask)  t2 = Div (s, n)": (
        lambda z, w: (each(z) * mask).sum() / mask.sum()
    ),
    f"t3 = {SUM} (each)": lambda z, w: each(z).sum(),
    f"ww = Mul (w, w)  t4 = {MEAN} (ww)": lambda z, w: w.square().mean(),
    "n1 = Add (n, one)  n2 = Max (n1, one)  t5 = Div (s, n2)": (
        lambda z, w: (each(z) * mask).sum() / (mask.sum() + 1)
    ),
    "rows = Size (mask)  r = Cast <to = 1> (rows)  t6 = Div (s, r)": (
        lambda z, w: (each(z) * mask).sum() / len(z)
    ),
    f"on = NonZero (mask)  at = Transpose (on)  some = GatherND (each, at)  t7 = {MEAN} (some)": (
        lambda z, w: each(z)[mask > 0].mean()
    ),
    f"m = {MEAN} (kept)  t9 = Identity (m)": lambda z, w: (each(z) * mask).mean().detach(),
    f"columns = {MEAN} (squares, first)  t8 = {SUM} (columns)": (
        lambda z, w: z.square().mean(0).sum()
    ),
}


@pytest.mark.parametrize("mesh", ["dp=1", "dp=2"])
def test_a_model_s_own_loss_is_that_of_the_whole_batch(tmp_path, mesh):
    terms = {text: f for text, f in TERMS.items() if mesh == "dp=1" or "NonZero" not in text}
    names = ", ".join(re.findall(r"\bt\d", " ".join(terms)))
    source = write(tmp_path, f"{'  '.join(terms)}  loss = Mean ({names})")
    assert_trains_like(
        lambda z, w: sum(term(z, w) for term in terms.values()) / len(terms),
        source,
        BATCH,
        loss="output:loss",
        accumulate=3,
        mesh=mesh,
    )


@pytest.mark.parametrize(
    ("body", "batch"),
    [
        (f"m = {MEAN} (each)  loss = Sqrt (m)", "batch"),
        ("loss = ReduceMax <keepdims = 0> (each)", "batch"),
        (f"t = Transpose (z)  pairs = MatMul (z, t)  loss = {MEAN} (pairs)", "batch"),
        (f"m = ReduceMean (z, first)  d = Sub (squares, m)  loss = {MEAN} (d)", "batch"),
        (f"p = Softmax <axis = 0> (z)  q = Mul (p, z)  loss = {MEAN} (q)", "batch"),
        (f"p = Gather (z, y)  q = Mul (p, z)  loss = {MEAN} (q)", "batch"),
        (f"a = {SUM} (kept)  b = {SUM} (each)  loss = Div (a, b)", "batch"),
        (f"a = {SUM} (kept)  b = {SUM} (each)  loss = Mul (a, b)", "batch"),
        (f"on = Greater (each, one)  hard = Compress (each, on)  loss = {MEAN} (hard)", "batch"),
        (f"loss = {SUM} (kept)", 7),
    ],
)
def test_parts_that_do_not_combine_are_refused(tmp_path, body, batch):
    with pytest.raises(InputError, match="--accumulate would change the loss"):
        Trainer(write(tmp_path, body, batch=batch), mesh="dp=1", loss="output:loss", accumulate=2)


def test_such_a_loss_trains_on_whole_batches(tmp_path):
    source = write(tmp_path, f"m = {MEAN} (each)  loss = Sqrt (m)")
    expected = np.sqrt(np.square(X @ W).mean())
    with Trainer(source, mesh="dp=1", loss="output:loss") as trainer:
        with pytest.raises(InputError, match=r"several batches would change the loss.*\(Sqrt\)"):
            trainer.evaluate([BATCH, BATCH])
        assert trainer.evaluate(BATCH) == pytest.approx(expected)
        assert trainer.step(BATCH).loss == pytest.approx(expected)


def test_label_smoothing_over_split_classes(tmp_path):
    source = write(tmp_path, "logits = Identity (z)", "float[batch, 4] logits")
    assert_trains_like(
        lambda z, w: F.cross_entropy(z, y, label_smoothing=0.2),
        source,
        BATCH | {"labels": Y},
        label_smoothing=0.2,
        accumulate=3,
        mesh="x=2",
        shard={"w": "_,x"},
    )


def test_bce_with_large_logits(tmp_path):
    body = "big = Constant <value_float = 40.0> ()  logits = Mul (z, big)"
    source = write(tmp_path, body, "float[batch, 4] logits")
    labels = RNG.integers(0, 2, (7, 4))
    assert_trains_like(
        lambda z, w: F.binary_cross_entropy_with_logits(40 * z, torch.tensor(labels).float()),
        source,
        BATCH | {"labels": labels},
        loss="bce",
    )


def test_a_recorded_span_loss_clamps_and_outlives_training(tmp_path):
    record = {"graphshard.task": "question-answering", "graphshard.loss": "span"}
    outputs = "float[batch, 4] end_logits, float[batch, 4] start_logits"
    body = "start_logits = Identity (z)  end_logits = Neg (squares)"
    starts, ends = np.array([0, -100, 3, 4, 2, 1, 1]), np.array([9, 4, 7, 5, 3, 2, 1])

    def expected(z, w):
        pairs = (z, starts), (-z.square(), ends)
        options = {"ignore_index": 4, "label_smoothing": 0.1}
        return sum(F.cross_entropy(a, torch.tensor(b).clamp(0, 4), **options) for a, b in pairs) / 2

    trained = assert_trains_like(
        expected,
        write(tmp_path, body, outputs, metadata=record),
        BATCH | {"start_positions": starts, "end_positions": ends[:, None]},
        accumulate=3,
        label_smoothing=0.1,
        mesh="dp=2",
    )
    assert {each.key: each.value for each in onnx.load(trained).metadata_props} == record


@pytest.mark.parametrize(
    ("metadata", "options", "message"),
    [
        ({"graphshard.task": "object-detection"}, {}, "object-detection model has no default loss"),
        ({}, {"loss": "span"}, "reads start and end logits"),
        ({}, {"loss": "mse", "label_smoothing": 0.1}, "--label-smoothing is for"),
        ({}, {"label_smoothing": 1.5}, "--label-smoothing is 1.5"),
    ],
)
def test_bad_choices(tmp_path, metadata, options, message):
    source = write(tmp_path, "logits = Identity (z)", "float[batch, 4] logits", metadata=metadata)
    with pytest.raises(InputError, match=message):
        Trainer(source, mesh="dp=1", **options)
