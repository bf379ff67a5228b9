"""`--engine ort-training` against graphshard's own engine. `make test-full` builds its environment."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import graphshard
from tests.training import test_real_models as real
from tests.training.reference import curve, weights_of
from tests.training.toys import Convolutional, Decoder, Mlp, save

PYTHON = Path(__file__).parents[2] / ".venv-ort-training/bin/python"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": "dp=2"}, "needs onnxruntime-training-cpu 1.19.2"),
        ({"mesh": "dp=2,tp=2"}, "cannot serve the mesh dp=2,tp=2"),
        ({"mesh": "fsdp=2"}, "cannot serve the mesh fsdp=2"),
        ({"mesh": "dp=2", "shard": ["w1=_,dp"]}, "cannot serve --shard"),
        ({"amp": True}, "cannot serve --amp"),
        ({"optimizer": "adagrad"}, "cannot serve --optimizer adagrad"),
        ({"optimizer": "sgd", "momentum": 0.9}, "cannot serve SGD with --momentum"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(graphshard.InputError, match=message):
        graphshard.Trainer(Mlp().export(tmp_path / "in.onnx"), engine="ort-training", **options)


def train_there(source, data, **options):
    """Run the command in the package's environment. Returns how it ended."""
    folder = source.parent
    np.savez(folder / "data.npz", **data)
    flags = [f"--{key.replace('_', '-')}" + f"={x}" * (x is not True) for key, x in options.items()]
    command = [PYTHON, "-c", "from graphshard.cli import main; main()", "train", source]
    files = [folder / "theirs.onnx", "--data", folder / "data.npz", "--log", folder / "log.jsonl"]
    return subprocess.run(
        [*command, *files, "--engine=ort-training", *flags],
        capture_output=True,
        text=True,
        timeout=600,
    )


def log_of(source):
    return list(map(json.loads, source.with_name("log.jsonl").read_text().splitlines()))


def compare(source, data, **options):
    """Both engines log the same numbers. Returns the weights of each."""
    done = train_there(source, data, **options)
    assert done.returncode == 0, done.stderr
    assert "onnxruntime:" not in done.stderr
    ours = graphshard.train(source, source.with_name("ours.onnx"), data=data, **options)
    logs = log_of(source), ours.history
    np.testing.assert_allclose(*(curve([x for x in log if "loss" in x]) for log in logs), rtol=1e-3)
    assert [line.keys() for line in logs[0]] == [line.keys() for line in logs[1]]
    held_out = ([line["eval_loss"] for line in log if "eval_loss" in line] for log in logs)
    np.testing.assert_allclose(*held_out, rtol=1e-3)
    return weights_of(source.with_name("theirs.onnx")), weights_of(ours.path)


@pytest.mark.full
def test_uneven_rows_an_idle_rank_accumulation_and_clipping(tmp_path):
    module = Decoder(dropout=0.25)
    module.text = module.text.replace("training = {1}", "training = {0}")  # it must change nothing
    source, data = module.export(tmp_path / "in.onnx"), Decoder.data(11)
    options = {"loss": "causal-lm", "lr": 0.01, "clip_norm": 0.5, "accumulate": 2, "freeze": "wk"}
    run = {"mesh": "dp=2", "batch_size": 5, "epochs": 3, "eval_data": tmp_path / "data.npz"}
    theirs, ours = compare(source, data, **options, **run)
    for name, array in ours.items():
        np.testing.assert_allclose(theirs[name], array, atol=1e-4, err_msg=name)


@pytest.mark.full
def test_a_model_s_own_loss_of_two_means(tmp_path):
    text = """g (float[n, 4] x, int64[n] y) => (float loss) {
        z = MatMul (x, w)  entropy = SoftmaxCrossEntropyLoss <ignore_index = -100> (z, y)
        squares = Mul (w, w)  penalty = ReduceMean <keepdims = 0> (squares)
        loss = Add (entropy, penalty) }"""
    source = save(tmp_path / "in.onnx", text, {"w": np.eye(4, dtype="f") + 2})
    data = {"x": np.eye(5, 4, dtype="f"), "y": np.array([-100, -100, 1, 0, 3])}
    run = {"mesh": "dp=2", "steps": 3, "eval_data": tmp_path / "data.npz"}
    compare(source, data, loss="output:loss", accumulate=2, lr=0.1, **run)


@pytest.mark.full
def test_running_statistics_are_the_mean_of_the_ranks(tmp_path):
    source, data = Convolutional().export(tmp_path / "in.onnx"), Convolutional.data(5)
    done = train_there(source, data, mesh="dp=2", steps=1)
    assert "their own statistics" in done.stderr
    ours = graphshard.train(source, tmp_path / "ours.onnx", data=data, steps=1)
    means = (weights_of(path)["mean"] for path in (tmp_path / "theirs.onnx", ours.path))
    np.testing.assert_allclose(*means, atol=1e-6)


@pytest.mark.full
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "resnet"])
def test_real_architectures(tmp_path, name):
    source = real.export(real.build(name), name, tmp_path / "in.onnx")
    options = {"mesh": "dp=1", "optimizer": "sgd"} if name == "resnet" else {"mesh": "dp=2"}
    loss = real.OPTIONS[name].get("loss", "cross-entropy")
    compare(source, real.batch(name, 1), loss=loss, steps=10, **options)


@pytest.mark.full
def test_resuming_with_dropout_is_exact(tmp_path):
    source, data = Decoder(dropout=0.25).export(tmp_path / "in.onnx"), Decoder.data(9)
    options = {"mesh": "dp=2", "loss": "causal-lm", "batch_size": 4}
    assert train_there(source, data, steps=4, **options).returncode == 0
    whole = weights_of(tmp_path / "theirs.onnx")
    options["checkpoint"] = tmp_path / "saved"
    assert train_there(source, data, steps=2, **options).returncode == 0
    assert train_there(source, data, steps=4, resume=True, **options).returncode == 0
    np.testing.assert_equal(weights_of(tmp_path / "theirs.onnx"), whole)
    with pytest.raises(graphshard.InputError, match="needs --engine ort-training"):
        graphshard.Trainer(source, engine="graphshard", resume=options["checkpoint"])
    with pytest.raises(graphshard.InputError, match="ort-training needs onnxruntime-training"):
        graphshard.Trainer(source, resume=options["checkpoint"])


@pytest.mark.full
def test_an_op_without_a_gradient_there(tmp_path):
    text = "g (float[n, 4] x) => (float[n, 4] y) { h = MatMul (x, w)  y = Softsign (h) }"
    source = save(tmp_path / "in.onnx", text, {"w": np.eye(4, dtype="f") + 2})
    done = train_there(source, {"x": np.ones((2, 4), "f"), "labels": [0, 1]})
    assert done.returncode == 2
    assert "Softsign" in done.stderr
    assert "Traceback" not in done.stderr
