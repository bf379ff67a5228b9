"""One standard ONNX model that does every rank's work.

Rank 0's values and the outputs keep their names, and all else gets its rank's prefix. The ranks'
copies of each node stand together, so a collective finds all its operands ready and becomes a few
standard ops.
"""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import onnx
from google.protobuf.message import Message
from onnx import GraphProto, NodeProto, TensorProto, helper

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.external import byte_count, read_external
from graphshard.format.files import (
    PathLike,
    atomic_together,
    check_output,
    read_model,
    writing,
)
from graphshard.format.sharded import ShardedModel
from graphshard.format.specialize import specialize
from graphshard.format.stages import includes, makers, on_stage, stage_of, stages_of
from graphshard.format.standard_ops import StandardOps
from graphshard.format.weights import DIGEST_LENGTH
from graphshard.sharding import Mesh

MAX_INLINE_BYTES = 1 << 28  # more weights than this go to external data
MAX_NODE_BYTES = 1 << 28
_SMALL_BYTES = 1024  # shape inference reads tensors this small, and only from inside the model
_PAGE_BYTES = 4096
_Proto = TypeVar("_Proto", bound=Message)
_Copies = Mapping[int, NodeProto]  # of one node, by rank


def unroll(sharded_path: PathLike, plain_path: PathLike) -> Path:
    """Write a sharded model as one standard model, which stock onnxruntime runs."""
    sharded, plain = ShardedModel.load(sharded_path), Path(plain_path)
    folder = sharded.path.parent
    check_output(plain, *sharded.files)
    model = unroll_stored(sharded)
    stored = [t for t in model.graph.initializer if t.data_location == TensorProto.EXTERNAL]
    large = sum(map(byte_count, stored)) > MAX_INLINE_BYTES
    for tensor in stored:
        if not large or byte_count(tensor) <= _SMALL_BYTES:
            tensor.raw_data = b"".join(read_external(tensor, folder))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    # The digest in the name keeps an earlier model's data whole until that model is replaced.
    data = plain.with_name(f"{plain.name}.{sharded.manifest.digest}.data")
    earlier, targets = _data_of(plain), [data, plain] if large else [plain]
    with atomic_together(targets) as scratches:
        if large:
            _move_data([t for t in stored if t.external_data], folder, scratches[0], data.name)
        scratches[-1].write_bytes(model.SerializeToString())
    with writing(plain):
        for stale in earlier - set(targets):
            stale.unlink(missing_ok=True)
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
                weights[key] = _copy(shard)
                weights[key].name = prefix + shard.name
            shared[shard.name] = weights[key].name
            stored.add(shard.name)
        if rank:
            _keep(graph.initializer, lambda tensor: tensor.name not in constants)
            _keep(graph.value_info, lambda value, shared=shared: value.name not in shared)
            for field in "input", "output", "sparse_initializer":
                graph.ClearField(field)
            _rename(graph, prefix, shared)
        graphs.append(graph)

    model = _copy(proto)
    _keep(model.opset_import, lambda opset: opset.domain != ops.DOMAIN)
    _keep(model.metadata_props, lambda entry: entry.key != ops.MANIFEST)
    model.graph.CopyFrom(_Merger(mesh, proto.graph).merge_stages(graphs))
    _keep(model.graph.input, lambda value: value.name not in stored)
    model.graph.initializer.extend(weights.values())
    return model


def rank_prefixes(graph: GraphProto, mesh: Mesh) -> list[str]:
    """What the unrolled model puts before the names of each rank's results."""
    stem = _unused_stem(graph)
    return [f"{stem}{rank}/" if rank else "" for rank in range(mesh.size)]


def output_ranks(graph: GraphProto, mesh: Mesh) -> dict[str, int]:
    """The first rank that has each output."""
    stages = makers(graph)
    return {v.name: on_stage(mesh, 0, stages.get(v.name, [0])[0]) for v in graph.output}


