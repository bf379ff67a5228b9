"""Resuming: exactly, on another mesh, after a kill, and never from the wrong files."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import graphshard
from graphshard import InputError, RunError
from graphshard.training.checkpoint.folders import read_manifest
from tests.runtime.samples import ROOT, all_end
from tests.training.reference import curve, weights_of
from tests.training.toys import Decoder, Mlp

OPTIONS = {
    "loss": "causal-lm",
    "lr": 0.01,
    "batch_size": 4,
    "steps": 7,
    "schedule": "linear",
    "seed": 3,
}


class StopError(Exception):
    pass


def run(folder, source, **options):
    files = {"data": Decoder.data(10), "checkpoint": folder / "saved", "log": folder / "log"}
    return graphshard.train(source, folder / "out.onnx", **OPTIONS | files | options)


def read_log(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_same_weights(first, second):
    np.testing.assert_equal(weights_of(first), weights_of(second))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A whole run, and in `cut` what it had written after step 5, with a checkpoint of step 4."""
    folder = tmp_path_factory.mktemp("run")
    cut = tmp_path_factory.mktemp("cut")

    def copy(training):
        if training.steps == 5:
            shutil.copytree(folder, cut, dirs_exist_ok=True)

    source = Decoder(dropout=0.1).export(folder / "in.onnx")
    return run(folder, source, mesh="fsdp=2", checkpoint_every=2, watch=copy), cut


@pytest.fixture
def cut(unbroken, tmp_path):
    return shutil.copytree(unbroken[1], tmp_path / "cut")


def test_a_run_resumes_exactly(unbroken, cut):
    """With no setting given again, and from the same numbers in another type."""
    data = {name: array.astype(np.int32) for name, array in Decoder.data(10).items()}
    files = {"data": data, "checkpoint": cut / "saved", "log": cut / "log"}
    done = graphshard.train(cut / "in.onnx", cut / "out.onnx", mesh="fsdp=2", resume=True, **files)
    assert [line["step"] for line in done.history] == [5, 6, 7]
    assert [line["step"] for line in read_log(cut / "log")] == list(range(1, 8))
    np.testing.assert_equal(curve(read_log(cut / "log")), curve(unbroken[0].history))
    assert_same_weights(done.path, unbroken[0].path)
    assert sorted(path.name for path in (cut / "saved").iterdir()) == [
        "step-00000006",
        "step-00000007",
    ]


@pytest.mark.parametrize("mesh", ["dp=1", pytest.param("dp=2,tp=2", marks=pytest.mark.full)])
def test_a_run_resumes_on_another_mesh(unbroken, cut, mesh):
    done = run(cut, cut / "in.onnx", mesh=mesh, resume=True)
    np.testing.assert_allclose(curve(done.history), curve(unbroken[0].history[4:]), rtol=1e-5)
    for name, expected in weights_of(unbroken[0].path).items():
        np.testing.assert_allclose(weights_of(done.path)[name], expected, atol=1e-5)


def test_each_rank_writes_its_share(cut):
    files = [safetensors.numpy.load_file(p) for p in sorted(cut.glob("saved/*4/*.safetensors"))]
    total = 3 * sum(weight.numel() for weight in Decoder().parameters())
    sizes = [sum(array.size for array in file.values()) for file in files]
    assert sum(sizes) == total
    assert max(sizes) < 0.51 * total


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("checkpoint.json", lambda b: b[:50], "checkpoint.json is damaged"),
        ("checkpoint.json", lambda b: b"[]", "checkpoint.json is damaged"),
        ("checkpoint.json", lambda b: b.replace(b'"step": 4', b'"step": 3'), "checksum is wrong"),
        ("checkpoint.json", lambda b: b.replace(b'"version": 2', b'"version": 3'), "version 3"),
        (
            "rank-1.safetensors",
            lambda b: b[:-1] + bytes([b[-1] ^ 1]),
            "rank-1.* damaged .*checksum",
        ),
        pytest.param("rank-0.safetensors", lambda b: b[:-9], "is damaged", marks=pytest.mark.full),
    ],
)
def test_a_damaged_checkpoint_is_refused(cut, name, change, message):
    edit(cut / "saved/step-00000004" / name, change)
    log = (cut / "log").read_bytes()
    with pytest.raises(InputError, match=message):
        run(cut, cut / "in.onnx", mesh="dp=1", resume=True)
    assert (cut / "log").read_bytes() == log
    assert not (cut / "out.onnx").exists()


