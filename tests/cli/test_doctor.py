"""`graphshard doctor`."""

import numpy as np
import onnxruntime
import pytest

import graphshard
from graphshard.api import doctor
from graphshard.runtime.checkup import Checkup
from tests.cli.calling import call


class WrongGather(Checkup):
    def _run(self, op, x, sizes, attributes):
        found = super()._run(op, x, sizes, attributes)
        return np.roll(found, 1, 0) if op == "AllGather" and self._rank.number else found


def test_a_sound_machine(capsys):
    assert call("doctor", "--provider", "CPU", "--transport", "mpi", "--ranks", "3") == 0
    lines = capsys.readouterr().out.splitlines()
    assert "ok      cpu over mpi, ReduceScatter" in lines
    assert "ok      cpu over mpi, a small model: agrees with onnxruntime" in lines
    assert lines[-1] == "10 checks passed, 0 failed"


@pytest.mark.skipif(onnxruntime.get_device() == "GPU", reason="CUDA is installed")
def test_what_is_missing_fails_only_if_it_is_named(capsys, monkeypatch):
    assert call("doctor", "--provider", "cuda") == 1
    assert "FAILED  provider cuda: the cuda provider is not installed" in capsys.readouterr().out
    monkeypatch.setattr(doctor, "_try_ranks", lambda *_: [])
    monkeypatch.delitem(doctor.PROVIDERS, "webgpu")  # a process looks for its adapters only once
    assert call("doctor") == 0
    assert "absent  provider cuda" in capsys.readouterr().out


def test_a_library_that_does_not_load_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("MPI4PY_LIBMPI", str(tmp_path / "libmpi.so"))
    diagnosis = graphshard.doctor(provider="cpu", transport="mpi")
    assert not diagnosis
    assert f"MPI4PY_LIBMPI is '{tmp_path}" in diagnosis.findings[-1].detail


@pytest.mark.full
def test_wrong_numbers_are_found(monkeypatch):
    monkeypatch.setattr(doctor, "Checkup", WrongGather)
    monkeypatch.setattr(doctor, "run", lambda path, feed, **_: {"y": feed["x"]})
    findings = graphshard.doctor(provider="cpu", transport="mpi").findings
    gather, model = (finding for finding in findings if finding.status == "FAILED")
    assert gather == ("cpu over mpi, AllGather", "FAILED", "rank 1 got wrong float32 numbers")
    assert "differs from onnxruntime" in model.detail


@pytest.mark.parametrize("flag", ["--ranks=0", "--timeout=-1"])
def test_bad_flags(flag):
    assert call("doctor", flag) == 2
