"""Bad input exits with 2 and one message that names the cause, and changes no file."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphshard.runtime.launch.mpi import ONE_HOST_SETTINGS

REWRITE = "rewrite in.onnx out.onnx"


@pytest.fixture
def refuses(cli, folder):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    def check(command, *causes):
        before, result = files(), cli(*shlex.split(command))
        assert (result.status, result.out) == (2, "")
        assert result.err.lower().count("error:") == 1
        assert all(cause in result.err for cause in causes), result.err
        assert files() == before

    assert cli(*REWRITE.split(), "--mesh", "tp=2").status == 0
    return check


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (lambda model: b"", "empty"),
        (lambda model: model[: len(model) // 2], "truncated"),
        (lambda model: b"version https://git-lfs.github.com/spec/v1\r\nsize 9\r\n", "Git LFS"),
    ],
)
def test_a_file_that_is_no_model(refuses, content, cause):
    if content:
        Path("bad.onnx").write_bytes(content(Path("in.onnx").read_bytes()))
    for command in [
        "rewrite bad.onnx out.onnx",
        "run bad.onnx --inputs in.npz --outputs out.npz",
        "verify bad.onnx out.onnx",
        "verify in.onnx bad.onnx",
        "explain bad.onnx",
        "diff in.onnx bad.onnx",
        "unroll bad.onnx plain.onnx",
    ]:
        refuses(command, "bad.onnx", cause)


@pytest.mark.parametrize(
    ("location", "cause"),
    [("gone", "No such file"), ("../data", "outside"), ("{folder}/data", "outside")],
)
def test_external_data_that_is_missing_or_elsewhere(refuses, folder, location, cause):
    model = onnx.load("in.onnx")
    onnx.save(model, "external.onnx", save_as_external_data=True, location="data")
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(folder=folder)
    Path("inner").mkdir()
    Path("inner/in.onnx").write_bytes(model.SerializeToString())
    for command in "rewrite", "diff", "verify":
        refuses(f"{command} inner/in.onnx out.onnx", cause)


@pytest.mark.parametrize(
    ("flags", "causes"),
    [
        ("--mesh tp", ["'tp'", "NAME=SIZE"]),
        ("--mesh tp=0", ["'tp'", "size 0"]),
        ("--mesh ''", ["no axis"]),
        ("--mesh tp=2,tp=2", ["'tp'", "repeated"]),
        ("--mesh tp=2 --mesh TP=4", ["'tp'", "repeated"]),
        ("--mesh dp=64,tp=65", ["4,096"]),
        ("--mesh x=2 --shard upp=_,x", ["'upp'", "up"]),
        ("--mesh x=2 --shard up=x", ["up", "[32, 64]"]),
        ("--mesh x=2 --shard up=_,z", ["no axis 'z'"]),
        ("--mesh x=2 --shard up=x,x", ["twice"]),
        ("--mesh x=2 --shard up", ["NAME=SPEC"]),
        ("--plan gone.toml", ["gone.toml"]),
        ("--dim batch", ["--dim", "NAME=SIZE"]),
        ("--dim batch=1,batch=2", ["two sizes"]),
        ("--dim rows=1", ["'rows'", "batch"]),
        ("--inputs gone.npz", ["gone.npz"]),
        ("--cp-attention star", ["--cp-attention"]),
        ("--dump in.npz", ["in.npz"]),
    ],
)
def test_bad_flags(refuses, flags, causes):
    refuses(f"{REWRITE} {flags}", *causes)


@pytest.mark.parametrize(
    "text", [b"[mesh", b"[mesh]\ntp = 'two'", b"[meshes]\ntp = 2", b"mesh = 2", b"\xff\xfe\x00"]
)
def test_a_bad_plan_file(refuses, text):
    Path("plan.toml").write_bytes(text)
    refuses(f"{REWRITE} --plan plan.toml", "plan.toml")


def test_models_in_the_wrong_place(refuses):
    Path("link.onnx").symlink_to("in.onnx")
    refuses("rewrite out.onnx again.onnx", "already sharded")
    refuses("rewrite in.onnx ./in.onnx", "same file")
    refuses("rewrite in.onnx link.onnx", "same file")
    refuses("rewrite in.onnx gone/out.onnx", "gone", "does not exist")
    refuses("rewrite in.onnx .", "folder")
    refuses("explain in.onnx", "not a sharded model")
    refuses("run out.onnx --inputs in.npz --outputs out.onnx", "same file")


@pytest.mark.parametrize(
    ("arrays", "causes"),
    [
        ({"z": np.zeros((1, 32), np.float32)}, ["'z'"]),
        ({}, ["'x'"]),
        ({"x": np.zeros((1, 32), np.int64)}, ["'x'", "int64"]),
        ({"x": np.zeros((1, 31), np.float32)}, ["'x'", "31"]),
        ({"x": np.zeros(32, np.float32)}, ["'x'"]),
    ],
)
def test_inputs_of_the_wrong_name_type_or_shape(refuses, arrays, causes):
    np.savez("bad.npz", **arrays)
    refuses("run out.onnx --inputs bad.npz --outputs out.npz", *causes)
    refuses("verify in.onnx out.onnx --inputs bad.npz", *causes)


def test_a_launcher_with_another_number_of_ranks(refuses, pytestconfig):
    launcher = [Path(sys.executable).with_name("mpiexec.gforker"), "-n", "3"]  # it opens no port
    command = [sys.executable, "-m", "graphshard", "run", "out.onnx"]
    result = subprocess.run(
        [*launcher, *command, "--inputs", "in.npz", "--outputs", "out.npz"],
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | ONE_HOST_SETTINGS | {"PYTHONPATH": str(pytestconfig.rootpath)},
    )
    assert (result.returncode, result.stderr.count("error:")) == (2, 1), result.stderr
    assert "3 ranks" in result.stderr
    assert not Path("out.npz").exists()
