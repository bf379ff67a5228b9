"""Under `pp`, let each stage that uses a tied weight keep its own part of the gradient.

    head: phase 2,  table: phase 3             w/grad   = Identity (table)       phase 3
    w/grad = Identity (Add (head, table)) →    w/grad_1 = Identity (head)        phase 2

The parts are added once a step. Otherwise the head's would travel with every micro-batch.
"""

import onnx_ir as ir

from graphshard.analysis.phasing import Phasing
from graphshard.format import ops
from graphshard.format.stages import stage_count
from graphshard.graph.builder import Builder
from graphshard.graph.facts import is_floating, shape_of
from graphshard.graph.op import Op
from graphshard.graph.phases import backward_phase, set_phases, stage_in
from graphshard.graph.program import remove_node
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.training.results import BackwardPass, GradientParts

_Parts = dict[int, ir.Value]  # by stage


class PartGradients(Pass):
    name = "part_gradients"
    requires = GraphState.SCHEDULED

    backward: BackwardPass

    def run(self) -> GradientParts:
        self._count, found = stage_count(self.mesh), GradientParts({})
        if self._count == 1:
            return found
        self.graph.sort()
        self._phases = Phasing(self.graph, self._count).phases
        for weight in self.backward.trained:
            whole, self._replaced = self.backward.gradients[weight], list[ir.Node]()
            self._holders = {stage for user in weight.consumers() for stage in self._stages(user)}
            assert self._stages(whole.producer()) <= self._holders, f"{whole.name} is astray"
            parts = found.by_stage[weight] = self._parts(whole, min(self._holders))
            first, *others = parts.values()
            self.graph.outputs[self.graph.outputs.index(whole)] = first
            self.graph.outputs.extend(others)
            for node in reversed(self._replaced):
                remove_node(node)
        return found

    def _stages(self, node: ir.Node | None) -> set[int]:
        phases = self._phases.get(node, ()) if node else ()
        return {stage_in(phase, self._count) for phase in phases}

    def _parts(self, value: ir.Value, reader: int) -> _Parts:
        """Values on the weight's stages that add up to `value`, which stage `reader` reads."""
        node, stages = value.producer(), self._stages(value.producer())
        if node is None or len(self._holders) == 1 or len(stages & self._holders) != 1:
            return {reader: value}
        (own,) = stages & self._holders
        terms = _terms(node) if len(value.uses()) <= 1 else []
        found = [self._parts(term, own) for term in terms]
        if set().union(*found) <= {own}:
            return {own: value}
        self._replaced.append(node)
        return {
            stage: self._again(node, [parts[stage] for parts in found if stage in parts], stage)
            for stage in sorted(set().union(*found))
        }

    def _again(self, node: ir.Node, terms: list[ir.Value], stage: int) -> ir.Value:
        if len(terms) < len(_terms(node)):
            return terms[0]
        (old,), b = node.outputs, Builder(self.program, node)
        operands, like = [*terms, *node.inputs[len(terms) :]], [(old.dtype, shape_of(old))]
        (new,) = b.node(node.op_type, operands, node.attributes, domain=node.domain, like=like)
        b.nodes[-1].metadata_props.update(node.metadata_props)
        set_phases(b.nodes[-1], [backward_phase(stage, self._count)])
        return new


def _terms(node: ir.Node) -> list[ir.Value]:
    """The operands, if the node can as well work on each stage's part of them apart."""
    op = Op(node)
    if node.domain == ops.DOMAIN:
        return [op.input()] if op.attribute("reduction", "sum") == "sum" else []
    if op.type == "Add" and all(shape_of(op.input(at)) == op.result_shape() for at in (0, 1)):
        return [op.input(0), op.input(1)]
    linear = op.type in ("Cast", "Identity", "Reshape") and is_floating(op.input())
    return [op.input()] if linear else []
