"""Files from plain `torch.onnx.export` train as their modules do, or are refused."""

import copy
import warnings

import numpy as np
import pytest

from graphshard import InputError, Trainer
from graphshard.training.compile import task
from graphshard.training.plain_export.repair import Repair
from tests.harness import run_stock

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.full


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.a = nn.Linear(8, 8), nn.Linear(8, 2, bias=False)
        self.b = nn.Linear(2, 8, bias=False)
        nn.init.zeros_(self.b.weight)
        nn.init.zeros_(self.base.bias)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


class Fresh(nn.Module):
    """Equal norms, zero matrices and biases, copied layers, ties and a layer used twice."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.head.weight = self.table.weight
        block = nn.Sequential(Adapted(), nn.LayerNorm(8), nn.Linear(8, 8))
        self.blocks = nn.Sequential(block, copy.deepcopy(block))
        self.twice, self.pooled = nn.Linear(8, 8), Adapted()
        self.convolution, self.groups = nn.Conv1d(8, 8, 1), nn.GroupNorm(2, 8)
        nn.init.zeros_(self.convolution.bias)
        self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)
        self.right.weight = self.left.weight
        self.gain = nn.Parameter(torch.ones(8))

    def forward(self, x):
        h = self.twice(self.twice(self.blocks(self.table(x))).tanh())
        h = self.right(self.left(h).tanh())
        h = self.groups(self.convolution(h.transpose(1, 2))).transpose(1, 2)
        return self.head(h * self.gain + self.pooled(h.mean(1))[:, None])


class Through(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.table, self.function = nn.Embedding(11, 8), function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, self.table(x))


def normed():
    module = Through(
        lambda m, h: m.second(m.first(h.mean(1) * m.ones).tanh()),
        first=nn.BatchNorm1d(8),
        second=nn.BatchNorm1d(8),
    )
    module.register_buffer("ones", torch.ones(8))
    return module


def gpt2():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 11, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 8}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False))
    module = Through(None, model=model)
    del module.table
    module.forward = lambda x: module.model(x).logits
    return module.eval()


X = torch.arange(20).reshape(4, 5) * 7 % 11


def exported(folder, module, dynamo=True):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, (X,), folder / "in.onnx", input_names=["x"], dynamo=dynamo, verbose=False
        )
    return folder / "in.onnx"


@pytest.mark.parametrize(
    ("build", "dynamo"), [(Fresh, True), (Fresh, False), (normed, True), (gpt2, True)]
)
def test_each_parameter_trains_as_in_torch(tmp_path, build, dynamo):
    torch.manual_seed(0)
    source = exported(tmp_path, build(), dynamo)
    torch.manual_seed(0)
    module = build()
    labels, optimizer = (
        torch.randn_like(module.eval()(X)),
        torch.optim.SGD(module.parameters(), 0.02),
    )
    module.train(build is normed)
    batch = {"x": X.numpy(), "labels": labels.detach().numpy()}
    # The second round starts from the trained model.
    for target in tmp_path / "once.onnx", tmp_path / "twice.onnx":
        with Trainer(source, mesh="dp=1", loss="mse", optimizer="sgd", lr=0.02) as trainer:
            for _ in range(2):
                optimizer.zero_grad()
                (loss := nn.functional.mse_loss(module(X), labels)).backward()
                optimizer.step()
                assert trainer.step(batch).loss == pytest.approx(loss.item(), rel=1e-5)
            trainer.save(source := target)
        assert sum(not w.frozen for w in trainer.weights) == len(list(module.parameters()))
    (found,) = run_stock(source, {"x": X.numpy()}).values()
    np.testing.assert_allclose(found, module.eval()(X).detach(), atol=2e-5)


@pytest.mark.parametrize(
    ("function", "parts", "cause"),
    [
        (
            lambda m, h: m.norm(m.layer(h)),
            {"layer": nn.Conv1d(5, 4, 1), "norm": nn.BatchNorm1d(4)},
            "folded away the BatchNorm 'norm'",
        ),
        (
            lambda m, h: m.a(h).tanh() * m.b(h),
            {"a": nn.LayerNorm(8), "b": nn.LayerNorm(8)},
            "merged 'a.weight' with 'b.weight'",
        ),
        (lambda m, h: h * m.log.exp(), {"log": nn.Parameter(torch.randn(8))}, "folded 'log'"),
        (
            lambda m, h: torch.cat([m.first.expand(4, 1, 8), h], 1),
            {"first": nn.Parameter(torch.randn(1, 1, 8))},
            "folded 'first'",
        ),
        (lambda m, h: (h * m.scale).tanh(), {"scale": nn.Parameter(torch.ones(()))}, "'scale'"),
    ],
)
def test_what_is_lost_is_refused(tmp_path, function, parts, cause):
    source = exported(tmp_path, Through(function, **parts))
    with pytest.raises(InputError, match=f"{cause}.*graphshard.export"):
        Trainer(source, mesh="dp=1", loss="mse")


def test_a_run_resumes_with_the_tensors_that_it_began_with(tmp_path, monkeypatch):
    source = exported(tmp_path, Fresh(), dynamo=False)
    batch = {"x": X.numpy(), "labels": np.zeros((4, 5, 11))}
    losses = []
    for repairs in False, True:  # the first release did not
        with monkeypatch.context() as patch:
            if not repairs:
                patch.setattr(task, "repair_parameters", lambda model: Repair(model.graph))
            with Trainer(source, mesh="dp=1", loss="mse") as trainer:
                trainer.step(batch)
                trainer.checkpoint(tmp_path / str(repairs))
                losses.append(trainer.step(batch).loss)
        with Trainer(source, mesh="dp=1", resume=tmp_path / str(repairs)) as trainer:
            assert trainer.step(batch).loss == losses[-1]
    assert losses[0] != losses[1]


def test_equal_or_tied_is_refused_where_the_file_does_not_tell(tmp_path):
    layer = nn.Linear(8, 8, bias=False)
    module = Through(lambda m, h: m.b(m.a(h).tanh()), a=layer, b=copy.deepcopy(layer))
    with pytest.raises(InputError, match="are tied or just equal"):
        Trainer(exported(tmp_path, module, dynamo=False), mesh="dp=1", loss="mse")
