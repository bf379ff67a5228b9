"""A command neither replaces its source, nor mixes two versions of it."""

import os

import onnx
import pytest

import graphshard
from graphshard import InputError
from graphshard.api.choose_plan import PlanRequest
from tests.harness import make_model

TEXT = "g (float[2, 30] x, float[30, 40] w, float[40, 9] v) => (float[2, 9] y) { h = MatMul (x, w) y = MatMul (h, v) }"


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "00_load.onnx"
    onnx.save(make_model(TEXT, "w v")[0], path, save_as_external_data=True, location="data")
    os.utime(tmp_path / "data", (0, 0))
    return path


def test_a_dump_replaces_neither_the_source_nor_the_output(source, tmp_path):
    before = source.read_bytes()
    (other := tmp_path / "other").mkdir()
    for output, dump in (tmp_path / "out.onnx", tmp_path), (other / source.name, other):
        with pytest.raises(InputError, match="same file"):
            graphshard.rewrite(source, output, mesh="dp=2", dump=dump)
    assert source.read_bytes() == before


def overwrite(data):
    with data.open("r+b") as file:
        file.write(bytes(8))


def replace(data):
    data.with_name("new").write_bytes(bytes(data.stat().st_size))
    data.with_name("new").replace(data)


@pytest.mark.parametrize("change", [overwrite, replace])
@pytest.mark.parametrize("piece", ["first", "last"])
def test_rewrite_refuses_data_that_changes_meanwhile(source, tmp_path, change, piece):
    def progress(label, done, total):
        if label == "write weights" and (done == total) == (piece == "last"):
            change(tmp_path / "data")

    with pytest.raises(InputError, match="data was changed"):
        graphshard.rewrite(source, tmp_path / "out.onnx", mesh="dp=2", progress=progress)
    assert sorted(file.name for file in tmp_path.iterdir()) == [source.name, "data"]


def test_annotate_refuses_data_that_changes_meanwhile(source, tmp_path, monkeypatch):
    real = PlanRequest.context
    monkeypatch.setattr(
        PlanRequest, "context", lambda self: replace(tmp_path / "data") or real(self)
    )
    with pytest.raises(InputError, match="data was changed"):
        graphshard.annotate(source, tmp_path / "out.onnx", mesh="dp=2")
