"""The planner's view of training: the gradient program, and what a step adds to it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from graphshard.api.choose_plan import typical_lengths
from graphshard.errors import InputError
from graphshard.graph.facts import shape_of
from graphshard.passes.manager import PassManager
from graphshard.planner.candidate import Choice
from graphshard.planner.goal import Goal
from graphshard.planner.search import NothingFits, Progress, search
from graphshard.planner.subject import StepSettings, Subject, WeightUpdate
from graphshard.training.compile.programs import trained_forms
from graphshard.training.compile.task import Task
from graphshard.training.compile.transfers import BUCKET_BYTES
from graphshard.training.data.pairs import flatten_pairs
from graphshard.training.settings import CONTRASTIVE
from graphshard.training.worker.optimizers import optimizer_of


def choose_for(
    task: Task,
    make_task: Callable[..., Task],
    goal: Goal,
    batch: Mapping[str, Any] | Callable[[Task], Mapping[str, Any]] | None,
    feeders: int,
    keeps_best: bool,
    progress: Progress | None,
) -> Choice:
    """`task` has the plan as far as it is given. `batch` is a typical one, or makes it.

    Each of `feeders` ranks brings such a batch to a step.
    """
    batch = batch(task) if callable(batch) else batch
    graph, settings = task.model.graph, task.settings
    names = {value.name for value in graph.inputs}
    inputs = {name: np.asarray(a) for name, a in (batch or {}).items() if name in names}
    inputs |= {name: a.repeat(feeders, axis=0) for name, a in inputs.items() if a.ndim}
    if task.loss == CONTRASTIVE and inputs:
        shapes = {value.name or "": shape_of(value) for value in task.manager.graph.inputs}
        inputs, _ = flatten_pairs(inputs, shapes)
    plan = replace(task.plan, input_sizes=typical_lengths(graph, task.plan, None, inputs))
    state_copies = len(optimizer_of(settings).state) + keeps_best
    step = StepSettings(settings.accumulate, state_copies, BUCKET_BYTES, _updates)

    def attempt(recompute: bool) -> Choice | NothingFits:
        start = partial(make_task, settings=replace(settings, recompute=recompute))
        subject = Subject(task.model, lambda each: start(each).manager, step)
        found = search(subject, plan, goal, progress)
        return replace(found, recompute=recompute) if isinstance(found, Choice) else found

    found = attempt(bool(settings.recompute))
    if settings.recompute is None and goal.memory and _is_held_back(found, goal.memory):
        found = _better(found, attempt(True))
    if isinstance(found, NothingFits):
        raise InputError(found.explain())
    return found


def _is_held_back(found: Choice | NothingFits, memory: int) -> bool:
    """Whether more memory would give a shorter step, or any."""
    if isinstance(found, NothingFits):
        return math.isfinite(found.least)
    best, *others = found.candidates
    return any(each.memory > memory and each.seconds < best.seconds for each in others)


def _better(plain: Choice | NothingFits, lean: Choice | NothingFits) -> Choice | NothingFits:
    if isinstance(plain, Choice):
        wins = isinstance(lean, Choice) and lean.candidates[0].seconds < plain.candidates[0].seconds
        return lean if wins else plain
    if isinstance(lean, Choice):
        return lean
    if lean.least < plain.least:
        return NothingFits(lean.least, lambda: f"even with --recompute, {lean.explain()}")
    return plain


def _updates(manager: PassManager) -> Iterator[WeightUpdate]:
    for weight, stored, gradient, update, holders, _ in trained_forms(manager):
        yield WeightUpdate(int(weight.dtype or 0), stored, gradient, update, holders)
