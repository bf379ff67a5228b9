"""A model that is trained with its own loss runs without labels, and trains again."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import graphshard
from graphshard import InputError, Trainer
from graphshard.training.trained import write_trained
from tests.training.reference import weights_of
from tests.training.test_heads import outputs_of, task_for
from tests.training.toys import save

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "w": RANDOM.normal(size=(6, 4)).astype("f"),
    "heat": np.array([1, 2, 0.5, 1], "f"),
    "large": RANDOM.normal(size=(4, 100)).astype("f"),
}
X, LABELS = RANDOM.normal(size=(5, 3, 6)).astype("f"), RANDOM.integers(4, size=(5, 3))
LOGITS, LOSS = "float[batch, 3, 4] logits", "float loss"
# As an exporter may, it takes the batch size from the labels.
MODEL = """g (float[batch, 3, 6] x, int64[batch, 3] {labels}) => ({outputs})
    <int64[2] tail = {{3, 4}}, int64[2] rows = {{-1, 4}}, int64[1] flat = {{-1}}> {{
    size = Shape <end = 1> ({labels})  shape = Concat <axis = 0> (size, tail)
    product = MatMul (x, w)  logits = Reshape (product, shape)
    scores = Reshape (logits, rows)  classes = Reshape ({labels}, flat)
    {loss}
    best = ArgMax <axis = 2, keepdims = 0> (logits)  same = Equal (best, {labels})
    hits = Cast <to = 1> (same)  accuracy = ReduceMean <keepdims = 0> (hits)
}}"""
PLAIN = "loss = SoftmaxCrossEntropyLoss (scores, classes)"
WITH_WEIGHTS = """hot = Mul (scores, heat)  entropy = SoftmaxCrossEntropyLoss (hot, classes)
    wide = MatMul (scores, large)  extra = ReduceMean <keepdims = 0> (wide)  loss = Add (entropy, extra)"""


def write(folder, outputs, labels="labels", loss=PLAIN, **options):
    text = MODEL.format(labels=labels, outputs=", ".join(outputs), loss=loss)
    weights = {name: array for name, array in WEIGHTS.items() if f" {name})" in text}
    return save(folder / "in.onnx", text, weights, **options)


def saved(source, **settings):
    """TRAINED after no step."""
    write_trained(
        task_for(source, **settings), trained := source.with_suffix(".out.onnx"), [], None
    )
    return trained


@pytest.mark.parametrize(
    ("outputs", "labels"),
    [
        ([LOSS, LOGITS], "labels"),
        ([LOGITS, "float accuracy", LOSS], "truth"),
        ([LOSS, "float[batch, 3] hits", LOGITS], "labels"),
        ([LOSS], "labels"),
        (["float accuracy", LOSS], "target"),
    ],
)
def test_trained_needs_no_labels(tmp_path, outputs, labels):
    trained = saved(write(tmp_path, outputs, labels), loss="output:loss")
    for path in trained, saved(trained), saved(trained, loss="cross-entropy"):
        assert [value.name for value in onnx.load(path).graph.input] == ["x"]
        ((name, found),) = outputs_of(path, {"x": X}).items()
        assert name == "logits"
        np.testing.assert_allclose(found, X @ WEIGHTS["w"], atol=1e-5)
        assert task_for(path).loss == "output:loss"


def test_a_lone_loss_stays_where_its_labels_are_not_known(tmp_path):
    trained = saved(source := write(tmp_path, [LOSS], "truth"), loss="output:loss")
    batch = {"x": X, "truth": LABELS}
    assert outputs_of(trained, batch) == outputs_of(source, batch)


def test_it_trains_again_with_the_weights_of_its_loss(tmp_path):
    external = {"save_as_external_data": True, "location": "in.data"}
    source = write(tmp_path, [LOSS, LOGITS], loss=WITH_WEIGHTS, **external)
    w, heat, large = weights = [torch.tensor(a, requires_grad=True) for a in WEIGHTS.values()]
    stepper, labels = torch.optim.SGD(weights, 0.1), torch.tensor(LABELS).flatten()
    for at, loss in enumerate(["output:loss", "cross-entropy", None]):
        scores = (torch.tensor(X) @ w).flatten(0, 1)
        expected = functional.cross_entropy(scores * heat, labels) + (scores @ large).mean()
        if loss == "cross-entropy":
            expected = functional.cross_entropy(scores, labels)
        stepper.zero_grad()
        expected.backward()
        stepper.step()
        with Trainer(source, mesh="dp=1", loss=loss, optimizer="sgd", lr=0.1) as trainer:
            found = trainer.step({"x": X, "labels": LABELS}).loss
            assert found == pytest.approx(expected.item(), rel=1e-5)
            trainer.save(source := tmp_path / f"{at}.onnx")
    np.testing.assert_allclose(weights_of(source)["large"], large.detach(), atol=1e-6)
    logits = outputs_of(source, {"x": X})["logits"]
    np.testing.assert_allclose(logits, X @ w.detach().numpy(), atol=1e-5)


def test_a_graph_that_was_changed_since(tmp_path):
    model = onnx.load(trained := saved(write(tmp_path, [LOSS, LOGITS]), loss="output:loss"))
    model.graph.node[-1].output[0] = model.graph.output[0].name = "renamed"
    onnx.save(model, trained)
    with pytest.raises(InputError, match="does not fit the graph"):
        task_for(trained)
    assert task_for(trained, loss="cross-entropy").own_loss is None


class Tagger(torch.nn.Module):
    def __init__(self, alone):
        super().__init__()
        self.layer, self.alone = torch.nn.Linear(6, 4), alone

    def forward(self, x, labels):
        logits = self.layer(x * 2 if self.training else x)
        loss = functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return {"loss": loss} if self.alone else {"loss": loss, "logits": logits}


@pytest.mark.full
@pytest.mark.parametrize("alone", [False, True])
def test_an_exported_module(folder, alone):
    module, batch = Tagger(alone), {"x": torch.tensor(X), "labels": torch.tensor(LABELS)}
    graphshard.export(module, source := "in.onnx", list(batch.values()), training=True)
    stepper = torch.optim.SGD(module.parameters(), 0.1)
    for at, loss in enumerate(["output:loss", None]):
        stepper.zero_grad()
        (expected := module(**batch)["loss"]).backward()
        stepper.step()
        with Trainer(source, mesh="dp=1", loss=loss, optimizer="sgd", lr=0.1) as trainer:
            assert trainer.step(batch).loss == pytest.approx(expected.item(), rel=1e-5)
            trainer.save(source := f"{at}.onnx")
    (logits,) = outputs_of(source, {"x": X}).values()
    np.testing.assert_allclose(logits, module.layer(batch["x"]).detach(), atol=1e-5)
