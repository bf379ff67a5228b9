"""`graphshard train`, and all that it refuses before the first step."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import graphshard
from graphshard import InputError
from graphshard.training.sharded_engine import ShardedEngine
from tests.training.reference import curve, train_in_torch, weights_of
from tests.training.toys import Decoder, Mlp, save

DATA = Mlp.data(10)
TRAIN = "train", "in.onnx", "out.onnx"


@pytest.fixture(autouse=True)
def files(folder):
    Mlp().export("in.onnx")
    np.savez("data.npz", **DATA)


@pytest.fixture
def no_ranks(monkeypatch):
    monkeypatch.setattr(ShardedEngine, "start", lambda engine: None)


def test_the_command(cli, folder):
    safetensors.numpy.save_file(DATA | {"labels": DATA["labels"].astype(np.int32)}, "d.safetensors")
    flags = "--data d.safetensors --eval-data data.npz --eval-every 2 --steps 3 --batch-size 10"
    done = cli(*TRAIN, *flags.split(), "--optimizer=SGD", "--lr=0.5", "--freeze=b?", "--log=log")
    assert done.status == 0, done.err
    assert done.out.splitlines()[:3] == [
        "trained: 1,260 numbers in w1, w2",
        "frozen (on request): 65 numbers in b1, b2",
        "frozen (constant): 1 number in half",
    ]
    assert "wrote out.onnx: step 3/3, loss " in done.out and "rows/s" in done.out
    assert "no plan given: using dp=1" in done.err

    module = Mlp()
    module.b1.requires_grad = module.b2.requires_grad = False
    _, history = train_in_torch(module, [DATA] * 4, optimizer="sgd", lr=0.5)
    log = [json.loads(line) for line in (folder / "log").read_text().splitlines()]
    assert [line["step"] for line in log] == [1, 2, 3]
    np.testing.assert_allclose(curve(log), history[:3], rtol=1e-5)
    assert [line.get("eval_loss") for line in log] == [None, *map(pytest.approx, history[2:, 0])]
    np.testing.assert_equal(weights_of("out.onnx")["b1"], module.b1.numpy())


def refused(cli, flags="", data="data.npz"):
    before = set(Path().iterdir())
    done = cli(*TRAIN, "--data", data, *shlex.split(flags))
    assert done.status == 2
    assert set(Path().iterdir()) == before
    return done.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--loss hinge", "--loss is 'hinge': choose one of"),
        ("--loss output:z", "has only 'y'"),
        ("--loss causal-lm", "at least 3 dimensions"),
        ("--loss mse", "'labels' has shape [8] in a batch, but must have [8, 5]"),
        ("--optimizer lion", "--optimizer is 'lion'"),
        ("--momentum 0.9", "adamw takes no --momentum"),
        ("--betas 0.9 1", "--betas is 1.0"),
        ("--lr nan", "--lr is nan"),
        ("--lr -1", "--lr is -1.0"),
        ("--clip-norm 0", "--clip-norm is 0"),
        ("--zero 12", "--zero is 12"),
        ("--batch-size 0", "--batch-size is 0"),
        ("--accumulate 0", "--accumulate is 0"),
        ("--steps 2 --epochs 2", "give only one"),
        ("--schedule step", "--schedule is 'step'"),
        ("--eval-every 2", "--eval-every needs --eval-data"),
        ("--resume", "--resume needs --checkpoint"),
        ("--checkpoint data.npz", "cannot write data.npz"),
        ("--engine other", "--engine is 'other'"),
        ("--freeze w3", "near names are 'w"),
        ("--freeze y", "matches no weight"),
        ("--freeze '*'", "no weight is left to train"),
        ("--log data.npz", "the same file as"),
        ("--log out.onnx", "the same file as out.onnx"),
        ("--log absent/log", "does not exist"),
        ("--eval-data absent.npz", "cannot read absent.npz"),
    ],
)
def test_bad_flags(cli, no_ranks, flags, message):
    assert message in refused(cli, flags)


def labelled(last):
    return DATA | {"labels": np.append(DATA["labels"][:-1], last)}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": DATA["x"]}, "bad.npz lacks 'labels': it has 'x'"),
        ({"X": DATA["x"], "labels": DATA["labels"]}, "lacks 'x'"),
        (DATA | {"x": DATA["x"][:9]}, "'x' has 9, 'labels' has 10"),
        (DATA | {"x": np.array([[1], [1, 2]], object)}, "Python objects"),
        (DATA | {"x": DATA["x"][:, :3]}, "but must have [8, 16]"),
        (DATA | {"x": DATA["x"].astype(str)}, "give numbers"),
        ({name: array[:0] for name, array in DATA.items()}, "has no rows"),
        (labelled(5), "holds 5, which is out of range"),
        (labelled(-1), "holds -1, which is out of range"),
        (labelled(0.5), "must be int64"),
        (DATA | {"labels": np.full(10, -100)}, "only ignored labels"),
    ],
)
def test_bad_data(cli, no_ranks, arrays, message):
    np.savez("bad.npz", **arrays)
    assert message in refused(cli, data="bad.npz")
    assert message in refused(cli, "--eval-data bad.npz")


def test_ids_out_of_range_in_the_last_row(cli, no_ranks):
    Decoder().export("in.onnx")
    data = Decoder.data(20)
    data["ids"][-1, -1] = 23
    np.savez("bad.npz", **data)
    assert "'ids' holds 23, which is out of range" in refused(cli, "--loss causal-lm", "bad.npz")


@pytest.mark.full
def test_a_terminal_shows_a_bar(cli, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    done = cli(*TRAIN, "--data=data.npz")
    assert done.status == 0
    assert re.search(r"step 2/2, loss \d.* rows/s .*━", done.err)


QUANTIZED = """g (float[batch, 16] x) => (float[batch, 5] y) <float scale = {0.1}> {
    w = DequantizeLinear (packed, scale)  y = Gemm (x, w, bias)
}"""


def test_bad_models(cli, no_ranks):
    bias = {"bias": np.zeros(5, np.float32)}
    save("in.onnx", QUANTIZED, bias | {"packed": np.ones((16, 5), np.int8)})
    assert "'packed' matches only quantized weights" in refused(cli, "--unfreeze packed")
    reasons = {weight.name: weight.frozen for weight in graphshard.Trainer("in.onnx").weights}
    assert reasons == {"packed": "quantized", "scale": "quantized", "bias": None}

    weight = {"w": np.ones((16, 5), np.float32)}
    save("in.onnx", "g (float[4, 16] x) => (float[4, 5] y) { y = MatMul (x, w) }", weight)
    assert "dynamic batch size" in refused(cli, "--batch-size 4")
    save(
        "in.onnx",
        "g (float[n, 16] x) => (float[n, 5] y) { s = Det (w)  z = MatMul (x, v)  y = Mul (z, s) }",
        {"w": np.eye(3, dtype="f") + 1, "v": weight["w"]},
    )
    assert "no gradient for Det" in refused(cli)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": 5}, "the data is a int"),
        ({"data": []}, "no batch"),
        ({"data": [(DATA["x"], DATA["labels"])]}, "is a tuple: give a dict"),
        ({"data": [{"x": [[1], [1, 2]], "labels": [0, 0]}]}, "ragged"),
        ({"data": iter([DATA]), "epochs": 2}, "lasts one epoch"),
        ({"data": (batch for batch in [DATA]), "schedule": "linear"}, "needs --steps"),
    ],
)
def test_bad_iterables(no_ranks, options, message):
    with pytest.raises(InputError, match=message):
        graphshard.train("in.onnx", "out.onnx", **options)


@pytest.mark.parametrize("option", ["cluster", "save_plan"])
def test_the_log_replaces_no_file_of_the_planners(option, tmp_path):
    source, file = Mlp().export(tmp_path / "in.onnx"), tmp_path / "mine.toml"
    file.write_text("# mine")
    options = {"data": Mlp.data(4), "ranks": 1, "log": file, option: file}
    with pytest.raises(graphshard.InputError, match="choose another name"):
        graphshard.train(source, tmp_path / "out.onnx", **options)
    assert file.read_text() == "# mine"
