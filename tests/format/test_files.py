import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphshard
from graphshard.format.files import atomic
from tests.harness import check

KILLED = """
import os, signal, sys
from graphshard.format.files import atomic
with atomic(sys.argv[1]) as scratch:
    scratch.write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_writing_again_removes_what_a_killed_writer_left(tmp_path):
    out = tmp_path / "out"
    assert subprocess.run([sys.executable, "-c", KILLED, out]).returncode == -signal.SIGKILL
    (left,) = tmp_path.iterdir()
    with atomic(out) as slow:
        slow.write_text("slow")
        assert not left.exists()
        with atomic(out) as fast:  # a writer that still runs keeps its file
            fast.write_text("fast")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["slow"]


def test_more_weight_files_than_are_open_at_once(monkeypatch):
    monkeypatch.setattr("graphshard.format.save._OPEN_FILES", 2)
    text = "g (float[2, 30] x, float[30, 40] w, float[40, 7] v) => (float[2, 7] y) { h = MatMul (x, w) y = MatMul (h, v) }"
    sharded = check(text, "a=5", "w=_,a", weights="w v")
    assert len(sharded.model.files) == 1 + 5


@pytest.mark.parametrize(
    ("source", "output", "mesh", "message"),
    [
        (onnx.ModelProto(), "out.onnx", "tp=2", "ModelProto: save it with onnx.save first"),
        (np.zeros(1), "out.onnx", "tp=2", "give a file's path, not a value of type ndarray"),
        ("in.onnx", None, "tp=2", "not a value of type NoneType"),
        ("in.onnx", "out.onnx", 2, "bad mesh 2: name each axis"),
    ],
    ids=["model", "array", "no output", "number"],
)
def test_arguments_of_the_wrong_kind(tmp_path, monkeypatch, source, output, mesh, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(graphshard.InputError, match=message):
        graphshard.rewrite(source, output, mesh=mesh)
