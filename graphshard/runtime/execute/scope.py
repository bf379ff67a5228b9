"""What the steps of one graph share: the types of its values, its constants and its weights."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx

from graphshard.format import ops
from graphshard.format.weights import StoredShard
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import DTYPES, Array, Value, read_only

_INLINE_BYTES = 1024  # shape inference cannot read external data
_SHARED_BYTES = 1 << 20  # a smaller weight may be copied for each reader


class Scope:
    """Covers all subgraphs too, as names are unique across them."""

    def __init__(
        self,
        rank: Rank,
        model: onnx.ModelProto,
        graph: onnx.GraphProto,
        stored: Sequence[StoredShard],
        folder: Path,
    ) -> None:
        self.rank = rank
        self.header = onnx.ModelProto(
            ir_version=max(model.ir_version, 4),
            opset_import=[entry for entry in model.opset_import if entry.domain != ops.DOMAIN],
            functions=model.functions,
        )
        self.infos = {
            info.name: info
            for part in ops.graphs(graph)
            for info in (*part.output, *part.value_info, *part.input)
            if info.type.WhichOneof("value")
        }
        self.constants: dict[str, onnx.TensorProto] = {}
        self._stored = {shard.weight.name: shard for shard in stored}
        # onnxruntime follows no link that leads out of the folder.
        self._files = {shard.file: (folder / shard.file).resolve() for shard in stored}
        parents = [path.parent for path in self._files.values()]
        self.folder = Path(os.path.commonpath(parents)) if parents else None
        self._maps: dict[str, Array] = {}
        for name, shard in self._stored.items():
            self.constants[name] = self._initializer(shard)
        self._shared = set() if rank.engine.accelerated else _shared_weights(graph, stored)

    def is_built_in(self, name: str) -> bool:
        """Whether a segment holds the value as an initializer, rather than being fed it."""
        return name in self.constants and name not in self._shared

    def take_constants(self, graph: onnx.GraphProto) -> list[onnx.NodeProto]:
        """Note the constants of `graph`, and return its other nodes."""
        inputs = {info.name for info in graph.input}
        self.constants |= {t.name: t for t in graph.initializer if t.name not in inputs}
        others = []
        for node in graph.node:
            if (node.domain, node.op_type) == ("", "Constant") and node.attribute[0].HasField("t"):
                node.attribute[0].t.name = node.output[0]
                self.constants[node.output[0]] = node.attribute[0].t
            else:
                others.append(node)
        return others

    def location(self, name: str) -> str | None:
        return ops.metadata(self.infos[name]).get(ops.LOCATION) if name in self.infos else None

    def on_device(self, name: str) -> bool:
        """Whether the value lives in an accelerator's memory on this rank."""
        return (
            self.rank.engine.accelerated
            and self.location(name) == ops.DEVICE
            and self.infos[name].type.tensor_type.elem_type in DTYPES
        )

    def load(self, tensor: onnx.TensorProto) -> Value:
        """A constant or a weight as a value, for a reader that is not a segment."""
        if tensor.data_location == onnx.TensorProto.EXTERNAL and tensor.data_type in DTYPES:
            shard = self._stored[tensor.name]
            return self._bytes(shard).view(DTYPES[tensor.data_type]).reshape(shard.shape)
        if tensor.data_type in DTYPES:
            return read_only(onnx.numpy_helper.to_array(tensor))
        model = onnx.ModelProto()
        model.CopyFrom(self.header)
        model.graph.initializer.append(tensor)
        model.graph.output.add(name=tensor.name)
        engine = self.rank.engine
        session = engine.open(model, self.folder, on_host=True)
        return session._sess.run_with_ort_values({}, [tensor.name], engine.run_options)[0]

    def _initializer(self, shard: StoredShard) -> onnx.TensorProto:
        tensor = shard.as_external_tensor()
        if shard.length <= _INLINE_BYTES:
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            with self._files[shard.file].open("rb") as file:
                file.seek(shard.offset)
                tensor.raw_data = file.read(shard.length)
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = os.path.relpath(self._files[shard.file], self.folder)
        return tensor

    def _bytes(self, shard: StoredShard) -> Array:
        if shard.file not in self._maps:
            self._maps[shard.file] = np.asarray(np.memmap(self._files[shard.file], np.uint8, "r"))
        return self._maps[shard.file][shard.offset : shard.offset + shard.length]


def _shared_weights(graph: onnx.GraphProto, stored: Sequence[StoredShard]) -> set[str]:
    """The weights that onnxruntime would copy for each of several readers, though it need not."""
    readers = defaultdict(list)
    for node in ops.walk(graph.node):
        looks_up_rows = node.op_type == "Gather" and not any(axis.i for axis in node.attribute)
        for name in () if looks_up_rows else node.input:
            readers[name].append(node.op_type)
    return {
        shard.weight.name
        for shard in stored
        if shard.weight.dtype == onnx.TensorProto.FLOAT
        and shard.length >= _SHARED_BYTES
        and len(kinds := readers[shard.weight.name]) > 1
        and set(kinds) <= {"Gather", "Gemm", "MatMul"}
    }


def reads(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    """The values that `nodes` and their subgraphs take from outside, in order of first use."""
    found: dict[str, None] = {}
    made = {""}
    for node in nodes:
        captured = (name for graph in ops.subgraphs(node) for name in _captures(graph))
        found |= {name: None for name in (*node.input, *captured) if name not in made}
        made.update(node.output)
    return list(found)


def writes(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    return [name for node in nodes for name in node.output if name]


def _captures(graph: onnx.GraphProto) -> Iterator[str]:
    own = {*(i.name for i in graph.input), *(t.name for t in graph.initializer)}
    own.update(writes(graph.node))
    used = (*reads(graph.node), *(info.name for info in graph.output))
    return (name for name in used if name not in own)
