"""Interleaving the ranks' copies of a graph, with standard ops in place of their communication."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper

from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.stages import includes, on_stage, stage_of, stages_of
from graphshard.format.standard_ops import StandardOps
from graphshard.sharding import Mesh

_Copies = Mapping[int, NodeProto]  # of one node, by rank


class Merger:
    """Of the SPMD `graph`, whose copies' names already differ."""

    def __init__(self, mesh: Mesh, graph: GraphProto) -> None:
        self.mesh, self.graph = mesh, graph
        self.types = {value.name: value.type.tensor_type.elem_type for value in ops.values(graph)}
        stem = unused_stem(graph)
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
        merged = ops.copy(graphs[0])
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
        node = ops.copy(copies[0])
        node.output[:] = [name for copy in copies for name in copy.output]
        for own, *branches in zip(*map(ops.subgraphs, [node, *copies]), strict=True):
            own.CopyFrom(self._merge_bodies(branches, ranks))
            own.output.extend(value for branch in branches[1:] for value in branch.output)
        return node

    def _loop(self, copies: Sequence[NodeProto], ranks: Iterable[int]) -> NodeProto:
        node = ops.copy(copies[0])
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


def _name(tensor: TensorProto | onnx.SparseTensorProto) -> str:
    return tensor.name if isinstance(tensor, TensorProto) else tensor.values.name


def unused_stem(graph: GraphProto) -> str:
    names = {value.name for value in ops.values(graph)} | {
        tensor.name for tensor in ops.tensors(graph)
    }
    names.update(name for node in ops.walk(graph.node) for name in (node.name, *node.output))
    stem = "rank"
    while any(name.startswith(stem) for name in names):
        stem += "_"
    return stem
