"""Parameter groups, the best step, and stopping a run."""

import json
import signal

import numpy as np
import pytest
import torch

import graphshard
from graphshard import InputError, RunError
from tests.training.reference import (
    OPTIMIZERS,
    assert_agrees,
    curve,
    summed_loss,
    train_in_torch,
    weights_of,
)
from tests.training.toys import Convolutional, Mlp

GROUPS = {"no_decay": ["b*"], "lr_scale": ["*2=3", "w1 = 0.5", "b2=0"]}


def with_groups(batches, optimizer, **tuning):
    module, lr = Mlp(), tuning["lr"]
    groups = [
        {"params": [module.w1], "lr": lr / 2},
        {"params": [module.b1], "weight_decay": 0},
        {"params": [module.w2], "lr": lr * 3},
        {"params": [module.b2], "lr": 0, "weight_decay": 0},
    ]
    stepper = OPTIMIZERS[optimizer](groups, **tuning)
    for batch in batches:
        stepper.zero_grad()
        torch.div(*summed_loss(module, batch, "cross-entropy")).backward()
        stepper.step()
    return module


def assert_weights(path, expected, tolerance=0.0):
    found = weights_of(path)
    for name, weight in expected.items():
        np.testing.assert_allclose(found[name], weight, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(
    ("tuning", "place"),
    [
        pytest.param({"optimizer": "adamw"}, {"mesh": "fsdp=2", "zero": 2}, marks=pytest.mark.full),
        ({"optimizer": "sgd", "momentum": 0.9}, {}),
        pytest.param({"optimizer": "adagrad"}, {"mesh": "pp=2"}, marks=pytest.mark.full),
    ],
)
def test_groups_are_those_of_torch_and_resume(tuning, place, folder):
    batches, source = [Mlp.data(8, seed) for seed in range(4)], Mlp().export("in.onnx")
    tuning = tuning | {"lr": 0.01, "weight_decay": 0.5}
    files = {"data": batches, "checkpoint": "saved"}
    graphshard.train(source, "half.onnx", steps=2, **files, **tuning, **place, **GROUPS)
    graphshard.train(source, "out.onnx", steps=4, **files, resume=True)
    assert_weights("out.onnx", with_groups(batches, **tuning).state_dict(), 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"no_decay": "w3"}, "--no-decay 'w3'"),
        ({"no_decay": "b1", "freeze": "b1"}, "--no-decay 'b1' matches no trained weight"),
        ({"no_decay": True}, "--no-decay is True"),
        ({"lr_scale": {"half": 2}}, "--lr-scale 'half' matches no trained weight"),
        ({"lr_scale": {"w1": -1}}, "--lr-scale of 'w1' is -1"),
        ({"lr_scale": "w1=nan"}, "--lr-scale of 'w1' is nan"),
        ({"lr_scale": "w1"}, "give NAME=X"),
        ({"lr_scale": "w1=0,5"}, "give NAME=X"),
        ({"keep_best": True}, "--keep-best needs --eval-data"),
        ({"patience": 1}, "--patience needs --eval-data"),
        ({"patience": 0, "eval_data": Mlp.data(2)}, "--patience is 0"),
        ({"patience": 1, "eval_data": iter([Mlp.data(2)])}, "is an iterator"),
    ],
)
def test_mistakes_are_named(options, message, folder):
    with pytest.raises(InputError, match=message):
        graphshard.train(Mlp().export("in.onnx"), "out.onnx", data=Mlp.data(8), **options)