def test_the_wrong_checkpoint_is_refused(unbroken, cut):
    for source, options, message in [
        (unbroken[0].path, {"resume": True}, "another model's"),
        (cut / "in.onnx", {"resume": True, "optimizer": "sgd"}, "needs --optimizer adamw"),
        (cut / "in.onnx", {"resume": True, "freeze": "up"}, "whether they train 'up'"),
        (cut / "in.onnx", {}, "has a checkpoint of step 4: add --resume"),
        (cut / "in.onnx", {"resume": True, "checkpoint": cut / "typo"}, "typo does not exist"),
    ]:
        with pytest.raises(InputError, match=message):
            run(cut, source, **options)


@pytest.mark.full
def test_a_stream_and_the_loss_scale_resume_too(tmp_path):
    def stop(training):
        if training.steps == 5:
            raise StopError

    source, batches = Mlp().export(tmp_path / "in.onnx"), [Mlp.data(1, seed) for seed in range(4)]
    batches[1]["x"][0, 0] = np.inf  # Tanh keeps the loss finite, but not the gradient
    options = {"data": batches, "epochs": 3, "amp": True, "lr": 0.01}
    expected = graphshard.train(source, tmp_path / "whole.onnx", **options)
    assert [line["step"] for line in expected.history if line["skipped"]] == [2, 6, 10]
    options |= {"checkpoint": tmp_path / "saved", "checkpoint_every": 5}
    with pytest.raises(StopError):
        graphshard.train(source, tmp_path / "out.onnx", watch=stop, **options)
    done = graphshard.train(source, tmp_path / "out.onnx", resume=True, **options)
    np.testing.assert_equal(curve(done.history), curve(expected.history[5:]))
    state = read_manifest(tmp_path / "saved/step-00000012")["engine"]
    assert (state["updates"], state["scaler"]) == (9, {"scale": 2**16 / 8, "good_steps": 2})
    assert_same_weights(done.path, expected.path)


def test_a_loss_that_is_not_finite_ends_the_run_and_keeps_the_checkpoint(tmp_path):
    data = Mlp.data(32)
    data["x"][25] = np.nan
    options = {
        "data": data,
        "shuffle": False,
        "checkpoint": tmp_path / "saved",
        "checkpoint_every": 1,
    }
    with pytest.raises(RunError, match="not finite at step 4"):
        graphshard.train(Mlp().export(tmp_path / "in.onnx"), tmp_path / "out.onnx", **options)
    assert not (tmp_path / "out.onnx").exists()
    last = safetensors.numpy.load_file(tmp_path / "saved/step-00000003/rank-0.safetensors")
    assert all(np.isfinite(array).all() for array in last.values())


@pytest.mark.full
@pytest.mark.parametrize("moment", ["step", "checkpoint"])
def test_a_killed_rank_ends_the_job_and_resume_catches_up(moment, tmp_path):
    source = Decoder(dropout=0.1).export(tmp_path / "in.onnx")
    np.savez(tmp_path / "data.npz", **Decoder.data(30))
    options = {"data": tmp_path / "data.npz", "mesh": "fsdp=2", "loss": "causal-lm", "steps": 12}
    expected = graphshard.train(source, tmp_path / "whole.onnx", **options)
    options |= {"checkpoint": tmp_path / "saved", "checkpoint_every": 5}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    killing = [sys.executable, "-m", "tests.training.killing", moment, tmp_path / "pids"]
    command = [*killing, "train", source, tmp_path / "out.onnx", *flags]
    job = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert job.returncode == 1
    assert "killed by SIGKILL" in job.stderr and "Traceback" not in job.stderr
    assert all_end(list(map(int, (tmp_path / "pids").read_text().split())))
    assert not (tmp_path / "out.onnx").exists()
    assert (tmp_path / "saved/.partial").exists() == (moment == "checkpoint")
    done = graphshard.train(source, tmp_path / "out.onnx", resume=True, **options)
    assert [line["step"] for line in done.history] == list(range(6, 13))
    assert_same_weights(done.path, expected.path)


