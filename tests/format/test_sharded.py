import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

import graphshard
from graphshard import InputError
from graphshard.format import ops
from graphshard.format.files import atomic
from graphshard.format.sharded import ShardedModel
from tests.format.handmade import WEIGHTS, flip, run_stock, save_linear


@pytest.fixture
def out(tmp_path):
    (tmp_path / "model").mkdir()
    save_linear(path := tmp_path / "model" / "out [é].onnx")
    return path


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_manifest(path, change):
    model = onnx.load(path)
    (entry,) = model.metadata_props
    entry.value = change(entry.value)
    onnx.save(model, path)


def test_weight_files_are_safetensors_with_one_share_each(out):
    model = ShardedModel.load(out)
    for rank in range(4):
        files = {shard.file for shard in model.shards(rank)}
        held = {
            name: array for file in files for name, array in load_file(out.parent / file).items()
        }
        assert held.keys() == WEIGHTS.keys()
        assert_array_equal(held["w"], np.hsplit(WEIGHTS["w"], 2)[rank % 2])
    assert len(list(out.parent.glob("*.safetensors"))) == 3


def test_a_rank_needs_only_its_own_files(out):
    next(out.parent.glob("*.tp-1.safetensors")).unlink()
    assert len(ShardedModel.load(out).shards(2)) == 2
    with pytest.raises(InputError, match=r"tp-1\.safetensors.*keep it beside"):
        ShardedModel.load(out).shards(1)


def test_the_folder_can_move_and_the_model_be_renamed(out, tmp_path):
    moved = out.parent.rename(tmp_path / "elsewhere") / out.name
    plain = graphshard.unroll(moved.rename(moved.with_name("new.onnx")), tmp_path / "plain.onnx")
    assert_array_equal(run_stock(plain, x=np.eye(40, dtype="f"))[0], WEIGHTS["w"] + WEIGHTS["bias"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:20], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: data + b"x", "too long"),
    ],
)
def test_refuses_a_damaged_weight_file(out, damage, message):
    file = next(out.parent.glob("*.tp-0.safetensors"))
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=message):
        ShardedModel.load(out).shards(0)


@pytest.mark.parametrize("at", [-1, -1200, -2400])
def test_refuses_a_weight_file_with_one_wrong_bit(out, at):
    file = next(out.parent.glob("*.tp-1.safetensors"))
    flip(file, at)
    assert ShardedModel.load(out).shards(0)
    for read in lambda: ShardedModel.load(out).shards(3), lambda: graphshard.diff(out, out):
        with pytest.raises(InputError, match=r"tp-1\.safetensors is damaged"):
            read()


def test_refuses_a_graph_with_a_wrong_bit_anywhere(out):
    for at in range(out.stat().st_size):
        flip(out, at)
        with pytest.raises(InputError):
            ShardedModel.load(out).shards(0)
        flip(out, at)
    onnx.save(onnx.load(out), out)
    assert ShardedModel.load(out).shards(0)


def test_refuses_the_weights_of_another_rank_or_rewrite(out, tmp_path):
    save_linear(tmp_path / out.name, scale=2)
    own = next(out.parent.glob("*.tp-0.*"))
    for other in next(out.parent.glob("*.tp-1.*")), next(tmp_path.glob("*.tp-0.*")):
        shutil.copyfile(other, own)
        with pytest.raises(InputError, match="another rewrite"):
            ShardedModel.load(out).shards(0)


@pytest.mark.parametrize("text", ["", "{", "[]", "null", '{"version": 1}', "[" * 100_000])
def test_refuses_a_manifest_that_is_none(out, text):
    edit_manifest(out, lambda _: text)
    with pytest.raises(InputError, match="damaged manifest"):
        ShardedModel.load(out)


