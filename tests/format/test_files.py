import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphshard
from graphshard.format.files import atomic, atomic_together, check_output
from tests.format.handmade import save_linear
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


def test_an_interrupt_between_the_data_and_the_model_keeps_the_old_pair(tmp_path, monkeypatch):
    def replace(scratch, path):
        if path.name == "model":
            raise KeyboardInterrupt
        scratch.rename(path)

    paths = [tmp_path / "data", tmp_path / "model"]
    for path in paths:
        path.write_text("old")
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(KeyboardInterrupt), atomic_together(paths) as scratches:
        for scratch in scratches:
            scratch.write_text("new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old", "old"]


def write(path):
    check_output(path)
    with atomic(path) as scratch:
        scratch.write_text("new")
        return stat.S_IMODE(scratch.stat().st_mode)


def test_a_pipe_is_written_to_and_stays(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(pipe)
        assert reader.read() == "new"
    with pytest.raises(graphshard.InputError, match="give a plain file"):
        save_linear(pipe)
    assert pipe.is_fifo() and list(tmp_path.iterdir()) == [pipe]


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_followed_and_stays(tmp_path, exists):
    (tmp_path / "far").mkdir()
    (link := tmp_path / "link").symlink_to("far/file")
    if exists:
        link.write_text("old")
    write(link)
    assert link.is_symlink() and (tmp_path / "far/file").read_text() == "new"


@pytest.mark.parametrize(("target", "message"), [("link", "levels"), ("no/file", "does not exist")])
def test_a_link_to_nowhere_is_refused(tmp_path, target, message):
    (link := tmp_path / "link").symlink_to(target)
    with pytest.raises(graphshard.InputError, match=message):
        write(link)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o750])
def test_permissions_stay(tmp_path, mode):
    (path := tmp_path / "file").touch()
    path.chmod(mode)
    assert write(path) == 0o600
    assert stat.S_IMODE(path.stat().st_mode) == mode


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