def test_resuming_with_other_data_is_refused(cut):
    with pytest.raises(InputError, match=r"had 10 shuffled rows in batches of 4, .* batches of 8"):
        run(cut, cut / "in.onnx", mesh="dp=1", resume=True, batch_size=8)
    reversed_rows = {name: array[::-1] for name, array in Decoder.data(10).items()}
    for data in Decoder.data(10, seed=1), reversed_rows:
        with pytest.raises(InputError, match="had other data"):
            run(cut, cut / "in.onnx", mesh="dp=1", resume=True, data=data)


def test_a_flag_that_is_given_outranks_the_checkpoint(cut, cli):
    np.savez(cut / "data.npz", **Decoder.data(10))
    flags = f"--data={cut}/data.npz", f"--checkpoint={cut}/saved", f"--log={cut}/log", "--resume"
    done = cli("train", cut / "in.onnx", cut / "out.onnx", *flags, "--lr=0.6", "--epochs=2")
    assert done.status == 0, done.err
    assert [line["lr"] for line in read_log(cut / "log")[4:]] == pytest.approx([0.2, 0.1])


def test_a_seed_that_is_given_shuffles_from_the_next_epoch_on(tmp_path):
    """At a rate of 0, the loss of a batch of one tells its row."""
    source = Mlp().export(tmp_path / "in.onnx")
    options = {"data": Mlp.data(6), "batch_size": 1, "lr": 0, "checkpoint": tmp_path / "saved"}

    def losses(**more):
        done = graphshard.train(source, tmp_path / "out.onnx", **options | more)
        return [line["loss"] for line in done.history]

    seen = losses(steps=2, seed=3) + losses(steps=4, seed=4, resume=True)
    seen += losses(steps=12, resume=True)
    assert len(set(seen[:6])) == 6
    fresh = losses(steps=12, seed=4, checkpoint=None)
    assert seen[6:] == fresh[6:]
    assert seen[:6] != fresh[:6]


def test_a_folder_that_is_no_checkpoint_is_never_removed(tmp_path):
    (tmp_path / "step-0").mkdir()
    (tmp_path / "step-0/notes.txt").write_text("mine")
    with graphshard.Trainer(Mlp().export(tmp_path / "in.onnx")) as trainer:
        with pytest.raises(InputError, match="step-0 is no checkpoint"):
            trainer.checkpoint(tmp_path)
        trainer.lr = 1e39
        trainer.step(Mlp.data(4))
        with pytest.raises(RunError, match="no longer finite"):
            trainer.save(tmp_path / "out.onnx")
    assert (tmp_path / "step-0/notes.txt").read_text() == "mine"
    assert not (tmp_path / "out.onnx").exists()


def test_skipped_steps_and_a_failed_evaluation_are_warnings_that_lose_nothing(tmp_path):
    batch = Mlp.data(4)
    batch["x"][0, 0] = np.inf
    options = {"data": [batch], "eval_data": iter([{"x": batch["x"]}]), "amp": True}
    done = graphshard.train(Mlp().export(tmp_path / "in.onnx"), tmp_path / "out.onnx", **options)
    assert done.warnings[-2].startswith("no evaluation after step 1")
    assert done.warnings[-1] == "1 of 1 steps overflowed and changed no weight"
    assert done.path.exists()
