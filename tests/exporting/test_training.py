"""An exported module trains as it does in torch, on real ranks, or is refused with the cause."""

import copy
import random

import numpy as np
import onnx
import pytest

import graphshard
from tests.harness import assert_same, run_stock

torch = pytest.importorskip("torch")
from graphshard.exporting import translations  # noqa: E402
from tests.exporting import layers  # noqa: E402
from tests.exporting.test_module import weights_of  # noqa: E402

nn, functional = torch.nn, torch.nn.functional
IDS = torch.tensor([[1, 2, 5, 5], [3, 5, 1, 1], [0, 0, 4, 5], [2, 2, 2, 3], [5, 4, 1, 0]])
LABELS = torch.linspace(-1, 1, 20).reshape(5, 4)


class Tuned(nn.Module):
    """What fine-tuning code does, short of drawing random numbers."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(6, 4, padding_idx=5, scale_grad_by_freq=True)
        self.fixed = nn.BatchNorm1d(4).eval()
        self.averaging = nn.BatchNorm1d(4, momentum=None)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        self.extra = nn.Linear(4, 4)
        steps = layers.centered, layers.averaged, layers.through_data, layers.under(torch.no_grad)
        self.steps = nn.ModuleList(map(layers.Stateful, steps))

    def forward(self, ids):
        x = self.spectral(self.averaging(self.fixed(self.table(ids).sum(1))))
        for step in self.steps:
            x = x + step(x).tanh()
        x = x + (x.round() - x).detach() + layers.Reversed.apply(x, 0.5).sin()
        return (self.extra(x) if self.training else x) / 4


def train_in_torch(module, inputs, steps=3):
    optimizer, losses = torch.optim.SGD(module.parameters(), 0.1), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = functional.mse_loss(module(inputs), LABELS)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train(source, batch, mesh="dp=1", **options):
    options = {"loss": "mse", "optimizer": "sgd", "lr": 0.1, "threads": 1} | options
    batch = {name: x.numpy() for name, x in (batch | {"labels": LABELS}).items()}
    with graphshard.Trainer(source, mesh=mesh, **options) as trainer:
        losses = [trainer.step(batch).loss for _ in range(3)]
        trainer.save(trained := source.with_name("trained.onnx"))
        return losses, trainer.evaluate(batch), trained


def assert_weights(path, module):
    found = weights_of(path)
    for name, tensor in module.state_dict().items():
        if name in found or tensor.requires_grad:
            np.testing.assert_allclose(found[name], tensor, atol=2e-5, err_msg=name)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    torch.manual_seed(0)
    module, path = Tuned(), tmp_path_factory.mktemp("tuned") / "in.onnx"
    before = copy.deepcopy(module)
    graphshard.export(module, path, [IDS[:3]], training=True)
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [part.training for part in module.modules()] == [p.training for p in before.modules()]
    assert all(parameter.grad is None for parameter in module.parameters())
    return path, module, train_in_torch(module, IDS)


@pytest.mark.parametrize(
    "mesh", ["dp=2", *(pytest.param(m, marks=pytest.mark.full) for m in ("tp=2", "fsdp=2"))]
)
def test_losses_weights_and_buffers_are_torchs(tuned, mesh):
    source, module, expected = tuned
    losses, held_out, trained = train(source, {"ids": IDS}, mesh)
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert_weights(trained, module)
    assert weights_of(trained)["steps.2.count"] == 3
    output = copy.deepcopy(module).eval()(IDS).detach()
    assert held_out == pytest.approx(functional.mse_loss(output, LABELS).item(), rel=1e-4)
    onnx.checker.check_model(trained, full_check=True)
    assert_same(run_stock(trained, {"ids": IDS.numpy()}), {"output": output.numpy()})


@pytest.mark.full
def test_the_trained_model_goes_on_training(tuned):
    source, module, _ = tuned
    again = train(source, {"ids": IDS})[2].rename(source.with_name("again.onnx"))
    expected = train_in_torch(copy.deepcopy(module), IDS)
    np.testing.assert_allclose(train(again, {"ids": IDS})[0], expected, rtol=1e-3)


def test_a_graph_that_was_changed_is_refused(tuned):
    model = onnx.compose.add_prefix(onnx.load(tuned[0]), "other/", rename_outputs=False)
    onnx.save(model, changed := tuned[0].with_name("changed.onnx"))
    with pytest.raises(graphshard.InputError, match="does not fit the graph"):
        graphshard.Trainer(changed, mesh="dp=1", loss="mse")


@pytest.mark.full
def test_without_training_it_trains_as_in_eval_mode(tmp_path):
    module, source = Tuned().eval(), tmp_path / "in.onnx"
    module.steps[1].student.requires_grad_(False)
    with torch.no_grad():
        graphshard.export(module, source, [IDS])
    module.steps[3].teacher.requires_grad_()
    module.steps[1].teacher.requires_grad_()
    losses, _, trained = train(source, {"ids": IDS}, unfreeze=["steps.1.teacher"])
    np.testing.assert_allclose(losses, train_in_torch(module, IDS), rtol=1e-4)
    assert_weights(trained, module)


@pytest.mark.full
def test_random_layers_draw_only_in_training_and_alike_on_any_mesh(tmp_path):
    path = layers.Stateful(layers.drop_path)
    module = nn.Sequential(nn.Dropout1d(0.3), nn.AlphaDropout(0.2), nn.RReLU(), path).eval()
    x, source = torch.randn(5, 4), tmp_path / "in.onnx"
    graphshard.export(module, source, [x], training=True)
    alone, held_out, trained = train(source, {"input": x}, lr=0.0)
    assert np.abs(np.diff(alone)).min() > 1e-3
    np.testing.assert_allclose(train(source, {"input": x}, "dp=2", lr=0.0)[0], alone, rtol=1e-5)
    assert held_out == pytest.approx(functional.mse_loss(module(x), LABELS).item(), rel=1e-5)
    assert_same(run_stock(trained, {"input": x.numpy()}), {"output": module(x).detach().numpy()})


@pytest.mark.full
def test_a_trained_model_trains_again_with_a_dropout_that_only_training_has(tmp_path):
    class Noisy(nn.Linear):
        def forward(self, input):
            y = super().forward(input)
            return y * torch.rand_like(y) if self.training else y

    module = nn.Sequential(nn.Dropout(0.1), Noisy(4, 4), nn.Dropout(0.1))
    batch, source = {"input": torch.randn(5, 4)}, tmp_path / "in.onnx"
    graphshard.export(module, source, batch, training=True)
    first, _, trained = train(source, batch, lr=0.0)
    assert train(trained.replace(source), batch, lr=0.0)[0] == first


@pytest.mark.full
def test_other_outputs_in_training_on_a_pipeline_and_after_a_checkpoint(tmp_path):
    def both(self, x):
        y = layers.centered(self, x)
        return (layers.Reversed.apply(y, 0.5), x) if self.training else y

    class Chain(nn.Sequential):
        def forward(self, input):
            self.rows = input.shape[1]  # a cache, which no later call changes
            return self[2](self[1](self[0](input)))

    module = Chain(layers.Stateful(layers.averaged), nn.Linear(4, 4), layers.Stateful(both))
    x, source, folder = torch.randn(5, 4), tmp_path / "in.onnx", tmp_path / "run"
    assert graphshard.export(module, source, [x], training=True).outputs == ["output"]
    with graphshard.Trainer(source, mesh="dp=1", loss="mse", optimizer="sgd", lr=0.1) as trainer:
        first = trainer.step({"input": x.numpy(), "labels": LABELS.numpy()}).loss
        trainer.checkpoint(folder)
    losses, held_out, trained = train(source, {"input": x}, "pp=2", resume=folder)
    module.register_forward_hook(lambda module, inputs, y: y[0] if module.training else y)
    np.testing.assert_allclose([first, *losses], train_in_torch(module, x, 4), rtol=1e-4)
    assert_weights(trained, module)
    assert held_out == pytest.approx(functional.mse_loss(module.eval()(x), LABELS).item(), 1e-4)


def hooks_a_tensor(self, x):
    y = self.student(x)
    if y.requires_grad:
        y.register_hook(torch.neg)
    return y


def clips_its_weight(self, x):
    self.student.weight.data.clamp_(-0.1, 0.1)
    return self.student(x)


def counts_in_python(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return self.student(x) * min(1, self.calls / 100)


def flips_a_coin(self, x):
    return x if self.training and random.random() < 0.1 else self.student(x)


def averages_in_an_attribute(self, x):
    self.calls = 0.9 * self.calls + 0.1 * x.mean(0)
    return self.student(x - self.calls)


def shuffles(self, x):
    return self.student(x[torch.multinomial(torch.ones(1, 5), 1)[0]])


@pytest.mark.full
@pytest.mark.parametrize(
    ("step", "words"),
    [
        (hooks_a_tensor, "hook on a gradient"),
        (clips_its_weight, "changes 'student.weight', which is also trained"),
        (counts_in_python, "counts in the attribute 'calls'"),
        (averages_in_an_attribute, "keeps state in 'calls'"),
        (flips_a_coin, "Python's `random`"),
        (shuffles, "multinomial"),
    ],
)
def test_what_no_graph_can_do_is_refused(tmp_path, step, words):
    module = layers.Stateful(step)
    module.calls = 0
    with pytest.raises(graphshard.InputError, match=words):
        graphshard.export(module, tmp_path / "m.onnx", [LABELS], training=True)
    assert module.calls == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.full
def test_such_a_module_still_exports_for_inference(tmp_path):
    module = nn.Linear(4, 4)
    module.weight.register_hook(torch.neg)
    source = graphshard.export(module, tmp_path / "m.onnx", [LABELS]).path
    assert_same(
        run_stock(source, {"input": LABELS.numpy()}), {"output": module(LABELS).detach().numpy()}
    )
    with pytest.raises(graphshard.InputError, match="'weight' has a backward hook"):
        graphshard.Trainer(source, mesh="dp=1", loss="mse")


@pytest.mark.full
def test_the_check_names_what_a_wrong_translation_changes(tmp_path, monkeypatch):
    """A table so large that only a summary of its gradient is compared."""
    monkeypatch.delitem(translations.FOR_TRAINING, torch.ops.aten.embedding.default)
    module, path = nn.Sequential(nn.Embedding(20_000, 4, 5), nn.Dropout()), tmp_path / "m.onnx"
    with pytest.raises(
        graphshard.InputError, match=r"torch does: the gradient of '0.weight' [^;]*$"
    ):
        graphshard.export(module, path, [IDS], training=True)
    assert not path.exists()
    assert graphshard.export(module, path, [IDS], training=True, check=False).path.exists()
