"""The price of one mesh, counted on the sharded model that it gives."""

from dataclasses import dataclass

from graphshard.errors import InputError
from graphshard.format.stages import AXIS, stage_count, stage_graph, stage_of
from graphshard.garbage import paused_collection
from graphshard.passes.manager import PassManager
from graphshard.passes.propagate.assign_stages import AssignStages
from graphshard.passes.results import BoundRules, Layouts
from graphshard.plan.syntax import Plan
from graphshard.planner.candidate import Candidate, Spent, pipelined
from graphshard.planner.costs import rank_loads
from graphshard.planner.goal import Goal, refuse_fallbacks
from graphshard.planner.meshes import busy_axes
from graphshard.planner.overhead import overhead_bytes, tied_bytes
from graphshard.planner.program import Batching, Priceable, batch_symbol, training_bytes
from graphshard.planner.subject import Subject
from graphshard.planner.work import Work
from graphshard.sharding.size import evaluate, symbols


@dataclass(frozen=True)
class Priced:
    candidate: Candidate
    peak: int  # the candidate's memory, and onnxruntime's own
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
    program = Priceable.of(manager, batch, subject.step)
    _check_serves(manager, program.given, goal)
    batching = program.batching(mesh, goal.objective)
    rows = batching.part_rows if subject.step else batching.rows
    costs = program.costs([rows], mesh=mesh)
    weights, peaks, _ = rank_loads(costs, program.graph, program.manifest).tolist()
    if subject.step:
        weights, peaks = _with_training(program, batching, weights, peaks)
    fullest = max(range(mesh.size), key=lambda rank: weights[rank] + peaks[rank])
    held = weights[fullest], peaks[fullest]
    own = stage_graph(program.graph, stage_of(mesh, fullest))
    tied = 0 if subject.step else tied_bytes(costs, own, fullest)
    times = _times(program, batching, goal)
    sizes = {name: size for name, size in program.sizes.items() if name in costs.sizes.used}
    used = (layout.axes for layout in manager[Layouts].ops.values())
    return Priced(
        Candidate(mesh, *times, *held, batching.rows, compiled=True),
        sum(held) + tied + overhead_bytes(peaks[fullest]),
        sizes,
        [name for name in sizes if name not in program.given],
        max(costs.total(costs.collected)),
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


def _with_training(
    program: Priceable, batching: Batching, weights: list[int], peaks: list[int]
) -> tuple[list[int], list[int]]:
    mesh, costs = program.manifest.mesh, program.costs([batching.part_rows])
    count = stage_count(mesh)
    closings = [program.closing(costs, stage) for stage in range(count)]
    stages = [stage_of(mesh, rank) for rank in range(mesh.size)]
    return (
        [own + closings[stage].state[0] for own, stage in zip(weights, stages, strict=True)],
        [
            training_bytes(peak, closings[stage].gradients[0], batching.parts, count - stage)
            for peak, stage in zip(peaks, stages, strict=True)
        ],
    )


def _times(program: Priceable, batching: Batching, goal: Goal) -> tuple[float, float, float]:
    """Those of the first rank of each stage, which has the largest shards."""
    mesh, costs = program.manifest.mesh, program.costs([batching.part_rows])

    def spent(work: Work) -> Spent:
        return Spent(work.computing(goal.cluster), work.communicating(goal.cluster, mesh))

    graph, stages = costs.as_run(program.graph), range(stage_count(mesh))
    each = [spent(Work.of(stage_graph(graph, stage), costs)) for stage in stages]
    closing = max((spent(program.closing(costs, stage).work) for stage in stages), key=sum)
    full = program.stays_full(goal.objective)
    return pipelined(
        max(each, key=sum), sum(map(sum, each)), batching.parts, closing, stays_full=full
    )