def test_the_best_step_and_the_patience_survive_a_stop(folder, cli):
    """The labels are noise, so the held-out loss soon rises. An epoch is two steps."""
    source, held_out = Convolutional().export("in.onnx"), Convolutional.data(16, seed=1)
    np.savez("data.npz", **Convolutional.data(16))
    np.savez("held.npz", **held_out)
    options = {"data": "data.npz", "eval_data": "held.npz", "lr": 0.1, "epochs": 30}
    whole = graphshard.train(source, "whole.onnx", keep_best=True, patience=3, **options)
    losses = {line["step"]: line["eval_loss"] for line in whole.history if "eval_loss" in line}
    best = min(losses, key=losses.get)
    assert list(losses) == list(range(2, best + 8, 2))
    assert (whole.best_step, whole.best_loss, whole.steps) == (best, losses[best], best + 6)
    module = Convolutional().eval()
    weights = {name: torch.tensor(array) for name, array in weights_of("whole.onnx").items()}
    module.load_state_dict(weights)
    assert_agrees("whole.onnx", module, held_out)
    total, count = summed_loss(module, held_out, "cross-entropy")
    assert total.item() / count == pytest.approx(losses[best], rel=1e-5)

    def interrupt(training):
        if training.steps == best + 3:
            raise KeyboardInterrupt

    options |= {"keep_best": True, "patience": 3, "checkpoint": "saved", "log": "log"}
    with pytest.raises(KeyboardInterrupt):
        graphshard.train(source, "cut.onnx", watch=interrupt, mesh="fsdp=2", **options)
    assert_weights("cut.onnx", weights, 1e-3)
    with pytest.raises(InputError, match="other held-out data"):
        graphshard.train(source, "out.onnx", resume=True, **options | {"eval_data": "data.npz"})
    flags = "--data=data.npz", "--eval-data=held.npz", "--checkpoint=saved", "--log=log"
    for _ in "resumed", "and again, with no patience left":
        said = cli("train", source, "out.onnx", "--resume", *flags).out
        assert f"stopped after step {best + 6}, as 3 evaluations brought no lower" in said
        assert f"kept the weights of step {best}: held-out loss" in said
        assert_weights("out.onnx", weights_of("cut.onnx"))
    log = [json.loads(line) for line in (folder / "log").read_text().splitlines()]
    assert (len(log), log[-1]["best_step"]) == (best + 6, best)


def test_a_run_that_diverges_still_writes_its_best_step(folder):
    source, batches = Mlp().export("in.onnx"), [Mlp.data(8, seed) for seed in range(3)]
    batches[2]["x"][0] = np.nan
    options = {"eval_data": Mlp.data(8), "eval_every": 2, "keep_best": True}
    with pytest.raises(RunError, match=r"not finite at step 3.*has the weights of step 2"):
        graphshard.train(source, "out.onnx", data=batches, **options)
    assert_weights("out.onnx", train_in_torch(Mlp(), batches[:2])[0].state_dict(), 1e-5)


def test_a_stopped_run_writes_its_files_and_goes_on_as_if_unbroken(folder):
    def ask(training):
        training.stop()

    def run_out(training):
        if training.steps == 3:
            raise StopIteration

    source = Mlp().export("in.onnx")
    options = {"data": Mlp.data(16), "steps": 5, "schedule": "linear"}
    whole = graphshard.train(source, "whole.onnx", **options)
    options |= {"checkpoint": "saved"}
    assert graphshard.train(source, "none.onnx", watch=ask, **options).steps == 0
    assert_weights("none.onnx", Mlp().state_dict())
    first = graphshard.train(source, "cut.onnx", watch=run_out, resume=True, **options)
    assert (first.steps, first.stopped, first.path.exists()) == (3, "on request", True)
    rest = graphshard.train(source, "out.onnx", resume=True, **options)
    assert rest.stopped is whole.stopped is None
    np.testing.assert_equal(curve(first.history + rest.history), curve(whole.history))
    assert_weights("out.onnx", weights_of("whole.onnx"))


@pytest.fixture
def ctrl_c():
    """A shell starts its background jobs with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize(("presses", "ends_loader"), [(1, False), (1, True), (2, False)])
def test_ctrl_c_saves_the_run_and_spares_an_earlier_result(folder, ctrl_c, presses, ends_loader):
    source, batches = Mlp().export("in.onnx"), [Mlp.data(8, seed) for seed in range(4)]

    def interrupted():
        yield from batches[: 2 + ends_loader]
        for _ in range(presses):
            ctrl_c()
        if ends_loader:
            raise RuntimeError("a worker has exited")
        yield from batches[2:]

    (folder / "out.onnx").write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        graphshard.train(source, "out.onnx", data=interrupted(), checkpoint="saved")
    assert (folder / "out.onnx").read_text() == "earlier"
    assert (folder / "out.step-2.onnx").exists() == (presses == 1)
    if presses == 1:
        assert_weights("out.step-2.onnx", train_in_torch(Mlp(), batches[:2])[0].state_dict(), 1e-5)
        rest = graphshard.train(source, "out.onnx", data=batches, checkpoint="saved", resume=True)
        assert [line["step"] for line in rest.history] == [3, 4]