class _Merger:
    """Interleaves the ranks' copies of a graph, whose names already differ."""

    def __init__(self, mesh: Mesh, graph: GraphProto) -> None:
        self.mesh, self.graph = mesh, graph
        self.types = {value.name: value.type.tensor_type.elem_type for value in _values(graph)}
        stem = _unused_stem(graph)
        self.names = (f"{stem}s/{number}" for number in itertools.count())

    def merge_stages(self, graphs: Sequence[GraphProto]) -> GraphProto:
        """Every rank's main graph, though each has only the nodes of its own stage."""
        nodes = {rank: iter(graph.node) for rank, graph in enumerate(graphs)}
        stage = {rank: stage_of(self.mesh, rank) for rank in nodes}
        rows = (
            {rank: next(own) for rank, own in nodes.items() if includes(stages, stage[rank])}
            for stages in map(stages_of, self.graph.node)
        )
        merged = self._merge(graphs, rows)
        # Rank 0 has only the constants and the outputs of its own stage.
        for field in "initializer", "sparse_initializer":
            known = {_name(tensor) for tensor in getattr(merged, field)}
            constants = getattr(self.graph, field)
            getattr(merged, field).extend(each for each in constants if _name(each) not in known)
        own = {value.name: value for value in graphs[0].output}
        del merged.output[:]
        merged.output.extend(own.get(value.name, value) for value in self.graph.output)
        return merged

    def _merge_bodies(self, graphs: Sequence[GraphProto], ranks: Iterable[int]) -> GraphProto:
        rows = zip(*(graph.node for graph in graphs), strict=True)
        return self._merge(graphs, (dict(zip(ranks, row, strict=True)) for row in rows))

    def _merge(self, graphs: Sequence[GraphProto], rows: Iterable[_Copies]) -> GraphProto:
        """Every graph's nodes and constants, with the first one's inputs and outputs."""
        merged = _copy(graphs[0])
        del merged.node[:]
        for graph in graphs[1:]:
            merged.initializer.extend(graph.initializer)
            merged.sparse_initializer.extend(graph.sparse_initializer)
            merged.value_info.extend(graph.value_info)
        for copies in rows:
            first = next(iter(copies.values()))
            if ops.is_op(first, ops.SEND):
                self._sent = copies
            elif ops.is_op(first, ops.RECV):
                merged.node.extend(self._receive(copies))
            elif first.domain == ops.DOMAIN:
                self._collective(first, copies, merged)
            elif not ops.communicates(first):
                merged.node.extend(copies.values())
            elif first.op_type == "If":
                merged.node.append(self._if(list(copies.values()), copies))
            elif first.op_type == "Loop":
                merged.node.append(self._loop(list(copies.values()), copies))
            else:
                raise InputError(f"a collective may not stand inside {first.op_type}")
        return merged

    def _receive(self, copies: _Copies) -> Iterator[NodeProto]:
        """A Recv comes right after its Send."""
        for rank, copy in copies.items():
            sender = on_stage(self.mesh, rank, helper.get_node_attr_value(copy, "source"))
            yield helper.make_node("Identity", self._sent[sender].input, copy.output)

    def _collective(self, first: NodeProto, copies: _Copies, graph: GraphProto) -> None:
        axes = [axis.decode() for axis in helper.get_node_attr_value(first, "axes")]
        dtype = self.types.get(first.input[0]) or self.types.get(first.output[0], 0)
        for group in self.mesh.groups(axes):
            if group[0] in copies:
                StandardOps(graph, self.names, [copies[rank] for rank in group], dtype).write()

    def _if(self, copies: Sequence[NodeProto], ranks: Iterable[int]) -> NodeProto:
        node = _copy(copies[0])
        node.output[:] = [name for copy in copies for name in copy.output]
        for own, *branches in zip(*map(ops.subgraphs, [node, *copies]), strict=True):
            own.CopyFrom(self._merge_bodies(branches, ranks))
            own.output.extend(value for branch in branches[1:] for value in branch.output)
        return node

    def _loop(self, copies: Sequence[NodeProto], ranks: Iterable[int]) -> NodeProto:
        node = _copy(copies[0])
        bodies = [next(ops.subgraphs(copy)) for copy in copies]
        carried = len(bodies[0].input) - 2

        def by_role(lists: Sequence[Sequence[Any]]) -> list[Any]:
            """Every rank's carried values, then every rank's scan outputs."""
            parts = [each[:carried] for each in lists] + [each[carried:] for each in lists]
            return list(itertools.chain(*parts))

        node.input.extend(name for copy in copies[1:] for name in copy.input[2:])
        node.output[:] = by_role([copy.output for copy in copies])
        body = self._merge_bodies(bodies, ranks)
        for other in bodies[1:]:
            body.input.extend(other.input[2:])
            for ours, theirs in zip(body.input[:2], other.input[:2], strict=True):
                body.node.insert(0, helper.make_node("Identity", [ours.name], [theirs.name]))
        del body.output[1:]
        body.output.extend(by_role([each.output[1:] for each in bodies]))
        next(ops.subgraphs(node)).CopyFrom(body)
        return node


def _values(graph: GraphProto) -> Iterator[onnx.ValueInfoProto]:
    for part in ops.graphs(graph):
        yield from (*part.input, *part.value_info, *part.output)


def _tensors(graph: GraphProto) -> Iterator[TensorProto]:
    for part in ops.graphs(graph):
        yield from (*part.initializer, *(sparse.values for sparse in part.sparse_initializer))


def _name(tensor: TensorProto | onnx.SparseTensorProto) -> str:
    return tensor.name if isinstance(tensor, TensorProto) else tensor.values.name


def _unused_stem(graph: GraphProto) -> str:
    names = {value.name for value in _values(graph)} | {tensor.name for tensor in _tensors(graph)}
    names.update(name for node in ops.walk(graph.node) for name in (node.name, *node.output))
    stem = "rank"
    while any(name.startswith(stem) for name in names):
        stem += "_"
    return stem


def _rename(graph: GraphProto, prefix: str, shared: dict[str, str]) -> None:
    def own(name: str) -> str:
        return shared.get(name, prefix + name)

    for node in ops.walk(graph.node):
        node.name = node.name and prefix + node.name
        node.input[:], node.output[:] = list(map(own, node.input)), list(map(own, node.output))
    for tensor in _tensors(graph):
        tensor.name = own(tensor.name)
    for value in _values(graph):
        value.name = own(value.name)
        # onnxruntime takes equal names for equal sizes, but data-dependent ones differ by rank.
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = prefix + dim.dim_param


def _copy(message: _Proto) -> _Proto:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def _keep(field: Any, wanted: Callable[..., bool]) -> None:
    kept = [_copy(entry) for entry in field if wanted(entry)]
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
    try:
        tensors = read_model(plain).graph.initializer
    except InputError:
        return set()
    ours = re.compile(rf"{re.escape(plain.name)}\.[0-9a-f]{{{DIGEST_LENGTH}}}\.data")
    names = {entry.value for tensor in tensors for entry in tensor.external_data}
    return {plain.with_name(name) for name in names if ours.fullmatch(name)}