def weight(**fields):
    return {"weights": [{"name": "w", "dtype": 1, "spec": {"shape": [4], "splits": []}} | fields]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": 3}, "upgrade graphshard"),
        ({"mesh": {"tp": 0}}, "size 0"),
        ({"mesh": {"dp": 4}}, "no axis 'tp'"),
        ({"mesh": 3}, "damaged"),
        ({"stem": "../other"}, "outside its folder"),
        ({"flops": "1 +"}, "damaged"),
        ({"extra": 1}, "damaged"),
        ({"symbols": {"n": ["nothing", 0]}}, "damaged"),
        ({"symbols": {"n": ["x"]}}, "damaged"),
        ({"inputs": [{"name": "nothing", "spec": None}]}, "damaged"),
        ({"outputs": [{"name": "nothing", "spec": None}]}, "damaged"),
        (weight(name="nothing"), "damaged"),
        (weight(dtype=999), "damaged"),
        (weight(spec=None), "damaged"),
        (weight(spec={"shape": ["n"], "splits": []}), "damaged"),
        (weight(spec={"shape": [4], "splits": [["tp", 1, 1, 2, []]]}), "damaged"),
    ],
    ids=str,
)
def test_refuses_a_damaged_manifest(out, fields, message):
    edit_manifest(out, lambda text: json.dumps(json.loads(text) | fields))
    with pytest.raises(InputError, match=message):
        ShardedModel.load(out)


@pytest.mark.parametrize("location", ["cpu:1", "pinned:local", "device:0", ""])
def test_refuses_a_location_that_is_wrong_on_some_rank(out, location):
    model = onnx.load(out)
    model.graph.value_info.add(name="part").metadata_props.add(key=ops.LOCATION, value=location)
    onnx.save(model, out)
    with pytest.raises(InputError, match=f"places 'part' at '{location}'"):
        ShardedModel.load(out)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
@pytest.mark.parametrize("moment", ["writing", 0, 1, 2, 3])
@pytest.mark.parametrize("scale", [1, 2])
def test_an_earlier_model_survives_a_failure_at_any_moment(out, monkeypatch, error, moment, scale):
    """The moments are the writing of a shard, and each of the four renames."""
    before, renames = snapshot(out.parent), iter(range(4))

    def fail_at(now):
        if now == moment:
            raise error

    replace = Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: fail_at(next(renames)) or replace(*paths))
    with pytest.raises(InputError if isinstance(error, OSError) else KeyboardInterrupt):
        save_linear(out, scale, on_written=lambda _: fail_at("writing"))
    assert snapshot(out.parent) == before


def test_saving_again_removes_only_the_earlier_weights(out):
    save_linear(out.with_name(f"{out.name}.bak"))
    neighbours = {name: data for name, data in snapshot(out.parent).items() if ".bak" in name}
    digest = save_linear(out, scale=2).digest
    after = snapshot(out.parent)
    assert neighbours.items() <= after.items()
    assert all(digest in name for name in after.keys() - neighbours.keys() - {out.name})


def test_a_renamed_or_copied_model_keeps_its_weights(out):
    renamed = out.rename(out.with_name("kept.onnx"))
    save_linear(out, scale=2)
    save_linear(shutil.copyfile(out, out.with_name("copy.onnx")), scale=3)
    assert ShardedModel.load(renamed).shards(0) and ShardedModel.load(out).shards(0)


@pytest.mark.parametrize("keep", [shutil.copyfile, os.link, os.rename])
def test_a_copy_keeps_its_weights_when_the_original_is_written_again(out, keep):
    keep(out, kept := out.with_name("kept.bak"))
    for scale in 1, 2, 3:
        save_linear(out, scale)
    assert ShardedModel.load(kept).shards(0)
    assert len(list(out.parent.glob("*.safetensors"))) == 2 * 3


def test_a_link_stays_and_the_weights_go_beside_its_target(out, tmp_path):
    (link := tmp_path / "latest.onnx").symlink_to(out)
    out.chmod(0o640)
    digest = save_linear(link, scale=2).digest
    assert link.is_symlink()
    for model in map(ShardedModel.load, (link, out)):
        assert model.manifest.digest == digest and model.shards(0)
    assert [file.stat().st_mode & 0o777 for file in out.parent.iterdir()] == [0o640] * 4


def test_a_failed_atomic_write_changes_nothing(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(ZeroDivisionError), atomic(path) as scratch:
        scratch.write_text("new")
        raise ZeroDivisionError
    assert snapshot(tmp_path) == {"file": b"old"}
