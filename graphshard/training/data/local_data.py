"""A run's data where each rank has its own. Positions count the rows of all ranks."""

from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any

from graphshard.errors import InputError
from graphshard.runtime.rpc.sharing import share
from graphshard.training.data.batches import Batches
from graphshard.training.data.checksum import data_checksum
from graphshard.training.data.local import LocalBatches, is_empty
from graphshard.training.data.stream import Arrays, Content, Data, Position, Table, epoch_starts

# Where a DataLoader may have a DistributedSampler.
_SET_EPOCH = "set_epoch", "sampler.set_epoch", "batch_sampler.sampler.set_epoch"


class LocalData:
    """All ranks make theirs together. `data` is this rank's, and was opened from `content`."""

    def __init__(self, data: Data, content: Content, batches: Batches, local: LocalBatches) -> None:
        self._local = local
        self._table = data if isinstance(data, Table) else None
        self._loader: Any = None if self._table else content
        if isinstance(content, list | tuple):
            content = [batch for batch in content if not is_empty(batch, batches.names)]
        own = data.description, data_checksum(content, batches), data.batches_per_epoch
        everyone = share(local.options, "open data", [*own, data.runs_out])
        descriptions, checksums, lengths, running_out = zip(*everyone, strict=True)
        self.description = f"{' or '.join(dict.fromkeys(descriptions))} on each rank"
        self.checksum = " ".join(checksums) if all(checksums) else None
        self.batches_per_epoch: int = max(lengths)
        self.runs_out = any(running_out)
        if self._table and local.number and len(set(checksums)) == 1:
            self._table, self._loader = None, ()  # all have the same rows, which count once

    def epoch(self, start: Position) -> Iterator[Arrays]:
        """This rank's batches of a whole epoch."""
        if self._table:
            yield from self._table.epoch(start._replace(rows=0))
            return
        for path in _SET_EPOCH:
            with suppress(AttributeError):
                attrgetter(path)(self._loader)(start.epoch)
        yield from self._loader

    def batches_from(
        self, start: Position, epochs: int | None, seed: int
    ) -> Iterator[tuple[Arrays, Position]]:
        """This rank's part of each batch, which may be empty, with the position after it."""
        for at in epoch_starts(start, epochs, seed, runs_out=self.runs_out):
            passed = 0
            for own, rows in self._local.in_step(self.epoch(at)):
                if (passed := passed + rows) > at.rows:
                    yield own, at._replace(rows=passed)
            if not passed:
                raise InputError("the data has no batch on any rank")
