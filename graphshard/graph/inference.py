"""Sizes through a whole graph, into and out of If, Loop and Scan."""

from collections.abc import Sequence

import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.graph.facts import all_nodes, constant_of, contents_of, shape_of, subgraphs, values
from graphshard.graph.leniency import conform, hide_shapes
from graphshard.graph.op import NoRule, Op, op_name
from graphshard.graph.program import Program, remove_node, replace_value
from graphshard.graph.scan import arrange_scan_outputs, scan_to_loop
from graphshard.graph.shapes.schemas import is_known
from graphshard.graph.shapes.size_rules import Dims
from graphshard.graph.validity import require_valid
from graphshard.sharding.size import Shape, Size, maximum, symbols

_CARRIED = "carried sizes"


class GraphInference:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._inference, self._symbols = program.inference, program.symbols
        # The nodes that inference rejects and onnxruntime takes, each with the objection.
        self.rejected: dict[ir.Node, str] = {}

    def infer(self, graph: ir.Graph) -> None:
        self._infer_nodes(graph)
        self._symbols.node = None
        for value in values(graph):
            self._inference.refresh(value)

    def _infer_nodes(self, graph: ir.Graph) -> None:
        for node in graph:  # also visits nodes that are inserted after the current one
            self._symbols.node = node
            match op_name(node):
                case "If":
                    self._if(node)
                case "Loop":
                    self._loop(node)
                case "Scan":
                    scan_to_loop(self._program, node)
                    self._loop(node)
                    arrange_scan_outputs(self._program, node)
                case _ if any(subgraphs(node)):
                    self._opaque(node)
                case _:
                    self._plain(node)

    def _plain(self, node: ir.Node) -> None:
        if not node.domain and not is_known(node):
            require_valid(self._program.graph)
        try:
            conform(self._program, node)
            self._inference.infer(node)
        except (InputError, NoRule) as error:
            require_valid(self._program.graph)
            self.rejected.setdefault(node, str(error))
            hide_shapes(self._program, node)
            self._inference.infer_types(node)

    def _opaque(self, node: ir.Node) -> None:
        for inner in [inner for graph in subgraphs(node) for inner in all_nodes(graph)]:
            conform(self._program, inner)
        if op_name(node) == "SequenceMap":
            for value, end in zip(node.outputs, next(subgraphs(node)).outputs, strict=True):
                value.type = value.type or (end.type and ir.SequenceType(end.type))
        self._inference.infer_types(node)

    def _if(self, node: ir.Node) -> None:
        op = Op(node)
        if (condition := constant_of(op.input())) is not None and node.graph is not None:
            self._inline(node, op.attribute("then_branch" if condition.any() else "else_branch"))
            return
        outer = set(self._symbols.origins)
        branches = list(subgraphs(node))
        for branch in branches:
            with self._symbols.scope():
                self.infer(branch)
        self._symbols.node = node
        for value, *ends in zip(node.outputs, *(b.outputs for b in branches), strict=True):
            value.type = ends[0].type or ends[1].type or value.type
            self._inference.give(value, _agreed(list(map(shape_of, ends)), outer))

    def _inline(self, node: ir.Node, branch: ir.Graph) -> None:
        """Put a branch that always runs in the If's place. It is inferred next."""
        ends, nodes = list(branch.outputs), list(branch)
        branch.outputs.clear()
        branch.remove(nodes)
        node.append(nodes)
        for value, end in zip(node.outputs, ends, strict=True):
            replace_value(value, end)
        remove_node(node)

    def _loop(self, node: ir.Node) -> None:
        (body,) = subgraphs(node)
        for value, dtype in zip(body.inputs, (ir.DataType.INT64, ir.DataType.BOOL), strict=False):
            value.type = ir.TensorType(dtype)
            self._inference.give(value, [1] * len(value.shape or ()))
        starts = [value for value in node.inputs[2:] if value is not None]
        outer = set(self._symbols.origins)
        carried = self._settle(node, body, starts, outer)
        self._symbols.node = node
        ends = body.outputs[1:]
        for value, start, dims in zip(node.outputs, starts, carried, strict=False):
            value.type = start.type or value.type
            self._inference.give(value, dims)
        for value, end in zip(node.outputs[len(starts) :], ends[len(starts) :], strict=False):
            value.type = end.type or value.type
            dims = _agreed([shape_of(end)], outer)
            self._inference.give(value, None if dims is None else [_trips(node, body), *dims])

    def _settle(
        self, node: ir.Node, body: ir.Graph, starts: Sequence[ir.Value], outer: set[str]
    ) -> list[Dims | None]:
        """Assume that carried values keep their shapes, and give up each size that changes."""
        # Inside another Loop this runs again, and starts from what it gave up before.
        earlier = node.meta.get(_CARRIED) or [shape_of(start) for start in starts]
        carried = [
            _like(shape_of(start), dims) for start, dims in zip(starts, earlier, strict=True)
        ]
        while True:
            recorded = len(self._symbols.requirements)
            with self._symbols.scope():
                self._symbols.node = node
                for value, start, dims in zip(body.inputs[2:], starts, carried, strict=True):
                    value.type, value.shape = start.type or value.type, None
                    self._inference.give(value, dims)
                self.infer(body)
            pairs = zip(carried, body.outputs[1:], strict=False)
            agreed = [_agreed([dims, shape_of(end)], outer) for dims, end in pairs]
            if agreed == [None if dims is None else list(dims) for dims in carried]:
                node.meta[_CARRIED] = carried
                return carried
            carried = agreed
            del self._symbols.requirements[recorded:]


def _like(shape: Shape | None, earlier: Dims | None) -> Dims | None:
    if shape is None or earlier is None or len(shape) != len(earlier):
        return None
    return [None if before is None else size for size, before in zip(shape, earlier, strict=True)]


def _agreed(shapes: Sequence[Shape | Dims | None], outer: set[str]) -> Dims | None:
    """The sizes that all `shapes` share, and that are known outside the subgraph."""
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes) or len(set(map(len, known))) > 1:
        return None
    return [
        first if first is not None and {first} >= set(others) and symbols(first) <= outer else None
        for first, *others in zip(*known, strict=True)
    ]


def _trips(node: ir.Node, body: ir.Graph) -> Size | None:
    """The trip count of a Loop that never stops early."""
    limit, go = node.inputs[:2]
    going = body.outputs[0]
    while (source := going.producer()) and source.op_type == "Identity":
        going = Op(source).input()

    def always(value: ir.Value) -> bool:
        return (known := constant_of(value)) is not None and bool(known.all())

    if (go is None or always(go)) and (going is body.inputs[1] or always(going)):
        count = None if limit is None else contents_of(limit)
        if count is not None and count.item() is not None:
            return maximum(count.item(), 0)
    return None
