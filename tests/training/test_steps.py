"""Losses, gradients and optimizers against single-process torch."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch.optim import lr_scheduler

import graphshard
from graphshard import InputError, Mesh, RunError, Trainer
from graphshard.runtime.engine import Engine
from graphshard.runtime.providers import Provider
from graphshard.runtime.timeline import Timeline
from graphshard.training.settings import Settings
from graphshard.training.worker.kernels import DeviceKernels
from graphshard.training.worker.optimizers import ParameterGroup, numbers_of, optimizer_of
from tests.runtime.test_providers import provider  # noqa: F401
from tests.training.reference import (
    OPTIMIZERS,
    assert_agrees,
    curve,
    summed_loss,
    train_in_torch,
    weights_of,
)
from tests.training.toys import Convolutional, Decoder, Mlp, Toy, save

full = pytest.mark.full


def slow(*values):
    return pytest.param(*values, marks=full)


def follow(module, batches, folder, plan, tolerance=1e-4, **options):
    """Train here and in torch, and compare each step, an evaluation and the result."""
    expected, history = train_in_torch(module, batches, **options)
    with Trainer(module.export(folder / "in.onnx"), **plan, **options) as trainer:
        found = curve(map(vars, map(trainer.step, batches)))
        held_out = trainer.evaluate(batches[:2])
        trainer.save(folder / "out.onnx")
    np.testing.assert_allclose(found, history, rtol=tolerance)
    sums = [summed_loss(expected, b, options.get("loss", "cross-entropy")) for b in batches[:2]]
    mean = sum(total.item() for total, _ in sums) / sum(count for _, count in sums)
    assert held_out == pytest.approx(mean, rel=tolerance)
    assert_agrees(folder / "out.onnx", expected, batches[0], 10 * tolerance)
    return expected


def awkward_text():
    """Batches of 5 with changing lengths, ranks with only ignored labels, and a batch of 1."""
    batches = [Decoder.data(5, seed, length=5 + seed) for seed in range(5)] + [Decoder.data(1)]
    batches[1]["labels"][3:] = -100
    batches[2]["labels"][:, 3:] = -100
    batches[3]["ids"] = batches[3]["ids"].astype(np.int32)
    return batches


@pytest.mark.parametrize(
    "plan",
    [
        {"mesh": "tp=2"},
        slow({"mesh": "cp=2"}),
        slow({"mesh": "cp=2", "cp_attention": "all-to-all"}),
        slow({"mesh": "tp=4"}),
        slow({"mesh": "fsdp=3", "zero": 1}),
        slow({"mesh": "dp=2,fsdp=2", "zero": 2}),
        slow({"mesh": "fsdp=2,tp=2"}),
        slow({"mesh": "cp=2,tp=2"}),
        slow({"mesh": "depth=2,row=2,col=2"}),
        slow({"mesh": "x=2", "shard": {"up": "_,x", "table": "_,x"}}),
        slow({"mesh": "fsdp=2", "transport": "torch"}),
    ],
    ids=lambda plan: " ".join(map(str, plan.values())),
)
def test_a_decoder_follows_torch(plan, tmp_path):
    options = {"loss": "causal-lm", "lr": 0.01, "accumulate": 2, "clip_norm": 1.0}
    follow(Decoder(), awkward_text(), tmp_path, plan, **options)


@full
def test_a_decoder_follows_torch_on_an_accelerator(provider, tmp_path):  # noqa: F811
    plan = {"mesh": "fsdp=2", "provider": provider}
    follow(Decoder(), awkward_text()[:3], tmp_path, plan, 1e-3, loss="causal-lm", accumulate=2)


class Wide(Toy):
    """Its weight is updated in several chunks."""

    text = "wide (float[batch, 16] x) => (float[batch, 4500] y) { y = Gemm (x, w, b) }"

    def __init__(self):
        super().__init__(w=(16, 4500), b=4500)

    def forward(self, x):
        return x @ self.w + self.b


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd", "lr": 0.5, "momentum": 0.9, "weight_decay": 0.1},
        {"optimizer": "adagrad", "weight_decay": 0.1},
        slow({"optimizer": "sgd"}),
        slow({"optimizer": "adamw", "betas": (0.5, 0.9), "eps": 1e-4, "weight_decay": 2}),
    ],
    ids=lambda options: options["optimizer"],
)
def test_optimizers_and_mse(options, tmp_path):
    random = np.random.default_rng(0)
    batches = [
        Mlp.data(3, seed) | {"labels": random.random((3, 4500), np.float32)} for seed in range(4)
    ]
    module = Wide()
    expected = follow(module, batches, tmp_path, {"mesh": "dp=1"}, loss="mse", **options)
    moved = (expected.w - module.w).detach().numpy()
    found = weights_of(tmp_path / "out.onnx")["w"] - module.w.detach().numpy()
    np.testing.assert_allclose(found, moved, atol=max(2e-7, 1e-3 * np.abs(moved).max()))


@pytest.mark.parametrize("mesh", ["dp=2", slow("tp=2"), slow("cp=2"), slow("fsdp=4")])
def test_batch_normalization_spans_the_ranks_and_tracks_as_torch_does(mesh, tmp_path):
    batches = [Convolutional.data(5, seed) for seed in range(4)]
    expected = follow(Convolutional(), batches, tmp_path, {"mesh": mesh}, lr=0.01, accumulate=2)
    found = weights_of(tmp_path / "out.onnx")
    for name, tensor in expected.state_dict().items():
        np.testing.assert_allclose(found[name], tensor, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "decay"),
    [
        ("cosine", lambda o: lr_scheduler.CosineAnnealingLR(o, 5)),
        slow("linear", lambda o: lr_scheduler.LinearLR(o, 1, 0, 5)),
    ],
)
def test_train_with_epochs_a_short_last_batch_and_a_schedule(schedule, decay, tmp_path):
    def scheduler(stepper):
        rise = lr_scheduler.LambdaLR(stepper, lambda done: done / 4)
        return lr_scheduler.SequentialLR(stepper, [rise, decay(stepper)], [4])

    module, data = Mlp(), Mlp.data(10)
    batches = [{name: array[at : at + 4] for name, array in data.items()} for at in (0, 4, 8)] * 3
    expected, history = train_in_torch(module, batches, lr=0.05, scheduler=scheduler)
    source = module.export(tmp_path / "in.onnx", save_as_external_data=True, location="in.data")
    options = {"batch_size": 4, "epochs": 3, "shuffle": False, "warmup": 4, "schedule": schedule}
    done = graphshard.train(source, tmp_path / "out.onnx", data=data, lr=0.05, **options)
    np.testing.assert_allclose(curve(done.history), history, rtol=1e-4)
    (tmp_path / "in.data").unlink()
    assert_agrees(done.path, expected, data, 1e-4)
    graphs = [onnx.load(path, load_external_data=False).graph for path in (source, done.path)]
    for part in "node", "input", "output":
        before, after = (
            [str(each).replace('domain: ""\n', "") for each in getattr(g, part)] for g in graphs
        )
        assert before == after


class OwnLoss(Toy):
    text = """own (float[batch, 16] x, float[batch] target) => (float[batch] y, float error) {
        y = MatMul (x, w)  d = Sub (y, target)  a = Abs (d)  error = ReduceMean <keepdims = 0> (a)
    }"""

    def __init__(self):
        super().__init__(w=16)


def test_the_models_own_loss_and_a_trainer_that_outlives_errors(tmp_path):
    module, x = OwnLoss(), Mlp.data(5)["x"]
    batch = {"x": x, "target": np.arange(5.0)}
    error = (torch.tensor(x) @ module.w - torch.arange(5)).abs().mean()
    error.backward()
    options = {"mesh": "dp=2", "loss": "output:error", "optimizer": "sgd", "accumulate": 2}
    with Trainer(module.export(tmp_path / "in.onnx"), **options) as trainer:
        with pytest.raises(InputError, match="lacks 'target'"):
            trainer.step({"x": x})
        with pytest.raises(RunError, match=r"the loss \(nan\) is not finite at step 1"):
            trainer.step(batch | {"x": x * np.nan})
        assert trainer.evaluate(batch) == pytest.approx(error.item())
        trainer.lr = 0.25
        assert trainer.step(batch).loss == pytest.approx(error.item())
        trainer.save(tmp_path / "out.onnx")
    expected = (module.w - 0.25 * module.w.grad).detach()
    np.testing.assert_allclose(weights_of(tmp_path / "out.onnx")["w"], expected, atol=1e-6)
    with pytest.raises(InputError, match="closed"):
        trainer.step(batch)


@full
@pytest.mark.parametrize(("kind", "tolerance"), [("float16", 5e-3), ("double", 1e-5)])
def test_weights_keep_their_type(kind, tolerance, tmp_path):
    module, batches = Mlp(), [Mlp.data(5, seed) for seed in range(5)]
    text = module.text.replace("<float half = {0.5}>", "").replace("float", kind)
    weights = module.state_dict() | {"half": 0.5}
    source = save(tmp_path / "in.onnx", text, {n: np.asarray(w, kind) for n, w in weights.items()})
    expected, history = train_in_torch(module, batches, lr=0.01)
    options = {"mesh": "fsdp=2", "lr": 0.01, "eval_data": batches}
    done = graphshard.train(source, tmp_path / "out.onnx", data=batches, **options)
    np.testing.assert_allclose(curve(done.history), history, rtol=tolerance)
    found = weights_of(done.path)["w2"]
    assert found.dtype == kind
    np.testing.assert_allclose(found, expected.w2.detach(), atol=tolerance)


@pytest.mark.parametrize("zero", [3, slow(1)])
def test_an_overflow_on_one_rank_makes_all_skip_the_step(zero, tmp_path):
    skip_an_overflow({"mesh": "fsdp=2", "zero": zero}, tmp_path)


def skip_an_overflow(plan, tmp_path):
    module, batches = Mlp(), [Mlp.data(8, seed) for seed in range(6)]
    # The second rank's rows of the second micro-batch. Tanh hides this from the loss.
    poisoned = Mlp.data(8)
    poisoned["x"][7, 0] = 1e6
    options = {"optimizer": "sgd", "lr": 0.1, "momentum": 0.9, "accumulate": 2}
    expected, history = train_in_torch(module, batches, **options)
    source = module.export(tmp_path / "in.onnx")
    with Trainer(source, amp=True, **plan, **options) as trainer:
        trainer._engine._scaler.scale = 1024.0
        steps = list(map(trainer.step, [*batches[:3], poisoned, *batches[3:]]))
        assert trainer._engine._scaler.scale == 512
        trainer.save(tmp_path / "out.onnx")
    assert [step.step for step in steps if step.skipped] == [4]
    assert np.isfinite(steps[3].loss)
    found = curve(vars(step) for step in steps if not step.skipped)
    np.testing.assert_allclose(found, history, rtol=2e-3)
    assert np.abs(found / history - 1).max() > 1e-5, "the products were not in float16"
    assert_agrees(tmp_path / "out.onnx", expected, batches[0], 2e-3)


@pytest.mark.parametrize(
    ("optimizer", "tuning"),
    [("sgd", {}), ("sgd", {"momentum": 0.9}), ("adagrad", {}), ("adamw", {})],
)
def test_an_accelerators_optimizer_graph_follows_torch(optimizer, tuning):
    tuning = {"lr": 0.1, "weight_decay": 0.2} | tuning
    settings = Settings.checked(optimizer=optimizer, **tuning)
    alone = {"mesh": Mesh("x=1"), "number": 0, "timeline": Timeline()}
    (rule, state), kernels = (
        optimizer_of(settings),
        DeviceKernels(SimpleNamespace(**alone, engine=Engine(Provider(), 1))),
    )
    start, *gradients = np.random.default_rng(0).normal(size=(4, 5, 3)).astype("f")
    weight = torch.tensor(start, requires_grad=True)
    stepper = OPTIMIZERS[optimizer]([weight], **tuning)
    tensors = [start, *(np.zeros_like(start) for _ in state)]
    for update, g in enumerate(gradients, start=1):
        weight.grad = torch.tensor(g)
        stepper.step()
        doubled = kernels.add(g, g)
        assert kernels.squares(doubled) == pytest.approx(4 * np.sum(g**2))
        numbers = numbers_of(settings, ParameterGroup(), 0.1, update, 0.5)
        tensors = kernels.apply(rule, tensors, doubled, numbers)
    np.testing.assert_allclose(tensors[0], weight.detach(), atol=1e-6)


def test_running_statistics_are_tracked_when_every_weight_is_named_frozen(tmp_path):
    source = Convolutional().export(tmp_path / "in.onnx")
    with graphshard.Trainer(source) as trainer:
        head = next(weight.name for weight in reversed(trainer.weights) if not weight.frozen)
    with graphshard.Trainer(source, freeze="*", unfreeze=head) as trainer:
        assert np.isfinite(trainer.step(Convolutional.data(4)).loss)
        assert [weight.name for weight in trainer.weights if not weight.frozen] == [head]


def test_big_endian_batches_give_the_same_loss(tmp_path):
    batch = Mlp.data(6)
    swapped = {name: array.astype(array.dtype.newbyteorder(">")) for name, array in batch.items()}
    with Trainer(Mlp().export(tmp_path / "in.onnx"), mesh="dp=2") as trainer:
        assert trainer.evaluate([swapped]) == trainer.evaluate([batch])
