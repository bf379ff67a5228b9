"""The inputs for `predict`: those of TRAINED, from a batch that may be one for training."""

from collections.abc import Mapping

from graphshard.errors import InputError
from graphshard.runtime.values import Array
from graphshard.training.compile.task import Task
from graphshard.training.data.batches import Batch, Batches, fitted, is_read, require, rows_of


class PredictionInputs:
    def __init__(self, task: Task, batches: Batches) -> None:
        self._cache, self._batches = task.cache, batches
        self._graph = task.deployed().graph
        self._inputs = {v.name or "": v for v in self._graph.inputs if not v.is_initializer()}
        self.names = [name for name, value in self._inputs.items() if is_read(value)]

    def of(self, batch: Batch) -> dict[str, Array]:
        """Without any pasts, a KV cache starts empty."""
        cache = self._cache
        if not isinstance(batch, Mapping) or cache.pasts.keys().isdisjoint(batch):
            batch = self._batches.completed(batch)
            if cache.pasts and cache.ids in batch:
                ids = fitted(self._inputs[cache.ids], batch[cache.ids])
                batch = {**cache.at_start(self._graph, ids), **batch}
        cache.refuse_later_steps(batch)
        require(self.names, batch)
        found = {name: fitted(v, batch[name]) for name, v in self._inputs.items() if name in batch}
        if any(array.ndim for array in found.values()) and not rows_of(found):
            raise InputError("the batch has no rows")
        return found
