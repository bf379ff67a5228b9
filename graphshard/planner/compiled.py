"""The price of one mesh, counted on the sharded model that it gives."""

from dataclasses import dataclass

from graphshard.errors import InputError
from graphshard.format.stages import AXIS, stage_count
from graphshard.garbage import paused_collection
from graphshard.passes.manager import PassManager
from graphshard.passes.propagate.assign_stages import AssignStages
from graphshard.passes.results import BoundRules, Layouts
from graphshard.plan.syntax import Plan
from graphshard.planner.candidate import Candidate, Spent, pipelined
from graphshard.planner.goal import Goal, refuse_fallbacks
from graphshard.planner.memory import rank_memory
from graphshard.planner.meshes import busy_axes
from graphshard.planner.program import Batching, Priceable, batch_symbol
from graphshard.planner.ranks import same
from graphshard.planner.subject import Subject
from graphshard.planner.work import Work
from graphshard.sharding.size import evaluate, symbols


@dataclass(frozen=True)
class Priced:
    candidate: Candidate
    sizes: dict[str, int]  # of the symbols that it depends on
    assumed: list[str]
    ungathered: int  # the bytes of the outputs that only ranks under a launcher hold whole
    idle: list[str]  # the axes that split nothing


@paused_collection()
def price(subject: Subject, plan: Plan, goal: Goal) -> Priced:
    """Raises InputError if the plan does not serve."""
    manager, mesh = subject.start(plan), plan.mesh
    manager.run(until=AssignStages)
    batch = batch_symbol(manager[BoundRules].structure(manager.graph))
    manager.run()
    program = Priceable.of(manager, batch, subject.step, goal.cluster.accelerated)
    _check_serves(manager, program.given, goal)
    batching = program.batching(mesh, goal.objective)
    resident, count = program.resident(batching), stage_count(mesh)
    costs = program.costs([resident.part_rows], mesh=mesh)
    by_stage = (
        rank_memory(program, stage, costs, same(resident.parts), same(count - stage.number))
        for stage in program.stages
    )
    weights, activations, overhead = max(zip(*costs.by_stage(mesh, by_stage), strict=True), key=sum)
    sharded = {name for stage in program.stages for name in stage.sharded_outputs}
    times = _times(program, batching, goal)
    sizes = {name: size for name, size in program.sizes.items() if name in costs.sizes.used}
    used = (layout.axes for layout in manager[Layouts].ops.values())
    return Priced(
        Candidate(mesh, *times, weights, activations, overhead, batching.rows, compiled=True),
        sizes,
        [name for name in sizes if name not in program.given],
        max(costs.total(sharded - program.caches)) if resident.parts == 1 else 0,
        sorted(busy_axes(mesh).difference([AXIS], *used)),
    )


def _check_serves(manager: PassManager, given: dict[str, int], goal: Goal) -> None:
    if goal.strict:
        refuse_fallbacks(manager[Layouts].fallbacks)
    # Some strategies take sizes that broadcast for equal, and would refuse these very inputs.
    for left, right, node in manager.context.program.symbols.requirements:
        always = node is None or node.graph is manager.graph
        if always and symbols(left - right) <= given.keys() and evaluate(left - right, given, 0):
            raise InputError(f"it needs {left} to equal {right}, and the given sizes do not agree")


def _times(program: Priceable, batching: Batching, goal: Goal) -> tuple[float, float, float]:
    """Those of the first rank of each stage, which has the largest shards."""
    mesh, costs = program.manifest.mesh, program.costs([batching.part_rows])

    def spent(work: Work) -> Spent:
        return Spent(work.computing(goal.cluster), work.communicating(goal.cluster, mesh))

    each = [spent(Work.of(stage.graph, costs)) for stage in program.stages]
    closing = max((spent(program.closing(costs, s.number).work) for s in program.stages), key=sum)
    full = program.stays_full(goal.objective)
    return pipelined(
        max(each, key=sum), sum(map(sum, each)), batching.parts, closing, stays_full=full
    )
