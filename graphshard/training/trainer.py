"""Training a model from Python, a step at a time."""

import json
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from graphshard.api.rewrite import Progress
from graphshard.errors import GraphshardError, InputError, RunError
from graphshard.format.files import PathLike
from graphshard.graph.stored import keep_readable
from graphshard.runtime.launch.launcher import is_writer
from graphshard.runtime.rpc.joined import OUT_OF_STEP
from graphshard.runtime.rpc.ranks import checking
from graphshard.training.checkpoint import folders
from graphshard.training.data.batches import Batch, MicroBatch, rows_of
from graphshard.training.data.local import is_empty
from graphshard.training.data.prediction import PredictionInputs
from graphshard.training.preparation import Preparation
from graphshard.training.settings import Scales, amount
from graphshard.training.trained import check_trained_output, in_order, write_trained

# Under --amp, one batch may overflow float16 in the forward pass. So many in a row are no accident.
_MAX_OVERFLOWS = 3


@dataclass(frozen=True)
class StepResult:
    """`loss` is from before the update, and `grad_norm` from before clipping."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    skipped: bool  # by `amp`, after an overflow
    rows: int  # over all ranks


class Trainer:
    """Trains an ONNX model on a mesh. docs/training.md describes the options.

    It starts its own ranks. Under a launcher it joins those, and every rank makes the same calls
    with the same whole batches or, with `local_batches`, with its own rows. A setting that is None
    is the resumed checkpoint's, or else its default.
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
        zero: int | None = None,
        loss: str | None = None,
        label_smoothing: float | None = None,
        similarity_scale: float | None = None,
        pooling: str | None = None,
        head: int | None = None,
        optimizer: str | None = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        no_decay: str | Iterable[str] | None = None,
        lr_scale: Scales | None = None,
        accumulate: int | None = None,
        clip_norm: float | None = None,
        amp: bool | None = None,
        recompute: bool | None = None,
        freeze: str | Iterable[str] | None = None,
        unfreeze: str | Iterable[str] | None = None,
        lora: int | None = None,
        lora_alpha: float | None = None,
        lora_on: str | Iterable[str] | None = None,
        lora_from: PathLike | None = None,
        adapter: PathLike | None = None,
        seed: int | None = None,
        local_batches: bool = False,
        resume: PathLike | None = None,
        engine: str | None = None,
        threads: int | None = None,
        provider: str | None = None,
        transport: str | None = None,
        timeout: float | None = None,
        hostfile: PathLike | None = None,
        dump: PathLike | None = None,
        progress: Progress | None = None,
    ) -> None:
        keywords = dict(locals())
        del keywords["self"], keywords["source"], keywords["resume"]
        with checking(transport, provider):
            resumed = None if resume is None else folders.Checkpoint.find(Path(resume))
            prepared = Preparation(source, resumed, **keywords)
            prepared.write_plan()
        self._start(prepared)

    @classmethod
    def _started(cls, prepared: Preparation) -> Self:
        """For a caller that has more to check before the ranks start."""
        trainer = cls.__new__(cls)
        trainer._start(prepared)
        return trainer

    def _start(self, prepared: Preparation) -> None:
        self._prepared, resumed = prepared, prepared.resumed
        self._task, self._batches, self._engine = prepared.task, prepared.batches, prepared.engine
        self._local = prepared.local
        self._checking = partial(checking, prepared.options.transport, prepared.options.provider)
        #: The planner's choice, if it was called for.
        self.choice = prepared.choice
        self.fallbacks, self.warnings = self._task.fallbacks, prepared.warnings
        #: Each weight with its shape and, unless it is trained, why it is frozen.
        self.weights = self._task.weights
        self.mesh = self._task.plan.mesh
        #: The number of steps done, also before a checkpoint that was resumed.
        self.steps = resumed.step if resumed else 0
        #: Any JSON that a loop wants back from a checkpoint, such as its place in the data.
        self.position: Any = resumed.position if resumed else None
        self.seed, self._lr = prepared.settings.seed, prepared.settings.lr
        self._checkpoints = set(resumed.lineage if resumed else ())
        self._overflows = 0
        self._closed = False
        with self._checking():
            self._source_files = keep_readable(self._task.model)  # `save` reads the frozen weights
        try:
            self._engine.start()
            if resumed:
                self._engine.read_state(resumed.folder, resumed.engine_state)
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

    def step(self, batch: Batch) -> StepResult:
        """One update from a batch: the model's inputs by name, and `labels`.

        Raises RunError if the loss is not finite, and then no weight has changed.
        """
        settings, number = self._task.settings, self.steps + 1
        parts, rows = self._parts(batch, trains=True)
        with self._same_batches():
            loss, norm, updated = self._engine.step(parts, self._lr, number, self.seed)
        self._overflows = 0 if math.isfinite(loss) else self._overflows + 1
        if not updated and (not settings.amp or self._overflows >= _MAX_OVERFLOWS):
            raise not_finite(number, loss)
        self.steps = number
        return StepResult(number, loss, norm, self._lr, not updated, rows)

    def evaluate(self, data: Batch | Iterable[Batch]) -> float:
        """The mean loss over a batch or several, with no dropout and with running statistics."""
        batches = [data] if isinstance(data, Mapping) else data
        if self._local:
            batches = (own for own, _ in self._local.in_step(batches))
        parts = (part for batch in batches for part in self._parts(batch, trains=False)[0])
        with self._same_batches():
            return self._batches.loss_over(parts, self._engine.evaluate)

    def predict(self, batch: Batch) -> dict[str, Any]:
        """The outputs by name, as the model that `save` would write gives them."""
        with self._checking():
            self._check_open()
            wanted = self._prediction_inputs
            inputs = {} if self._local and is_empty(batch, wanted.names) else wanted.of(batch)
        if self._local:
            return self._local.predict(inputs, self._engine.predict)
        with self._same_batches():
            return self._engine.predict(inputs)

    def save(self, path: PathLike, adapter: PathLike | None = None) -> None:
        """Write the model with its weights as they are now, unsharded. Only rank 0 writes.

        With `adapter`, or the Trainer's, what is trained goes to that file instead.
        """
        adapter = self._prepared.adapter if adapter is None else adapter
        engine = self._engine
        with self._checking():
            self._check_open()
            if is_writer():
                check_trained_output(self._task, Path(path), self._prepared.sources, adapter)
        if is_writer():
            try:
                write_trained(self._task, Path(path), engine.changing, engine.fetch, adapter)
            except GraphshardError:  # such as a full disk, of which the other ranks know nothing
                with self._checking():
                    raise
        else:
            for name in in_order(self._task, engine.changing):
                deque(engine.fetch(name), maxlen=0)
        engine.wait()

    def checkpoint(self, folder: PathLike) -> None:
        """Add a checkpoint of this step to `folder`, for `resume`. The last two are kept.

        A folder that has another run's is refused.
        """
        root, prepared = Path(folder), self._prepared
        with self._checking():
            self._check_open()
            state = {
                "model": self._task.identity,
                "engine_name": prepared.engine_name,
                "step": self.steps,
                "position": _as_json(self.position),
                "settings": prepared.settings.keywords() | {"lr": self._lr, "seed": self.seed},
                "selection": prepared.selection,
            }
            if is_writer():
                folders.begin(root, self.steps, self._checkpoints)
        try:
            state["engine"] = self._engine.write_state(folders.scratch_in(root))
            with self._checking():
                if is_writer():
                    folders.commit(root, self.steps, state, self._checkpoints)
        except InputError:  # such as a full disk, on which the trained model may yet need room
            if is_writer():
                folders.abandon(root)
            raise
        self._engine.wait()

    def close(self) -> None:
        """End the ranks that this Trainer started."""
        self._closed = True
        self._engine.close()
        self._source_files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _prediction_inputs(self) -> PredictionInputs:
        return PredictionInputs(self._task, self._batches)

    def _parts(self, batch: Batch, *, trains: bool) -> tuple[list[MicroBatch], int]:
        """The micro-batches, and the number of all ranks' rows."""
        with self._checking():
            self._check_open()
            if self._local:
                return self._local.parts(batch, trains=trains)
            arrays = self._batches.arrays(batch)
            return self._batches.parts(arrays), rows_of(arrays)

    @contextmanager
    def _same_batches(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if self._local or not str(error).startswith(OUT_OF_STEP):
                raise
            advice = "For each rank to bring its own rows, give local_batches=True"
            raise InputError(f"{error}. {advice}") from None

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("this Trainer is closed: open another")


class NotFiniteError(RunError):
    """The ranks are still there, and no weight has changed."""


def not_finite(step: int, loss: float) -> NotFiniteError:
    what = "the gradient" if math.isfinite(loss) else f"the loss ({loss})"
    return NotFiniteError(f"{what} is not finite at step {step}: lower --lr, or check the data")


def _as_json(position: object) -> Any:
    try:
        return json.loads(json.dumps(position))
    except (TypeError, ValueError) as error:
        raise InputError(f"a checkpoint cannot hold this `position`: {error}") from None
