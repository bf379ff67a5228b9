"""Training data as a stream of batches that can be taken up again anywhere."""

import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from graphshard.errors import InputError
from graphshard.format.files import PathLike
from graphshard.runtime.arrays import read_arrays
from graphshard.runtime.values import Array
from graphshard.training.data.batches import Batch, Batches, rows_of, take
from graphshard.training.data.token_rows import TokenRows

Source: TypeAlias = PathLike | Batch | Iterable[Batch]
Content: TypeAlias = Batch | Iterable[Batch] | TokenRows
Arrays: TypeAlias = dict[str, Array]


class Position(NamedTuple):
    epoch: int = 0
    rows: int = 0  # done in that epoch
    seed: int | None = None  # that has shuffled it


class Table:
    """Rows that can be taken in any order."""

    runs_out = False

    def __init__(
        self, rows: int, take: Callable[[Array], Arrays], batch_size: int, shuffle: bool
    ) -> None:
        self._rows, self._take, self._batch_size, self._shuffle = rows, take, batch_size, shuffle
        self.batches_per_epoch = -(-self._rows // batch_size)
        order = "shuffled" if shuffle else "unshuffled"
        self.description = f"{self._rows} {order} rows in batches of {batch_size}"

    def epoch(self, start: Position) -> Iterator[Arrays]:
        """The rest of an epoch. Without a seed, the rows come in their order."""
        order = np.arange(self._rows)
        if self._shuffle and start.seed is not None:
            np.random.default_rng([start.seed, start.epoch]).shuffle(order)
        for first in range(start.rows, self._rows, self._batch_size):
            yield self._take(order[first : first + self._batch_size])


class BatchStream:
    """Any iterable of batches, which is iterated anew for each epoch."""

    description = "an iterable of batches"

    def __init__(self, source: Iterable[Batch], batches: Batches) -> None:
        self._source, self._batches = source, batches
        self.runs_out = isinstance(source, Iterator)
        self.batches_per_epoch = operator.length_hint(source)  # 0 if unknown

    def epoch(self, start: Position) -> Iterator[Arrays]:
        passed = 0
        for batch in self._source:
            # Copies, since a run looks one batch ahead and a loader may reuse its memory.
            arrays = {name: a.copy() for name, a in self._batches.arrays(batch).items()}
            passed += rows_of(arrays)
            if passed > start.rows:
                yield arrays
        if not passed:
            raise InputError("the data has no batch")


Data: TypeAlias = Table | BatchStream


def read_source(source: Source) -> Batch | Iterable[Batch]:
    if isinstance(source, str | os.PathLike):
        return read_arrays(source)
    if not isinstance(source, Iterable):
        raise InputError(
            f"the data is a {type(source).__name__}: give a file, arrays by name, or batches"
        )
    return source


def open_data(
    source: Source,
    content: Content,
    batches: Batches,
    batch_size: int,
    shuffle: bool,
) -> Data:
    """Arrays are checked in full here, and an iterable's batches as they come."""
    where = "the data" if source is content else str(source)
    if isinstance(content, TokenRows):
        table = Table(len(content), content.take, batch_size, shuffle)
        # Each row was checked as it was read, but not the size of the last batch.
        unchecked = Position(rows=(table.batches_per_epoch - 1) * batch_size)
    elif isinstance(content, Mapping):
        arrays, unchecked = batches.arrays(content, where), Position()
        table = Table(rows_of(arrays), partial(take, arrays), batch_size, shuffle)
    else:
        return BatchStream(content, batches)
    try:
        counted = sum(
            p.counts.sum() for batch in table.epoch(unchecked) for p in batches.parts(batch)
        )
    except InputError as error:
        raise InputError(f"in {where}, {error}") from None
    if not counted:
        raise InputError(f"{where} has only ignored labels")
    return table


def batches_from(
    data: Data, start: Position, epochs: int | None, seed: int
) -> Iterator[tuple[Arrays, Position]]:
    """Each batch, with the position after it."""
    for at in epoch_starts(start, epochs, seed, runs_out=data.runs_out):
        for batch in data.epoch(at):
            at = at._replace(rows=at.rows + rows_of(batch))
            yield batch, at


def epoch_starts(
    start: Position, epochs: int | None, seed: int, *, runs_out: bool
) -> Iterator[Position]:
    """Of those that are left. An epoch that has begun keeps its order."""
    epochs = start.epoch + 1 if runs_out else epochs
    for epoch in itertools.count(start.epoch) if epochs is None else range(start.epoch, epochs):
        yield start if epoch == start.epoch and start.rows else Position(epoch, 0, seed)
