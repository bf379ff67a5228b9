"""One standard ONNX model that does every rank's work.

Rank 0's values and the outputs keep their names, and all else gets its rank's prefix. The ranks'
copies of each node stand together, so a collective finds all its operands ready and becomes a few
standard ops.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import onnx
from onnx import GraphProto, TensorProto

from graphshard.errors import InputError
from graphshard.format import causes, ops
from graphshard.format.external import byte_count, data_files, read_external
from graphshard.format.files import PathLike, atomic_together, check_output
from graphshard.format.merge import Merger, unused_stem
from graphshard.format.sharded import ShardedModel
from graphshard.format.specialize import specialize
from graphshard.format.stages import makers, on_stage
from graphshard.format.weights import DIGEST_LENGTH
from graphshard.sharding import Mesh

MAX_INLINE_BYTES = 1 << 28  # more weights than this go to external data
MAX_NODE_BYTES = 1 << 28
_SMALL_BYTES = 1024  # shape inference reads tensors this small, and only from inside the model
_PAGE_BYTES = 4096


def unroll(sharded: PathLike, output: PathLike) -> Path:
    """Write a sharded model as one standard model, which stock onnxruntime runs."""
    source, plain = ShardedModel.load(sharded), Path(output)
    folder = source.path.parent
    check_output(plain, *source.files)
    model = unroll_stored(source)
    stored = [t for t in model.graph.initializer if t.data_location == TensorProto.EXTERNAL]
    large = sum(map(byte_count, stored)) > MAX_INLINE_BYTES
    for tensor in stored:
        if not large or byte_count(tensor) <= _SMALL_BYTES:
            tensor.raw_data = b"".join(read_external(tensor, folder))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    # The digest in the name keeps an earlier model's data whole until that model is replaced.
    data = plain.with_name(f"{plain.name}.{source.manifest.digest}.data")
    earlier, targets = _data_of(plain), [data, plain] if large else [plain]
    with atomic_together(targets, earlier) as scratches:
        if large:
            _move_data([t for t in stored if t.external_data], folder, scratches[0], data.name)
        scratches[-1].write_bytes(model.SerializeToString())
    return plain


def unroll_stored(sharded: ShardedModel) -> onnx.ModelProto:
    """The unrolled model, whose weights are external data in the sharded model's own files."""
    return unroll_model(
        sharded.proto,
        sharded.manifest.mesh,
        lambda rank: [shard.as_external_tensor() for shard in sharded.shards(rank)],
    )


def unroll_model(
    proto: onnx.ModelProto, mesh: Mesh, shards: Callable[[int], Iterable[TensorProto]]
) -> onnx.ModelProto:
    """Unroll the SPMD model `proto`, where `shards(rank)` gives that rank's weights."""
    if sum(node.ByteSize() for node in proto.graph.node) * mesh.size > MAX_NODE_BYTES:
        raise InputError(
            f"the nodes of {mesh.size:,} ranks take over {MAX_NODE_BYTES >> 20} MiB, "
            f"the limit for one model: unroll a smaller mesh"
        )
    prefixes, givers = rank_prefixes(proto.graph, mesh), output_ranks(proto.graph, mesh)
    constants = {tensor.name for tensor in proto.graph.initializer}
    constants |= {sparse.values.name for sparse in proto.graph.sparse_initializer}
    weights: dict[bytes, TensorProto] = {}  # by content, so that replicas are stored once
    graphs, stored = [], set()
    for rank, prefix in enumerate(prefixes):
        graph = specialize(proto.graph, mesh, rank)
        shared = {name: name for name in ("", *constants, *(value.name for value in graph.input))}
        shared |= {name: name for name, giver in givers.items() if giver == rank}
        for shard in shards(rank):
            key = hashlib.sha256(shard.SerializeToString()).digest()
            if key not in weights:
                weights[key] = ops.copy(shard)
                weights[key].name = prefix + shard.name
            shared[shard.name] = weights[key].name
            stored.add(shard.name)
        if rank:
            _keep(graph.initializer, lambda tensor: tensor.name not in constants)
            # onnxruntime infers some results' types wrongly, unless they are declared.
            graph.value_info.extend(graph.output)
            _keep(graph.value_info, lambda value, shared=shared: value.name not in shared)
            for field in "input", "output", "sparse_initializer":
                graph.ClearField(field)
            add_prefix(graph, prefix, shared)
        graphs.append(graph)

    model = ops.copy(proto)
    _keep(model.opset_import, lambda opset: opset.domain != ops.DOMAIN)
    _keep(model.metadata_props, lambda entry: entry.key not in (ops.MANIFEST, causes.KEY))
    model.graph.CopyFrom(Merger(mesh, proto.graph).merge_stages(graphs))
    _keep(model.graph.input, lambda value: value.name not in stored)
    model.graph.initializer.extend(weights.values())
    return model


def rank_prefixes(graph: GraphProto, mesh: Mesh) -> list[str]:
    """What the unrolled model puts before the names of each rank's results."""
    stem = unused_stem(graph)
    return [f"{stem}{rank}/" if rank else "" for rank in range(mesh.size)]


def output_ranks(graph: GraphProto, mesh: Mesh) -> dict[str, int]:
    """The first rank that has each output."""
    stages = makers(graph)
    return {v.name: on_stage(mesh, 0, stages.get(v.name, [0])[0]) for v in graph.output}


def add_prefix(graph: GraphProto, prefix: str, shared: dict[str, str]) -> None:
    """Put `prefix` before every name in the graph, but for those that `shared` gives another."""

    def own(name: str) -> str:
        return shared.get(name, prefix + name)

    for node in graph.node:
        node.name = node.name and prefix + node.name
        node.input[:], node.output[:] = list(map(own, node.input)), list(map(own, node.output))
        for inner in ops.subgraphs(node):
            # Ops such as BeamSearch read the names of their subgraphs' inputs and outputs.
            kept = {v.name: v.name for v in (*inner.input, *inner.output) if node.domain}
            add_prefix(inner, prefix, shared | kept if kept else shared)
    for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
        tensor.name = own(tensor.name)
    for value in (*graph.input, *graph.value_info, *graph.output):
        value.name = own(value.name)
        # onnxruntime takes equal names for equal sizes, but data-dependent ones differ by rank.
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = prefix + dim.dim_param


def _keep(field: Any, wanted: Callable[..., bool]) -> None:
    kept = [ops.copy(entry) for entry in field if wanted(entry)]
    del field[:]
    field.extend(kept)


def _move_data(tensors: Iterable[TensorProto], folder: Path, target: Path, location: str) -> None:
    with target.open("wb") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % _PAGE_BYTES))
            place = {"location": location, "offset": str(file.tell())}
            file.writelines(read_external(tensor, folder))
            for entry in tensor.external_data:
                entry.value = place.get(entry.key, entry.value)


def _data_of(plain: Path) -> set[Path]:
    """The data that an earlier `unroll` wrote for the model now at `plain`."""
    ours = re.compile(rf"{re.escape(plain.name)}\.[0-9a-f]{{{DIGEST_LENGTH}}}\.data")
    return {file for file in data_files(plain) if ours.fullmatch(file.name)}
