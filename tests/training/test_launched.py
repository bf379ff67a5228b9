"""Training on ranks that a launcher started."""

import json
from pathlib import Path

import numpy as np
import pytest

from graphshard.runtime.launch.mpi import find_mpi
from tests.runtime.samples import GRAPHSHARD
from tests.runtime.test_launchers import run
from tests.training.reference import assert_agrees, curve, train_in_torch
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
        assert "does not exist" in unwritable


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
