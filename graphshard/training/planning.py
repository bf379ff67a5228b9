"""The planner's view of training: the gradient program, and what a step adds to it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from graphshard.api.choose_plan import typical_lengths
from graphshard.passes.manager import PassManager
from graphshard.plan.syntax import Plan
from graphshard.planner.candidate import Choice
from graphshard.planner.goal import Goal
from graphshard.planner.search import Progress, choose
from graphshard.planner.subject import StepSettings, Subject, WeightUpdate
from graphshard.training.compile.programs import trained_forms
from graphshard.training.compile.task import Task
from graphshard.training.compile.transfers import BUCKET_BYTES
from graphshard.training.worker.optimizers import optimizer_of


def choose_for(
    task: Task,
    make_task: Callable[[Plan], Task],
    goal: Goal,
    batch: Mapping[str, Any] | None,
    keeps_best: bool,
    progress: Progress | None,
) -> Choice:
    """`task` has the plan as far as it is given. `batch` is a typical one."""
    graph, settings = task.model.graph, task.settings
    names = {value.name for value in graph.inputs}
    inputs = {name: array for name, array in (batch or {}).items() if name in names}
    plan = replace(task.plan, input_sizes=typical_lengths(graph, task.plan, None, inputs))
    state_copies = len(optimizer_of(settings).state) + keeps_best
    step = StepSettings(settings.accumulate, state_copies, BUCKET_BYTES, _updates)
    subject = Subject(task.model, lambda each: make_task(each).manager, step)
    return choose(subject, plan, goal, progress)


def _updates(manager: PassManager) -> Iterator[WeightUpdate]:
    for weight, stored, gradient, update, holders, _ in trained_forms(manager):
        yield WeightUpdate(int(weight.dtype or 0), stored, gradient, update, holders)
