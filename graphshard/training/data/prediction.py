"""The inputs for `predict`: those of TRAINED, from a batch that may be one for training."""

from collections.abc import Mapping

import onnx_ir as ir

from graphshard.errors import InputError
from graphshard.graph.facts import shape_of
from graphshard.runtime.values import Array
from graphshard.training.compile.shapes import inferred_values
from graphshard.training.compile.task import Task
from graphshard.training.data.batches import Batch, Batches, fitted, is_read, require, rows_of


class PredictionInputs:
    def __init__(self, task: Task, batches: Batches) -> None:
        self._cache, self._batches = task.cache, batches
        model = task.deployed()
        self._graph = model.graph
        self._inputs = {v.name or "": v for v in self._graph.inputs if not v.is_initializer()}
        self.names = [name for name, value in self._inputs.items() if is_read(value)]
        pasts = [self._inputs[name] for name in task.cache.pasts if name in self._inputs]
        inferred = inferred_values(model) if pasts else {}
        for past in pasts:  # a file may declare a head's size by name only
            if past.shape is not None and (sizes := shape_of(inferred[past.name])):
                pairs = zip(sizes, past.shape, strict=True)
                past.shape = ir.Shape([n if isinstance(n, int) else named for n, named in pairs])

    def of(self, batch: Batch) -> dict[str, Array]:
        """Without any pasts, a KV cache starts empty."""
        cache = self._cache
        if starts := not isinstance(batch, Mapping) or cache.pasts.keys().isdisjoint(batch):
            batch = self._batches.completed(batch)
            if cache.pasts and cache.ids in batch:
                ids = fitted(self._inputs[cache.ids], batch[cache.ids])
                batch = {**cache.at_start(self._graph, ids), **batch}
        cache.refuse_later_steps(batch)
        require(self.names, batch)
        found = {name: fitted(v, batch[name]) for name, v in self._inputs.items() if name in batch}
        if any(array.ndim for array in found.values()) and not rows_of(found):
            raise InputError("the batch has no rows")
        if starts:
            self._batches.padding.check(found, None)
        return found
