"""Weights that lie outside the model: read in pieces, through links, and on a failing disk."""

import math
import resource
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import graphshard
from graphshard.format.manifest import Weight
from graphshard.graph import stored
from tests.harness import assert_same, make_model, run_stock, shard

MESH = graphshard.Mesh("a=2,b=3")
SHAPE = (5, 9, 7)
TYPES = [ir.DataType[name] for name in ("FLOAT", "BFLOAT16", "INT4", "UINT4", "UINT2")]
MLP = """
g (float[n, 32] x, float[32, 64] up, float[64, 32] down) => (float[n, 4, 8] y)
<int64[3] target = {0, 4, 8}> {
    wide = MatMul (x, up)
    active = Relu (wide)
    narrow = MatMul (active, down)
    y = Reshape (narrow, target)
}"""


def in_a_file(tmp_path, dtype):
    array = np.random.default_rng(0).integers(4, size=SHAPE).astype(dtype.numpy())
    tensor = ir.Tensor(array, dtype)
    (tmp_path / "data").write_bytes(b"odd" + tensor.tobytes())
    return array, stored.FileTensor(tmp_path / "data", 3, tensor)


def shard_pieces(tensor, spec, rank):
    graph = ir.Graph([], [], nodes=[], initializers=[ir.Value(name="w", const_value=tensor)])
    return list(map(bytes, stored.shard_reader(graph)(Weight("w", tensor.dtype, spec), rank)))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("piece", [3, 20, 130])
@pytest.mark.parametrize("cuts", [[], [(0, 1, 4)], [(1, 3, 9), (2, 1, 6)]])
def test_pieces_are_bounded_and_make_up_the_shard(tmp_path, monkeypatch, dtype, piece, cuts):
    monkeypatch.setattr(stored, "PIECE_ELEMENTS", piece)
    array, tensor = in_a_file(tmp_path, dtype)
    for dim, start, stop in cuts:
        array = array.take(range(start, stop), dim)
        tensor = stored.SlicedTensor(tensor, dim, start, stop)
    assert tensor.tobytes() == ir.Tensor(array, dtype).tobytes()
    specs = [graphshard.ShardingSpec.parse(s, MESH, array.shape) for s in ("a+b,...", "_,a,b")]
    specs.append(graphshard.ShardingSpec(MESH, array.shape).split(1, ["a"], outer=3))
    for spec in specs:
        for rank in 0, 4, 5:
            pieces = shard_pieces(tensor, spec, rank)
            assert b"".join(pieces) == ir.Tensor(spec.shard(array, rank).copy(), dtype).tobytes()
            assert max(map(len, pieces), default=0) <= math.ceil(piece * dtype.itemsize)


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda f: f.unlink(), "No such file"), (lambda f: f.write_bytes(b"odd!"), "cut short")],
)
def test_a_file_that_changes_during_the_rewrite(tmp_path, damage, message):
    _, tensor = in_a_file(tmp_path, ir.DataType.FLOAT)
    damage(tmp_path / "data")
    with pytest.raises(graphshard.InputError, match=message):
        shard_pieces(tensor, graphshard.ShardingSpec(MESH, SHAPE), 0)


def save_external(folder):
    """Every constant goes to the data file, even Reshape's target. Returns a feed and its result."""
    model, feed = make_model(MLP, "up down", sizes={"n": 3})
    expected = run_stock(model, feed)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
        )
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(
        model,
        folder / "model.onnx",
        save_as_external_data=True,
        location="model.onnx_data",
        size_threshold=0,
    )
    assert all(tensor.external_data for tensor in model.graph.initializer)
    return feed, expected


def test_tiny_external_constants_in_a_hugging_face_cache(tmp_path):
    folder, blobs = tmp_path / "snapshots" / "0a1b" / "onnx", tmp_path / "blobs"
    feed, expected = save_external(folder)
    blobs.mkdir()
    for number, file in enumerate(sorted(folder.iterdir())):
        file.rename(blobs / f"{number:064x}")
        file.symlink_to(f"../../../blobs/{number:064x}")
    source = folder / "model.onnx"
    graphshard.annotate(source, tmp_path / "annotated.onnx", mesh="tp=2")
    for sharded in shard(tmp_path / "annotated.onnx", None), shard(source, "tp=2"):
        assert (sharded.collectives, sharded.fallbacks) == (["AllReduce"], [])
        assert_same(sharded.run_unrolled(feed), expected)
    assert graphshard.verify(source, sharded.model.path, feed, expected=expected)


def test_a_disk_that_fills_up_leaves_nothing_behind(tmp_path):
    save_external(tmp_path)
    before = set(tmp_path.iterdir())
    done = subprocess.run(
        [
            sys.executable,
            "-B",
            "-m",
            "graphshard",
            "rewrite",
            tmp_path / "model.onnx",
            tmp_path / "out.onnx",
        ],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (
        2,
        f"error: cannot write {tmp_path / 'out.onnx'}: File too large\n",
    )
    assert set(tmp_path.iterdir()) == before
