"""All that comes before a Trainer's ranks: its keywords are checked, and the model is compiled."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from graphshard.api.rewrite import Progress
from graphshard.errors import InputError
from graphshard.format.files import PathLike, check_output
from graphshard.passes.dump import Dump
from graphshard.passes.training.pipeline import TRAINING_PASSES
from graphshard.planner.candidate import Choice
from graphshard.planner.goal import describe_fallbacks, read_goal, refuse_fallbacks
from graphshard.planner.saving import write_choice
from graphshard.runtime.launch.launcher import find_launcher, is_writer
from graphshard.runtime.options import Options
from graphshard.training.checkpoint.folders import Checkpoint
from graphshard.training.compile.task import Task
from graphshard.training.data.batches import Batch, Batches
from graphshard.training.data.local import LocalBatches
from graphshard.training.engine import ENGINES, engine_class
from graphshard.training.lora.given import start_file
from graphshard.training.planning import choose_for
from graphshard.training.settings import KEYWORDS, Settings, choice, given, patterns
from graphshard.training.trained import check_adapter_output


@dataclass(frozen=True)
class Placement:
    """The keywords that give a plan, or that call for the planner."""

    mesh: str | Mapping[str, int] | None = None
    shard: Mapping[str, str] | Iterable[str] | None = None
    plan: PathLike | None = None
    ranks: int | None = None
    memory: int | str | None = None
    cluster: PathLike | None = None
    save_plan: PathLike | None = None
    typical_batch: Batch | None = None
    strict: bool = False
    cp_attention: str | None = None


class Preparation:
    """It starts no rank and writes no file but a dump. `keywords` are those of Trainer."""

    def __init__(
        self,
        source: PathLike,
        resumed: Checkpoint | None,
        *,
        engine: str | None = None,
        lora_from: PathLike | None = None,
        adapter: PathLike | None = None,
        dump: PathLike | None = None,
        progress: Progress | None = None,
        local_batches: bool = False,
        keeps_best: bool = False,
        **keywords: Any,
    ) -> None:
        self.resumed, self._keeps_best = resumed, keeps_best
        self.adapter = adapter
        launcher = find_launcher() if local_batches else None
        self._feeders = launcher.size if launcher else 1
        self._lora_from = None if lora_from is None else start_file(lora_from)
        self.options = Options.checked(**_take(keywords, (each.name for each in fields(Options))))
        self._placement = Placement(**_take(keywords, (each.name for each in fields(Placement))))
        chosen = _take(keywords, KEYWORDS)
        selection = {
            key: patterns(f"--{key}", names)
            for key, names in _take(keywords, ("freeze", "unfreeze")).items()
        }
        if keywords:
            raise TypeError(f"got an unexpected keyword argument {min(keywords)!r}")
        if engine is None:
            engine = resumed.engine if resumed else "graphshard"
        self.engine_name = choice("--engine", engine, ENGINES)
        if keeps_best and self.engine_name != "graphshard":
            raise InputError(
                f"--engine {self.engine_name} cannot serve --keep-best: use --engine graphshard"
            )
        self.warnings: list[str] = []
        if resumed:
            chosen = self._over_saved(resumed, chosen)
            selection = {**resumed.selection, **selection}
        self.settings = Settings.checked(**chosen)
        #: The patterns to freeze and to unfreeze.
        self.selection: dict[str, Any] = {"freeze": [], "unfreeze": [], **selection}
        make_task = partial(
            Task,
            source,
            cp_attention=self._placement.cp_attention,
            settings=self.settings,
            resumes=resumed.model if resumed else None,
            lora_from=self._lora_from,
            **self.selection,
        )
        self.task, self.choice = self._place(make_task, progress)
        if dump is not None and is_writer():
            # Only now is it known which files the dump must spare, and on which plan it is made.
            watch = Dump(dump, TRAINING_PASSES, self._placement.save_plan, *self.sources)
            self.sources += watch.files
            warnings = self.task.warnings
            self.task = make_task(plan=self.task.plan, settings=self.settings, dump=watch)
            self.task.warnings[:] = warnings
        if adapter is not None and is_writer():
            check_adapter_output(self.task, adapter, self.sources)
        self.batches = Batches(self.task)
        if resumed and resumed.model != self.task.identity:
            raise InputError(
                f"the checkpoint {resumed.folder} is another model's: resume with the model that "
                f"its run started from, not {self.task.path}"
                + ", and with that run's --seed and --lora-from, which gave it frozen weights"
                * bool(self.task.frozen_starts)
            )
        make_engine = engine_class(self.engine_name)
        self.engine = make_engine(self.task, self.options, progress or (lambda *_: None))
        self.local = None
        if launcher:
            self.local = LocalBatches(
                launcher.rank, self.task, self.batches, self.engine.changing, self.options
            )
        fallbacks = self.task.fallbacks
        if self._placement.strict:
            refuse_fallbacks(fallbacks)
        gathers = [describe_fallbacks(fallbacks)] if fallbacks else []
        self.warnings[:0] = [*self.engine.warnings, *gathers]

    def write_plan(self) -> None:
        if self.choice and self._placement.save_plan is not None and is_writer():
            write_choice(self._placement.save_plan, self.choice)

    def _over_saved(self, resumed: Checkpoint, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """A keyword that is given outranks the checkpoint's, unless the saved state rests on it."""
        saved, folder = resumed.settings, resumed.folder
        if self.engine_name != resumed.engine:
            raise InputError(f"the checkpoint {folder} needs --engine {resumed.engine}")
        if str(chosen.get("optimizer", saved["optimizer"])).strip().lower() != saved["optimizer"]:
            raise InputError(f"the checkpoint {folder} needs --optimizer {saved['optimizer']}")
        for key in ("pooling", "head"):
            if key in chosen and str(chosen[key]).strip().lower() != str(saved.get(key)):
                had = f"--{key} {saved[key]}" if saved.get(key) else f"no --{key}"
                raise InputError(f"the checkpoint {folder} needs {had}")
        for key in ("lora", "lora_alpha"):
            if chosen.get(key, saved.get(key)) != saved.get(key):
                had = f"--{key.replace('_', '-')} {saved[key]:g}" if saved.get(key) else "no --lora"
                raise InputError(f"the checkpoint {folder} needs {had}")
        layers = saved.get("lora_on", ())
        if set(patterns("--lora-on", chosen.get("lora_on", layers))) != set(layers):
            raise InputError(f"the checkpoint {folder} has another --lora-on: leave it out")
        if "lr" not in saved:
            self.warnings.append(
                f"the checkpoint {folder} is of version 1, which has no learning rate or other "
                "settings: any that are not given take their defaults"
            )
        return {**saved, **chosen, "lora_on": layers}

    def _place(
        self, make_task: Callable[..., Task], progress: Progress | None
    ) -> tuple[Task, Choice | None]:
        wanted = self._placement
        plan, goal = read_goal(
            wanted.mesh,
            wanted.shard,
            wanted.plan,
            ranks=wanted.ranks,
            memory=wanted.memory,
            cluster=wanted.cluster,
            save_plan=wanted.save_plan,
            strict=wanted.strict,
        )
        task = make_task(plan)
        #: What no output may replace.
        self.sources: list[PathLike] = [
            task.path,
            *task.data_files,
            *filter(None, [wanted.plan, wanted.cluster, self.options.hostfile, self._lora_from]),
            *(Path(self.resumed.folder).iterdir() if self.resumed else ()),
        ]
        if not goal:
            return task, None
        if self.engine_name != "graphshard":
            raise InputError(
                f"the planner cannot price --engine {self.engine_name}: give --mesh dp=N"
            )
        if wanted.save_plan is not None and is_writer():
            check_output(wanted.save_plan, *self.sources)
        goal = replace(goal, cluster=replace(goal.cluster, provider=self.options.provider))
        chosen = choose_for(
            task, make_task, goal, wanted.typical_batch, self._feeders, self._keeps_best, progress
        )
        if chosen.recompute and not self.settings.recompute:
            self.settings = replace(self.settings, recompute=True)
            self.warnings.append(
                "the planner has turned on --recompute, to fit in --memory"
                + "; give it with the saved plan, which does not hold it" * bool(wanted.save_plan)
            )
        return make_task(chosen.plan, settings=self.settings), chosen


def _take(keywords: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Remove `names` from `keywords`. Returns those that were given."""
    return given({name: keywords.pop(name, None) for name in names})
