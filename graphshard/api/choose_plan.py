"""From a model and the flags of PLAN to a plan: the user's, the model's own, or the planner's."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.format.files import PathLike, check_output
from graphshard.graph.load import load_model
from graphshard.graph.program import Program
from graphshard.input_sizes import Inputs, Place, as_arrays, input_lengths
from graphshard.passes.context import Context
from graphshard.plan.annotations import annotated_plan
from graphshard.plan.syntax import Plan, read_cp_attention
from graphshard.planner.candidate import Choice
from graphshard.planner.goal import read_goal
from graphshard.planner.saving import write_choice
from graphshard.planner.search import Progress, choose
from graphshard.planner.subject import Subject
from graphshard.rules.custom import load_rules
from graphshard.sharding import Mesh

DEFAULT_MESH = "tp=2"


def choose_plan(
    source: PathLike,
    *,
    ranks: int | None = None,
    memory: int | str | None = None,
    objective: str | None = None,
    cluster: PathLike | None = None,
    save_plan: PathLike | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Choice:
    """The mesh of `ranks` with the lowest predicted time (docs/planner.md). Writes no model.

    `memory` is the most that a rank may have resident, in bytes or as "4GB". `objective` is
    "latency" or "throughput". `cluster` is a file that describes the machines. `save_plan` is a
    plan file to write. The other options are those of `rewrite`.
    """
    if ranks is None and options.get("mesh") is None and options.get("plan") is None:
        raise InputError("the planner needs a number of ranks: give --ranks, as in --ranks 4")
    request = PlanRequest(
        source,
        ranks=ranks,
        memory=memory,
        objective=objective or "latency",
        cluster=cluster,
        save_plan=save_plan,
        weights=False,
        **options,
    )
    request.context(progress)
    request.save_plan()
    assert request.choice
    return request.choice


class PlanRequest:
    """A model and its plan as far as it is given. `output` may replace none of their `files`.

    Without `weights`, the model's large external tensors need not be there.
    """

    def __init__(
        self,
        source: PathLike,
        output: PathLike | None = None,
        *,
        mesh: str | Mapping[str, int] | None = None,
        shard: Mapping[str, str] | Iterable[str] | None = None,
        plan: PathLike | None = None,
        cluster: PathLike | None = None,
        save_plan: PathLike | None = None,
        cp_attention: str | None = None,
        rules: PathLike | None = None,
        dims: Mapping[str, int] | None = None,
        inputs: Inputs | None = None,
        weights: bool = True,
        **aims: Any,
    ) -> None:
        given, self._goal = read_goal(
            mesh, shard, plan, cluster=cluster, save_plan=save_plan, **aims
        )
        if rules is not None:
            load_rules(rules)
        self._model, self.data_files = load_model(source, weights=weights)
        read = source, plan, rules, cluster, None if isinstance(inputs, Mapping) else inputs
        self.files: list[PathLike] = [*filter(None, read), *self.data_files]
        if output is not None:
            check_output(output, *self.files)
        if save_plan is not None:
            check_output(save_plan, output, *self.files)
        self._save_plan = save_plan
        self._warnings: list[str] = []
        if given is not None and self._model.device_configurations:
            self._warnings.append(
                "the model's own annotations are not followed, since a plan was given"
            )
        given = given or annotated_plan(self._model, self._warnings.append)
        if given is None:
            self._warnings.append(f"no plan given: using {DEFAULT_MESH}")
            given = Plan(Mesh(DEFAULT_MESH))
        inputs = as_arrays(inputs or {}, [value.name or "" for value in self._model.graph.inputs])
        self._fed = frozenset(inputs)
        self._plan = replace(
            given,
            cp_attention=read_cp_attention(cp_attention or given.cp_attention),
            input_sizes=typical_lengths(self._model.graph, given, dims, inputs),
        )
        self.choice: Choice | None = None

    def context(self, progress: Progress | None = None) -> Context:
        """The model before any pass, and its plan. Call it once."""
        model, plan = self._model, self._plan
        if self._goal:
            subject = Subject.for_inference(model)
            self.choice = choose(subject, plan, self._goal, progress)
            plan = self.choice.plan
            self._warnings += self.choice.warnings
        return Context(Program(model), plan, self._warnings, fed=self._fed)

    def save_plan(self) -> None:
        if self.choice and self._save_plan is not None:
            write_choice(self._save_plan, self.choice)


def typical_lengths(
    graph: ir.Graph, plan: Plan, dims: Mapping[str, int] | None, inputs: Inputs | None
) -> dict[Place, int]:
    """The lengths of the inputs. `dims` and `inputs` outrank the plan's own."""
    names = {
        value.name or "": ["" if isinstance(d, int) else d.value or "" for d in value.shape or ()]
        for value in graph.inputs
    }
    if stray := [name for name, _ in plan.input_sizes if name not in names]:
        raise InputError(
            f"the plan gives a shape for {stray[0]!r}, but the model's inputs are "
            f"{', '.join(names)}"
        )
    return dict(plan.input_sizes) | input_lengths(names, {}, dims, inputs)
