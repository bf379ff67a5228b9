"""Training on ranks that a launcher started."""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from torch.optim.lr_scheduler import LinearLR

import graphshard
from graphshard.runtime.launch.mpi import find_mpi
from tests.runtime.samples import GRAPHSHARD
from tests.runtime.test_launchers import LAUNCHERS, run
from tests.training import own_rows
from tests.training.reference import assert_agrees, curve, forward, summed_loss, train_in_torch
from tests.training.toys import Decoder


@pytest.fixture
def data(tmp_path):
    Decoder().export(tmp_path / "in.onnx")
    np.savez(tmp_path / "data.npz", **Decoder.data(24))
    return Decoder.data(24)


@pytest.mark.parametrize(
    ("mesh", "share"), [("fsdp=4", 0.26), pytest.param("dp=4", 1, marks=pytest.mark.full)]
)
def test_host_side_values_sit_on_cpu_device_0_on_all_of_four_ranks(mesh, share, data, tmp_path):
    done = run(
        *GRAPHSHARD, "launch", "-n", "4", Path(__file__).with_name("joining.py"), tmp_path, mesh
    )
    assert done.returncode == 0, done.stderr
    batches = [
        {name: a[at : at + 8, : 4 + at // 8] for name, a in data.items()} for at in (0, 8, 16)
    ]
    expected, history = train_in_torch(Decoder(), batches, loss="causal-lm", lr=0.01)
    assert_agrees(tmp_path / "out.onnx", expected, data, 1e-4)
    whole = 3 * sum(weight.numel() for weight in expected.parameters()) + expected.mask.numel()
    for rank in range(4):
        report = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        np.testing.assert_allclose(report["losses"], history[:, 0], rtol=1e-5)
        assert report["slice_ends"] == ["cpu:0"]
        assert report["host_devices"]
        assert all(device == [True, 0] for device in report["host_devices"])
        assert report["held"] <= share * whole
        assert report["resumed"] == report["held_out"]
        different_batches, unwritable = report["errors"]
        assert "every rank must make the same calls" in different_batches
        assert "local_batches=True" in different_batches
        assert "does not exist" in unwritable


def padded(batches):
    """As a collator joins them. The decoder is causal, so nothing before the padding sees it."""
    length = max(batch["ids"].shape[1] for batch in batches)

    def pad(array, filler):
        return np.pad(array, [(0, 0), (0, length - array.shape[1])], constant_values=filler)

    fillers = {"ids": 0, "labels": -100}
    return {
        name: np.concatenate([pad(batch[name], filler) for batch in batches])
        for name, filler in fillers.items()
    }


@pytest.mark.parametrize(
    ("launcher", "mesh"),
    [
        ("launch", "fsdp=2"),
        pytest.param("hydra", "tp=2", marks=pytest.mark.full),
        pytest.param("torchrun", "pp=2", marks=pytest.mark.full),
    ],
)
def test_ranks_that_bring_their_own_rows_train_on_the_joined_batch(launcher, mesh, data, tmp_path):
    done = run(*LAUNCHERS[launcher], own_rows.__file__, tmp_path, mesh)
    assert done.returncode == 0, done.stderr
    tokens, options = own_rows.tokens, own_rows.OPTIONS
    batches = [padded([tokens(*shape) for shape in shapes]) for shapes in own_rows.SHAPES]
    expected, history = train_in_torch(Decoder(), batches, **options)
    assert_agrees(tmp_path / "out.onnx", expected, data, 1e-4)
    held_out = padded([tokens(*shape) for shapes in own_rows.HELD_OUT for shape in shapes])
    total, count = summed_loss(expected, held_out, "causal-lm")

    epochs = [([tokens(2, n), tokens(3, n)], [tokens(3, n)]) for n in (4, 5, 6)]
    loaded = [padded(batch) for epoch in epochs for batch in epoch]
    schedule = partial(LinearLR, start_factor=1, end_factor=0, total_iters=6)
    _, run_history = train_in_torch(Decoder(), loaded, scheduler=schedule, **options)
    assert (tmp_path / "cut.onnx").exists()

    for rank in range(2):
        report = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        np.testing.assert_allclose(curve(report["steps"]), history, rtol=1e-5)
        assert [step["rows"] for step in report["steps"]] == [4, 5, 5]
        assert report["held_out"] == pytest.approx(total.item() / count, rel=1e-5)
        for logits, shapes in zip(report["logits"], own_rows.SHAPES[1:], strict=True):
            wanted = forward(expected, tokens(*shapes[rank])).detach()
            np.testing.assert_allclose(np.ravel(logits), wanted.ravel(), atol=1e-4)
        causes = r"lacks 'labels'.*rank 1", "out of range", "no rows on any", "rank 1.*disk is gone"
        for error, cause in zip(report["errors"], causes, strict=True):
            assert re.search(cause, error)
        assert report["stopped"] == 3
        np.testing.assert_allclose(curve(report["history"]), run_history, rtol=1e-5)


def test_local_batches_are_harmless_without_a_launcher(data, tmp_path):
    options = {"data": [data], "loss": "causal-lm", "local_batches": True}
    done = graphshard.train(tmp_path / "in.onnx", tmp_path / "out.onnx", **options)
    _, history = train_in_torch(Decoder(), [data], loss="causal-lm")
    np.testing.assert_allclose(curve(done.history), history, rtol=1e-5)


@pytest.mark.full
def test_the_command_joins_mpiexec(data, tmp_path):
    files = [tmp_path / "in.onnx", tmp_path / "out.onnx", f"--data={tmp_path}/data.npz"]
    flags = [
        f"--log={tmp_path}/log",
        f"--checkpoint={tmp_path}/saved",
        "--loss=causal-lm",
        "--no-shuffle",
    ]
    done = run(find_mpi().mpiexec("gforker"), "-n", "2", *GRAPHSHARD, "train", *files, *flags)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("wrote") == done.stderr.count("using dp=2") == 1
    batches = [{name: a[at : at + 8] for name, a in data.items()} for at in (0, 8, 16)]
    _, history = train_in_torch(Decoder(), batches, loss="causal-lm")
    log = map(json.loads, (tmp_path / "log").read_text().splitlines())
    np.testing.assert_allclose(curve(log), history, rtol=1e-5)
