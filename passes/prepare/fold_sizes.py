"""Compute sizes from the inputs' shapes alone, so that `Shape` keeps its global meaning.

    h = MatMul (x, w)                          h = MatMul (x, w)
    s = Shape (h)                        →     s = Concat (Shape <end = 1> (x), [768])

Afterwards no node reads the shape of a tensor that may be split, and each equality that
`infer_sizes` relied on has a node that checks it.
"""

import onnx_ir as ir

from graphshard.graph.builder import Builder
from graphshard.graph.facts import all_nodes, contents_of, is_arithmetic, mark_arithmetic
from graphshard.graph.program import replace_value
from graphshard.graph.shapes.symbols import Requirement
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import Original
from graphshard.sharding.size import Size


class FoldSizes(Pass):
    name = "fold_sizes"
    requires, ensures = GraphState.SIZED, GraphState.FOLDED

    original: Original

    def run(self) -> None:
        self._check_requirements()
        nodes = list(all_nodes(self.graph))
        folded = dict.fromkeys(node for node in nodes if _holds_sizes(node))
        for node in folded:
            (value,) = node.outputs
            if value.is_graph_output() or any(user not in folded for user in value.consumers()):
                self._fold(node, value)
        self.program.remove_unused()
        self.program.sort()

    def _fold(self, node: ir.Node, old: ir.Value) -> None:
        contents = contents_of(old)
        assert contents is not None
        b = Builder(self.program, node)
        new = b.value(contents.tolist())
        if old.is_graph_output():
            replace_value(old, b.Identity(new))
            return
        old.replace_all_uses_with(new)
        if new.producer() and new.name not in self.original.names:
            old.name, new.name = new.name, old.name

    def _check_requirements(self) -> None:
        checked = set()
        for requirement in self.program.symbols.requirements:
            left, right, node = requirement
            graph = self.graph if node is None else node.graph
            if graph is None or (left, right, graph) in checked:
                continue
            checked.add((left, right, graph))
            b = Builder(self.program, graph, "check")
            like = [(ir.DataType.BOOL, (1,))]
            (holds,) = b.node("Equal", [[left], [right]], like=like)
            mark_arithmetic(b.nodes[-1])
            b.require(holds, self._sentence(requirement))

    def _sentence(self, requirement: Requirement) -> str:
        def spell(size: Size) -> str:
            if (origin := self.program.symbols.origins.get(str(size))) is None:
                return str(size)
            what = "the rank" if origin.dim is None else f"dimension {origin.dim}"
            return f"{what} of {origin.value.name!r}"

        left, right, node = requirement
        why = "as the model declares" if node is None else f"for node {node.name!r}"
        return f"{spell(left)} equals {spell(right)}, {why}"


def _holds_sizes(node: ir.Node) -> bool:
    if len(node.outputs) != 1 or node.outputs[0].dtype != ir.DataType.INT64 or is_arithmetic(node):
        return False
    contents = contents_of(node.outputs[0])
    return contents is not None and contents.ndim <= 1 and None not in contents.flat
