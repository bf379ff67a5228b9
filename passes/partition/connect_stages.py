"""Put the stages one after the other, and carry values between them by Send and Recv.

    h = MatMul (x, w1)      phase 0            h = MatMul (x, w1)                    stage 0
    y = MatMul (h, w2)      phase 1      →     m = Send <targets = [1]> (h)          stage 0
                                               r = Recv <source = 0> (m)             stage 1
                                               y = MatMul (r, w2)                    stage 1

A shard or a partial sum goes as it is, to the rank that has the same place on every other axis.
"""

import onnx_ir as ir

from graphshard.analysis.phasing import Phasing
from graphshard.analysis.trunk import nested, readers_by_value
from graphshard.errors import InputError
from graphshard.format import ops
from graphshard.format.stages import AXIS, Stages, write_stages
from graphshard.graph.builder import Builder
from graphshard.graph.facts import shape_of, values
from graphshard.graph.phases import PHASES, backward_phase, stage_in
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import Layouts, Staging


class ConnectStages(Pass):
    name = "connect_stages"
    requires, ensures = GraphState.PLACED, GraphState.CONNECTED

    staging: Staging
    layouts: Layouts

    def run(self) -> Staging:
        self._count = self.staging.count
        if self._count == 1:
            return self.staging
        self._phases = Phasing(self.graph, self._count).phases
        # Nodes go by phase. Within one, the messages come last, so that they cut no segment.
        self._order = {node: (min(self._phases[node]), False) for node in self.graph}
        readers = readers_by_value(self.graph)
        holders = self._holders(readers)
        for value, nodes in readers.items():
            if source := value.producer():
                self._connect(value, source, nodes)
        order = sorted(self.graph, key=self._order.__getitem__)
        self.graph.remove(order)
        self.graph.extend(order)
        for node in order:
            node.metadata_props[ops.STAGES] = write_stages(self._stages(node))
            if self._order[node][0] >= self._count:
                node.metadata_props[ops.BACKWARD] = "1"
        for value in values(self.graph):
            value.metadata_props.pop(PHASES, None)
        return Staging(self._count, holders, self.staging.batch)

    def _stages(self, *nodes: ir.Node) -> set[int]:
        return {stage_in(phase, self._count) for node in nodes for phase in self._phases[node]}

    def _holders(self, readers: dict[ir.Value, list[ir.Node]]) -> dict[ir.Value, Stages]:
        holders = dict(self.staging.weights)
        for weight in self.graph.initializers.values():
            own = tuple(sorted(self._stages(*readers.get(weight, ())))) or (0,)
            holders.setdefault(weight, own)
        return holders

    def _connect(self, value: ir.Value, source: ir.Node, readers: list[ir.Node]) -> None:
        made = self._stages(source)
        away = [node for node in readers if not self._stages(node) <= made]
        stage = min(made)
        backwards = [node for node in away if max(self._stages(node)) < stage]
        forwards = [node for node in away if node not in backwards]
        for nodes, phase in (forwards, stage), (backwards, backward_phase(stage, self._count)):
            if nodes:
                self._carry(value, source, phase, nodes)

    def _carry(self, value: ir.Value, source: ir.Node, phase: int, readers: list[ir.Node]) -> None:
        if value.type is None:
            raise InputError(
                f"{value.name!r} would pass between stages, but its type is unknown: declare it in "
                "the model, or cut elsewhere with a [stage] table"
            )
        stage, targets = stage_in(phase, self._count), self._stages(*readers)
        b = Builder(self.program, self.graph, value.name)
        sent = self._message(b, ops.SEND, value, targets=sorted(targets))
        passed = self._message(b, ops.RECV, sent, source=stage)
        for node, phases in zip(b.nodes, ({stage}, targets), strict=True):
            node.metadata_props[ops.CARRIES] = source.metadata_props.get(
                ops.CARRIES, value.name or ""
            )
            # A node that every stage runs needs the value within this very phase.
            self._phases[node], self._order[node] = phases, (phase, stage not in targets)
        self.graph.remove(b.nodes)
        source.append(b.nodes)
        for node in (inner for reader in readers for inner in nested(reader)):
            for position, operand in enumerate(node.inputs):
                if operand is value:
                    node.replace_input_with(position, passed)

    def _message(self, b: Builder, op: str, value: ir.Value, **attributes: object) -> ir.Value:
        attributes["axes"] = [AXIS]
        like = [(None, shape_of(value))]
        (result,) = b.node(op, [value], attributes, domain=ops.DOMAIN, like=like)
        result.type = value.type
        result.metadata_props[ops.LOCATION] = value.metadata_props[ops.LOCATION]
        if value in self.layouts.specs:
            self.layouts.specs[result] = self.layouts.specs[value]
        return result
