"""Batches of which each of a launcher's ranks brings its own rows.

The ranks exchange them, so that all go on with the joined batch, on any mesh. Rows of another shape
make micro-batches of their own. Only the contrastive loss, which needs all at once, pads them.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphshard.errors import InputError
from graphshard.graph.recorded_task import EMBEDDING
from graphshard.runtime.options import Options
from graphshard.runtime.rpc.ranks import checking
from graphshard.runtime.rpc.sharing import share, share_arrays
from graphshard.runtime.values import Array
from graphshard.training.compile.parameters import STATISTIC
from graphshard.training.compile.task import Task
from graphshard.training.data.batches import Batch, Batches, MicroBatch, rows_of
from graphshard.training.data.pairs import pad_alike
from graphshard.training.settings import CONTRASTIVE

_END: Any = object()
_NO_ROWS = "the batch has no rows on any rank"


class LocalBatches:
    """All ranks make each call, except of `own`."""

    def __init__(
        self, number: int, task: Task, batches: Batches, changing: Collection[str], options: Options
    ) -> None:
        self.number, self._task, self._batches, self.options = number, task, batches, options
        self._pools_rows = any(w.frozen == STATISTIC and w.name in changing for w in task.weights)

    def own(self, batch: Batch | None) -> dict[str, Array]:
        """The arrays that training reads, or none if they have no rows."""
        if batch is None or is_empty(batch, self._batches.names):
            return {}
        return self._batches.arrays(batch)

    def parts(self, batch: Batch | None, *, trains: bool) -> tuple[list[MicroBatch], int]:
        """The micro-batches of all ranks' rows, and the number of those."""
        joined, task = self._join(batch), self._task
        if len(joined) > 1:
            if task.loss == CONTRASTIVE:
                raise _unlike(joined, "the contrastive loss compares all rows at once")
            if obstacle := (task.weighing if trains else task.evaluation_weighing).obstacle:
                raise _unlike(joined, f"the loss needs all rows at once ({obstacle})")
            if trains and self._pools_rows:
                raise _unlike(joined, "running statistics are taken over all rows at once")
        rows, parts = sum(map(rows_of, joined)), []
        for each in joined:  # no part has more rows than if all had one shape
            parts += self._batches.parts(each, -(-task.settings.accumulate * rows_of(each) // rows))
        return parts, rows

    def _join(self, batch: Batch | None) -> list[dict[str, Array]]:
        """All ranks' rows in their order, as one batch for each shape of row."""
        with checking(self.options.transport):
            own = self.own(batch)
        if not (everyone := list(filter(None, share_arrays(self.options, "join batches", own)))):
            raise InputError(_NO_ROWS)
        if self._task.loss == CONTRASTIVE:
            is_pooled = any(output.name == EMBEDDING for output in self._task.model.graph.outputs)
            everyone = pad_alike(everyone, pools_by_mask=is_pooled)
        alike = defaultdict(list)
        for arrays in everyone:
            alike[tuple(map(_form, arrays.values()))].append(arrays)
        return [
            {
                name: np.concatenate([each[name] for each in same]) if array.ndim else array
                for name, array in same[0].items()
            }
            for same in alike.values()
        ]

    def predict(
        self, own: Mapping[str, Array], run: Callable[[Mapping[str, Array]], dict[str, Any]]
    ) -> dict[str, Any]:
        """The outputs for `own`. Each rank's inputs run apart, since outputs need not have rows."""
        everyone = share_arrays(self.options, "predict", own)
        if not any(everyone):
            raise InputError(_NO_ROWS)
        found: dict[str, Any] = {}
        for number, inputs in enumerate(everyone):
            try:
                outputs = run(inputs) if inputs else {}
            except InputError as error:
                raise InputError(f"in the batch of rank {number}, {error}") from None
            if own and number == self.number:
                found = outputs
            elif not own:
                found |= {
                    name: y[:0].copy() for name, y in outputs.items() if getattr(y, "ndim", 0)
                }
        return found

    def in_step(
        self, batches: Iterable[Batch | None] | None
    ) -> Iterator[tuple[dict[str, Array], int]]:
        """This rank's batches, then empty ones until all ranks end. Each with all ranks' rows."""
        with checking(self.options.transport):
            remaining = iter(() if batches is None else batches)
        while True:
            with checking(self.options.transport):
                batch = next(remaining, _END)
                # Copies, since a run looks one batch ahead and a loader may reuse its memory.
                own = {} if batch is _END else {n: a.copy() for n, a in self.own(batch).items()}
            rows = None if batch is _END else rows_of(own) if own else 0
            counts = share(self.options, "next batch", rows)
            if all(count is None for count in counts):
                return
            if total := sum(filter(None, counts)):
                yield own, total


def is_empty(batch: object, names: Iterable[str]) -> bool:
    """Whether it is None or {}, or has zero rows under `names`."""
    if not isinstance(batch, Mapping):
        return batch is None
    sized = (batch[name] for name in names if name in batch)
    lengths = {len(x) for x in sized if getattr(x, "ndim", isinstance(x, Sequence))}
    return not batch or lengths == {0}


def _unlike(joined: Sequence[Mapping[str, Array]], reason: str) -> InputError:
    first, second = joined[:2]
    name = next(name for name in first if _form(first[name]) != _form(second[name]))
    told = [list(a.shape[1:]) if a.ndim else a.item() for a in (first[name], second[name])]
    return InputError(
        f"a row's {name!r} is {told[0]} on one rank and {told[1]} on another, but {reason}: "
        "pad to one length on all ranks"
    )


def _form(array: Array) -> tuple[object, ...]:
    """What rows of one batch have in common. A scalar belongs to all of them."""
    return array.shape[1:] if array.ndim else (str(array.item()),)
