"""Training a model from Python, a step at a time."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from graphshard.api.rewrite import Progress
from graphshard.errors import GraphshardError, InputError, RunError
from graphshard.format.files import PathLike, check_output
from graphshard.format.manifest import Fallback
from graphshard.planner.goal import read_goal
from graphshard.planner.saving import check_plan_output, write_choice
from graphshard.runtime.launch.launcher import is_writer
from graphshard.runtime.options import Options
from graphshard.runtime.rpc.ranks import checking
from graphshard.training.checkpoint import folders
from graphshard.training.compile.task import Task
from graphshard.training.data.batches import Batch, Batches, Part
from graphshard.training.engine import ENGINES, engine_class
from graphshard.training.planning import choose_for
from graphshard.training.settings import Settings, amount, choice
from graphshard.training.trained import data_file, write_trained

# Under --amp, one batch may overflow float16 in the forward pass. So many in a row are no accident.
_MAX_OVERFLOWS = 3


@dataclass(frozen=True)
class Step:
    """`loss` is from before the update, and `grad_norm` from before clipping."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    skipped: bool  # by `amp`, after an overflow


class Trainer:
    """Trains an ONNX model on a mesh. docs/training.md describes the options.

    It starts its own ranks. Under a launcher it joins those, and every rank makes the same calls
    with the same whole batches.
    """

    def __init__(
        self,
        source: PathLike,
        *,
        mesh: str | Mapping[str, int] | None = None,
        shard: Mapping[str, str] | Iterable[str] | None = None,
        plan: PathLike | None = None,
        ranks: int | None = None,
        memory: int | str | None = None,
        cluster: PathLike | None = None,
        save_plan: PathLike | None = None,
        typical_batch: Batch | None = None,
        strict: bool = False,
        cp_attention: str | None = None,
        zero: int = 3,
        loss: str | None = None,
        label_smoothing: float = 0.0,
        optimizer: str = "adamw",
        lr: float | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        accumulate: int = 1,
        clip_norm: float | None = None,
        amp: bool = False,
        freeze: str | Iterable[str] = (),
        unfreeze: str | Iterable[str] = (),
        seed: int = 0,
        resume: PathLike | None = None,
        engine: str = "graphshard",
        threads: int | None = None,
        provider: str | None = None,
        transport: str | None = None,
        timeout: float | None = None,
        hostfile: PathLike | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._checking = partial(checking, transport, provider)
        with self._checking():
            options = Options.checked(
                threads=threads,
                provider=provider,
                transport=transport,
                timeout=timeout,
                hostfile=hostfile,
            )
            tuning = {
                "weight_decay": weight_decay,
                "momentum": momentum,
                "betas": betas,
                "eps": eps,
            }
            settings = Settings.checked(
                loss,
                optimizer,
                accumulate,
                clip_norm,
                amp,
                zero,
                seed,
                label_smoothing,
                lr=lr,
                **tuning,
            )
            make_engine = engine_class(engine)
            self._engine_name = choice("--engine", engine, ENGINES)
            given, goal = read_goal(
                mesh,
                shard,
                plan,
                ranks=ranks,
                memory=memory,
                cluster=cluster,
                save_plan=save_plan,
                strict=strict,
            )
            frozen, thawed = _listed(freeze), _listed(unfreeze)
            make_task = partial(
                Task,
                source,
                cp_attention=cp_attention,
                settings=settings,
                freeze=frozen,
                unfreeze=thawed,
            )
            self._task = make_task(given)
            #: The planner's choice, if it was called for.
            self.choice = None
            if goal:
                if self._engine_name != "graphshard":
                    raise InputError(
                        f"the planner cannot price --engine {engine}: give --mesh dp=N"
                    )
                read = [*filter(None, [source, plan, cluster]), *self._task.data_files]
                check_plan_output(save_plan if is_writer() else None, None, read)
                self.choice = choose_for(self._task, make_task, goal, typical_batch, progress)
                self._task = make_task(self.choice.plan)
            self._batches = Batches(self._task)
            saved = None if resume is None else self._find_checkpoint(Path(resume))
            self._engine = make_engine(self._task, options, progress or (lambda *_: None))
            self.fallbacks = self._task.job.fallbacks
            self.warnings = [*self._engine.warnings, *_of_fallbacks(self.fallbacks, strict)]
            self._save_plan(save_plan)
        #: Each weight with its shape and, unless it is trained, why it is frozen.
        self.weights = self._task.weights
        self.mesh = self._task.plan.mesh
        #: The number of steps done, also before a checkpoint that was resumed.
        self.steps = 0
        #: Any JSON that a loop wants back from a checkpoint, such as its place in the data.
        self.position: Any = None
        self.seed, self._lr = settings.seed, settings.lr
        self._overflows = 0
        self._closed = False
        try:
            self._engine.start()
            if saved:
                self._restore(*saved)
        except BaseException:
            self.close()
            raise

    @property
    def lr(self) -> float:
        """The learning rate of the next step."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = amount("the learning rate", value)

    def step(self, batch: Batch) -> Step:
        """One update from a whole batch: the model's inputs by name, and `labels`.

        Raises RunError if the loss is not finite, and then no weight has changed.
        """
        settings, number = self._task.settings, self.steps + 1
        loss, norm, updated = self._engine.step(self._parts(batch), self._lr, number, self.seed)
        self._overflows = 0 if math.isfinite(loss) else self._overflows + 1
        if not updated and (not settings.amp or self._overflows >= _MAX_OVERFLOWS):
            raise not_finite(number, loss)
        self.steps = number
        return Step(number, loss, norm, self._lr, not updated)

    def evaluate(self, data: Batch | Iterable[Batch]) -> float:
        """The mean loss over a batch or several, with no dropout and with running statistics."""
        batches = [data] if isinstance(data, Mapping) else data
        parts = (part for batch in batches for part in self._parts(batch))
        return self._batches.loss_over(parts, self._engine.evaluate)

    def save(self, path: PathLike) -> None:
        """Write the model with its weights as they are now, unsharded. Only rank 0 writes."""
        engine = self._engine
        with self._checking():
            self._check_open()
            if is_writer():
                self._check_output(Path(path))
        if is_writer():
            try:
                write_trained(self._task, Path(path), engine.changing, engine.fetch)
            except GraphshardError:  # such as a full disk, of which the other ranks know nothing
                with self._checking():
                    raise
        else:
            for name in engine.changing:
                deque(engine.fetch(name), maxlen=0)
        engine.wait()

    def checkpoint(self, folder: PathLike) -> None:
        """Add a checkpoint of this step to `folder`, for `resume`. The last two are kept."""
        root = Path(folder)
        with self._checking():
            self._check_open()
            if is_writer():
                folders.begin(root, self.steps, self._task.identity)
        state = {
            "model": self._task.identity,
            "optimizer": self._task.settings.optimizer,
            "engine_name": self._engine_name,
            "step": self.steps,
            "seed": self.seed,
            "position": self.position,
            "engine": self._engine.write_state(folders.scratch_in(root)),
        }
        with self._checking():
            if is_writer():
                folders.commit(root, self.steps, state)
        self._engine.wait()

    def close(self) -> None:
        """End the ranks that this Trainer started."""
        self._closed = True
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _save_plan(self, path: PathLike | None) -> None:
        if self.choice and path is not None and is_writer():
            write_choice(path, self.choice)

    def _parts(self, batch: Batch) -> list[Part]:
        with self._checking():
            self._check_open()
            return self._batches.parts(batch)

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("this Trainer is closed: open another")

    def _check_output(self, path: Path) -> None:
        for target in path, *data_file(self._task, path):
            check_output(target, self._task.path, *self._task.data_files)

    def _find_checkpoint(self, root: Path) -> tuple[Path, dict[str, Any]]:
        """`root` is one checkpoint, or a folder of them."""
        folder = [root, *folders.saved_steps(root).values()][-1]
        if folder is root and not (root / folders.MANIFEST).exists():
            raise InputError(f"{root} holds no checkpoint to resume")
        state = folders.read_manifest(folder)
        if state["model"] != self._task.identity:
            raise InputError(
                f"the checkpoint {folder} is another model's: resume with the model that its run "
                f"started from, not {self._task.path}"
            )
        if state["engine_name"] != self._engine_name:
            raise InputError(f"the checkpoint {folder} needs --engine {state['engine_name']}")
        if state["optimizer"] != self._task.settings.optimizer:
            raise InputError(f"the checkpoint {folder} needs --optimizer {state['optimizer']}")
        return folder.absolute(), state

    def _restore(self, folder: Path, state: Mapping[str, Any]) -> None:
        self._engine.read_state(folder, state["engine"])
        if state["seed"] != self.seed:
            self.warnings.append(f"going on with the checkpoint's seed, {state['seed']}")
        self.steps, self.seed, self.position = state["step"], state["seed"], state["position"]


def not_finite(step: int, loss: float) -> RunError:
    what = "the gradient" if math.isfinite(loss) else f"the loss ({loss})"
    return RunError(f"{what} is not finite at step {step}: lower --lr, or check the data")


def _of_fallbacks(fallbacks: Sequence[Fallback], strict: bool) -> list[str]:
    if not fallbacks:
        return []
    first, more = fallbacks[0], f"; and {len(fallbacks) - 1} more" if fallbacks[1:] else ""
    told = f"node {first.node!r} ({first.op}) gathers its inputs: {first.reason}{more}"
    if strict:
        raise InputError(f"--strict allows no fallback, but {told}")
    return [told]


def _listed(patterns: str | Iterable[str]) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)
