"""Under `pp`, give each node that does real work its stage.

    h = MatMul (x, w1)                         h = MatMul (x, w1)          phase 0
    y = MatMul (h, w2)                   →     y = MatMul (h, w2)          phase 1

Light nodes, and those that later passes add, get theirs in `connect_stages`.
"""

import onnx_ir as ir

from graphshard.analysis.phasing import Phasing
from graphshard.analysis.trunk import Trunk
from graphshard.errors import InputError
from graphshard.format.stages import AXIS, stage_count
from graphshard.graph.facts import all_nodes
from graphshard.graph.modes import draws
from graphshard.graph.phases import given_phases, set_phases
from graphshard.passes.context import GraphState, Pass
from graphshard.passes.results import BoundRules, Original, Staging, TypicalSizes
from graphshard.plan.constraints import Constraints
from graphshard.plan.names import Names
from graphshard.plan.stage_table import ALL, StageTable
from graphshard.strategies.micro_batches import free_batch
from graphshard.strategies.pipeline_parallel import Cutter
from graphshard.strategies.shortfall import stage_warnings

MAX_STAGES = 256


def named_stages(graph: ir.Graph, staging: Staging, original: Original) -> dict[str, int | None]:
    """What the pass has chosen, under the model's own names. None is every stage."""
    found: dict[ir.Value, int | None] = dict.fromkeys(staging.weights)
    for node in graph:
        if phases := given_phases(node):
            found |= dict.fromkeys(node.outputs, phases[0] if len(phases) == 1 else None)
    return {v.name: stage for v, stage in found.items() if v.name and v.name in original.names}


class AssignStages(Pass):
    name = "assign_stages"
    requires = GraphState.ANNOTATED

    original: Original
    bound: BoundRules
    constraints: Constraints
    sizes: TypicalSizes

    def run(self) -> Staging:
        count = stage_count(self.mesh)
        self._check_plan(count)
        if count == 1:
            return Staging(count)
        random = set(filter(draws, all_nodes(self.graph)))
        self.trunk = Trunk(self.graph, self.bound.op_shardings, self.original.names, random)
        names = Names(self.graph, self.original.names, nodes=True)
        table = StageTable(self.trunk, names, self.plan.stages)
        stages = self._choose(table, count)
        for node, stage in stages.items():
            set_phases(node, range(count) if stage == ALL else [stage])
        phases = Phasing(self.graph, count, self.trunk.sources).phases
        for node in self.trunk.nodes:
            set_phases(node, phases[node])
        if ALL not in stages.values() and (idle := set(range(count)) - set(stages.values())):
            self.warn(f"the plan puts nothing on stage {min(idle)} of {AXIS}={count}")
        structure = self.bound.structure(self.graph, self.sizes.given)
        if not self.plan.stages:
            ops = self.trunk.op_shardings
            stages_of = {op: phases[node] for node in self.trunk.nodes for op in ops.get(node, ())}
            self.context.warnings.extend(stage_warnings(structure, stages_of, count))
        batch = None if random else free_batch(structure)
        return Staging(count, dict.fromkeys(table.everywhere, tuple(range(count))), batch)

    def _choose(self, table: StageTable, count: int) -> dict[ir.Node, int]:
        if table.cuts:
            return table.stages(table.in_order())
        cutter = Cutter(self.trunk, self.mesh, self.sizes.of, self.sizes.bytes)
        return table.stages(cutter.cut(count))

    def _check_plan(self, count: int) -> None:
        if count > MAX_STAGES:
            raise InputError(f"{AXIS}={count} is over the limit of {MAX_STAGES} stages")
        for value, spec in self.constraints.specs.items():
            if AXIS in spec.axes:
                raise InputError(
                    f"the plan splits {value.name!r} over {AXIS!r}, but that axis holds pipeline "
                    "stages: place it in the [stage] table, or give the axis another name"
                )
        for entry in self.plan.stages:
            if AXIS not in self.mesh:
                raise InputError(
                    f"the plan has {entry}, but the mesh {self.mesh} has no {AXIS} axis"
                )
            if entry.stage is not None and not 0 <= entry.stage < count:
                raise InputError(
                    f"the plan has {entry}, which is out of range: {AXIS}={count} has stages 0 to "
                    f"{count - 1}"
                )
