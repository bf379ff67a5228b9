"""Small sharded models written by hand, so that the format is tested without the compiler."""

import numpy as np
import onnx

from graphshard.format.manifest import Boundary, Manifest, Weight
from graphshard.format.save import save_sharded
from graphshard.format.sharded import ShardedModel
from graphshard.format.weights import weight_files
from graphshard.sharding import Mesh, ShardingSpec
from tests import harness

HEADER = '<ir_version: 10, opset_import: ["": 18, "ai.graphshard": 1]>\n'
WEIGHTS = {
    "w": np.arange(40 * 30, dtype=np.float32).reshape(40, 30),
    "bias": np.arange(30, dtype=np.float32),
}
LINEAR = """
linear (float[n, 40] x, float[40, columns] w, float[30] bias) => (float[n, 30] y)
<int64[2] counts = {15, 15}> {
    part = MatMul(x, w)
    whole = ai.graphshard.AllGather <axes = ["tp"], dim = 1> (part, counts)
    y = Add(whole, bias)
}
"""


def parse(text):
    return onnx.parser.parse_model(HEADER + text)


def run_stock(model, **feed):
    return list(harness.run_stock(model, feed).values())


def flip(path, at):
    """Change one bit of a file."""
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def sign_again(path):
    """Give a sharded model whose weight files were edited the checksums of what they now hold."""
    model = ShardedModel.load(path)
    stored = {f.name: (path.parent / f.name).read_bytes() for f in weight_files(model.manifest)}

    def read(weight, rank):
        shards = (shard for file in weight_files(model.manifest, rank) for shard in file.shards)
        shard = next(shard for shard in shards if shard.weight.name == weight.name)
        yield stored[shard.file][shard.offset : shard.offset + shard.length]

    del model.proto.metadata_props[-1]
    save_sharded(path, model.proto, model.manifest, read)


def save_linear(path, scale=1, **options):
    """x @ w + bias on dp=2,tp=2, with the columns of w split over tp."""
    mesh = Mesh("dp=2,tp=2")
    specs = {"w": "_,tp", "bias": "_"}
    weights = [
        Weight(name, onnx.TensorProto.FLOAT, ShardingSpec.parse(spec, mesh, WEIGHTS[name].shape))
        for name, spec in specs.items()
    ]

    def read(weight, rank):
        yield weight.spec.shard(scale * WEIGHTS[weight.name], rank).tobytes()

    manifest = Manifest(mesh, [Boundary("x")], [Boundary("y")], weights, symbols={"n": ("x", 0)})
    return save_sharded(path, parse(LINEAR), manifest, read, **options)
