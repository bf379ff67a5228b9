"""Training loses no file of the user's, and none of its own work."""

import json
import os
import shutil
import threading

import numpy as np
import pytest

import graphshard
from graphshard import InputError
from graphshard.training.checkpoint import folders
from tests.training.reference import weights_of
from tests.training.toys import Mlp

DATA = Mlp.data(8)


def export(folder):
    return Mlp().export(folder / "in.onnx", save_as_external_data=True, location="in.data")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return export(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def trainer(source):
    with graphshard.Trainer(source, lr=0.1, freeze="w1") as trainer:
        yield trainer


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link])
def test_saving_again_leaves_a_renamed_or_copied_model_as_it_was(trainer, tmp_path, keep):
    for _ in range(2):
        trainer.save(tuned := tmp_path / "tuned.onnx")
    assert names(tmp_path) == ["tuned.onnx", "tuned.onnx.data"]
    keep(tuned, best := tmp_path / "best.onnx")
    before = weights_of(best)
    for _ in range(2):
        trainer.step(DATA)
        trainer.save(tuned)
    np.testing.assert_equal(weights_of(best), before)
    assert (weights_of(tuned)["w2"] != before["w2"]).any()
    assert names(tmp_path) == ["best.onnx", "tuned.onnx", "tuned.onnx.1.data", "tuned.onnx.data"]


def test_a_link_whose_target_would_lack_the_data_is_refused(trainer, tmp_path):
    (tmp_path / "far").mkdir()
    (link := tmp_path / "link.onnx").symlink_to("far/tuned.onnx")
    with pytest.raises(InputError, match="link into another folder"):
        trainer.save(link)


def test_frozen_weights_are_those_that_training_began_with(tmp_path):
    data, out = export(tmp_path).with_name("in.data"), tmp_path / "out.onnx"
    content = data.read_bytes()
    with graphshard.Trainer(tmp_path / "in.onnx", freeze="w1") as trainer:
        data.write_bytes(bytes(len(content)))
        with pytest.raises(InputError, match=r"in\.data was changed"):
            trainer.save(out)
        assert not out.exists()
        data.write_bytes(content)
        data.unlink()
        data.write_bytes(bytes(len(content)))
        trainer.save(out)
    np.testing.assert_equal(weights_of(out)["w1"], Mlp().w1.detach().numpy())


def test_only_a_runs_own_checkpoints_are_removed(source, trainer, tmp_path):
    for _ in range(2):
        trainer.step(DATA)
        trainer.checkpoint(tmp_path)
    first, before = min(tmp_path.iterdir()), snapshot(tmp_path)
    with graphshard.Trainer(source, resume=first, lr=0.5) as fork:
        for _ in range(2):
            fork.step(DATA)
            with pytest.raises(InputError, match="no checkpoint of this run"):
                fork.checkpoint(tmp_path)
    assert snapshot(tmp_path) == before
    (first / "notes.txt").write_text("mine")
    for _ in range(2):
        trainer.step(DATA)
        trainer.checkpoint(tmp_path)
    assert len(names(tmp_path)) == 3 and (first / "notes.txt").exists()


def test_a_trainer_resumes_with_its_settings(source, tmp_path):
    settings = {"optimizer": "sgd", "momentum": 0.5, "clip_norm": 0.01, "weight_decay": 0.3}
    with graphshard.Trainer(source, freeze="b?", **settings) as trainer:
        trainer.lr = 0.25
        trainer.step(DATA)
        trainer.checkpoint(tmp_path)
        expected = [trainer.step(DATA) for _ in range(2)]
    with graphshard.Trainer(source, resume=tmp_path) as trainer:
        assert [trainer.step(DATA) for _ in range(2)] == expected
        trainer.checkpoint(tmp_path)
        trainer.position = {1, 2}
        with pytest.raises(InputError, match="cannot hold this `position`"):
            trainer.checkpoint(tmp_path)


def test_a_full_checkpoint_disk_costs_no_step(source, tmp_path, monkeypatch):
    def full(*paths):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(folders, "sync", full)
    os.mkfifo(pipe := tmp_path / "log")
    lines = []
    reader = threading.Thread(
        target=lambda: lines.extend(pipe.read_text().splitlines()), daemon=True
    )
    reader.start()
    options = {"steps": 3, "checkpoint": tmp_path / "run", "checkpoint_every": 2, "log": pipe}
    with pytest.raises(InputError, match=r"out\.onnx is written, but not the last .* No space"):
        graphshard.train(source, tmp_path / "out.onnx", data=DATA, **options)
    reader.join()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3]
    assert (weights_of(tmp_path / "out.onnx")["w2"] != weights_of(source)["w2"]).any()
    assert not names(tmp_path / "run")
