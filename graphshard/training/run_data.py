"""A run's batches, from where a checkpoint has left off."""

import itertools
from dataclasses import asdict, dataclass, field
from typing import Any

from graphshard.errors import InputError
from graphshard.training.best import Best
from graphshard.training.checkpoint.folders import Checkpoint
from graphshard.training.data.checksum import data_checksum
from graphshard.training.data.local_data import LocalData
from graphshard.training.data.stream import Content, Data, Position, Source, batches_from, open_data
from graphshard.training.loop_settings import LoopSettings
from graphshard.training.preparation import Preparation

_KEY = "graphshard.train"  # tells this loop's position from that of a user's loop


@dataclass
class Bookmark:
    """What the loop keeps in a checkpoint."""

    epoch: int = 0
    rows: int = 0
    seed: int | None = None
    data: str | None = None  # its description
    checksum: str | None = None
    peak_lr: float | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    best: dict[str, Any] | None = None

    @classmethod
    def of(cls, resumed: Checkpoint | None) -> "Bookmark":
        if resumed is None:
            return cls()
        match resumed.position:
            case dict(position) if _KEY in position:
                return cls(**position[_KEY])
            case [int(epoch), int(rows), str(description)]:  # version 1
                return cls(epoch, rows, resumed.settings["seed"], description)
        return cls()


class RunData:
    def __init__(
        self,
        prepared: Preparation,
        settings: LoopSettings,
        start: Bookmark,
        contents: list[tuple[Source, Content]],
        *,
        kept: bool,
    ) -> None:
        """`kept` says whether the run writes checkpoints."""
        self.peak_lr = prepared.settings.lr
        examples, *held_out = (_open(*each, prepared, settings) for each in contents)
        self.held_out = next(iter(held_out), None)
        self.last = settings.last_step(examples.batches_per_epoch)
        done = prepared.resumed.step if prepared.resumed else 0
        if settings.steps and done > settings.steps:
            raise InputError(f"the checkpoint is of step {done}: give more --steps")
        if examples.runs_out and (settings.epochs or 1) > 1:
            raise InputError("the data is an iterator, which lasts one epoch: give a list instead")
        if self.held_out and not self.held_out.runs_out:
            if not prepared.local:  # a rank's own rows need not make a batch
                prepared.batches.parts(next(self.held_out.epoch(Position())))
        elif self.held_out and (settings.eval_every or settings.compares):
            raise InputError("the evaluation data is an iterator, which lasts once: give a list")
        checksum = None
        if kept:
            checksum = _checksum(examples, contents[0][1], prepared)
            _ = prepared.task.identity  # now, while the source is as it was read
        if start.data not in (None, examples.description):
            raise InputError(
                f"the checkpoint's run had {start.data}, and this one has "
                f"{examples.description}: resume with the same data and --batch-size"
            )
        if start.checksum and checksum and start.checksum != checksum:
            raise InputError(
                "the checkpoint's run had other data, or had it in another order: resume with the "
                "same data, or start a new run from the trained model"
            )
        self.best = None
        if settings.compares:
            held = _checksum(held_out[0], contents[1][1], prepared) if kept else None
            tuning = prepared.settings.label_smoothing, prepared.settings.similarity_scale
            measure = held and f"{held} {prepared.task.loss} {tuning}"
            self.best = _best_so_far(start, measure, settings.keep_best)
        self._bookmark = Bookmark(
            0, 0, None, examples.description, checksum, self.peak_lr, asdict(settings)
        )
        self.start = Position(start.epoch, start.rows, start.seed)
        rest = self.start, settings.epochs, prepared.settings.seed
        if isinstance(examples, LocalData):
            batches = examples.batches_from(*rest)
        else:
            batches = batches_from(examples, *rest)
        self.batches = itertools.islice(batches, settings.steps and settings.steps - done)

    def bookmark_at(self, position: Position) -> dict[str, Any]:
        best = self.best and asdict(self.best)
        return {_KEY: asdict(self._bookmark) | position._asdict() | {"best": best}}


def _open(
    source: Source, content: Content, prepared: Preparation, settings: LoopSettings
) -> Data | LocalData:
    data = open_data(source, content, prepared.batches, settings.batch_size, settings.shuffle)
    return LocalData(data, content, prepared.batches, prepared.local) if prepared.local else data


def _checksum(data: Data | LocalData, content: Content, prepared: Preparation) -> str | None:
    return (
        data.checksum if isinstance(data, LocalData) else data_checksum(content, prepared.batches)
    )


def _best_so_far(start: Bookmark, measure: str | None, keep: bool) -> Best:
    """A step whose weights were not kept is no candidate for keeping."""
    if start.best is None or (keep and not start.best["kept"]):
        return Best(measure)
    best = Best(**start.best)
    if best.measure and measure and best.measure != measure:
        raise InputError(
            "the checkpoint's best step was chosen by other held-out data, or by another loss: "
            "resume with the same --eval-data and --loss, or start a new run from the trained model"
        )
    return best
