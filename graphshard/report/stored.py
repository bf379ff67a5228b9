"""Comparing the weights that a sharded model stores with the original's, whatever the inputs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from graphshard.format import ops
from graphshard.format.external import read_external
from graphshard.format.sharded import ShardedModel
from graphshard.format.weights import StoredShard, bits
from graphshard.report.compare import Array, Comparison, Tolerance, compare
from graphshard.sharding.size import static


def compare_weights(
    graph: onnx.GraphProto, folder: Path, sharded: ShardedModel, tolerance: Tolerance
) -> Iterator[Comparison]:
    """For each weight that both models have, its worst shard. One weight is in memory at a time."""
    shards = defaultdict[str, dict[str, tuple[int, StoredShard]]](dict)
    for rank in range(sharded.manifest.mesh.size):
        for shard in sharded.shards(rank):
            shards[shard.weight.name].setdefault(shard.file, (rank, shard))
    originals = _constants(graph)
    for weight in sharded.manifest.weights:
        tensor, spec = originals.get(weight.name), weight.spec
        if not tensor or (tensor.data_type, *tensor.dims) != (weight.dtype, *static(spec.shape)):
            continue  # the compiler derived it
        whole, results = _read(tensor, folder), []
        for rank, shard in shards[weight.name].values():
            got, part = (
                _read(shard.as_external_tensor(), sharded.path.parent),
                spec.shard(whole, rank),
            )
            if not np.array_equal(got, part):
                result = compare(weight.name, got, part, tolerance)
                results.append(replace(result, name=f"{weight.name!r} on rank {rank}"))
        yield max(results, key=Comparison.severity, default=Comparison(repr(weight.name)))


def _constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """By name, but for the names that several subgraphs use."""
    found = defaultdict[str, list[onnx.TensorProto]](list)
    for part in ops.graphs(graph):
        for tensor in part.initializer:
            found[tensor.name].append(tensor)
        for node in part.node:
            if node.op_type == "Constant":
                found[node.output[0]] += (each.t for each in node.attribute)
    return {name: tensors[0] for name, tensors in found.items() if len(tensors) == 1}


def _read(tensor: onnx.TensorProto, folder: Path) -> Array:
    if tensor.data_location == tensor.EXTERNAL:
        data = b"".join(read_external(tensor, folder))
        if bits(tensor.data_type) >= 8:  # and perhaps too large for a message
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            return np.frombuffer(data, dtype).reshape(tensor.dims)
        tensor = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data)
    return onnx.numpy_helper.to_array(tensor)
