"""Cutting a pipeline's batch into micro-batches, so that its stages work at the same time."""

import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np

from graphshard.format.manifest import Boundary, Manifest
from graphshard.format.stages import stage_count
from graphshard.runtime.values import Value, to_host
from graphshard.sharding.size import evaluate

_BATCHES_PER_STAGE = 4
# Each micro-batch reads all weights again. With less work than this, that costs more than it gains.
_FLOPS_PER_WEIGHT_BYTE = 16


class Stream:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._batch = manifest, manifest.batch or ""
        self._dims = {
            end.name: dim
            for end in (*manifest.inputs, *manifest.outputs)
            if (dim := self._batch_dim(end)) is not None
        }
        specs = [end.spec for end in manifest.inputs if end.spec and end.name in self._dims]
        self._replicas = max((spec.mesh.group_size(spec.axes) for spec in specs), default=1)

    def count(self, sizes: Mapping[str, int]) -> int:
        """The number of micro-batches for inputs that give the symbols these `sizes`."""
        manifest = self._manifest
        if self._batch not in sizes:
            return 1
        worthwhile = evaluate(manifest.flops, sizes, 1) // (
            _FLOPS_PER_WEIGHT_BYTE * manifest.weight_bytes or math.inf
        )
        most = _BATCHES_PER_STAGE * stage_count(manifest.mesh)
        return max(1, min(int(worthwhile), most, sizes[self._batch] // self._replicas))

    def run(
        self,
        run: Callable[[Mapping[str, Value], Mapping[str, int]], dict[str, Value]],
        feeds: Mapping[str, Value],
        sizes: Mapping[str, int],
    ) -> dict[str, Value]:
        """Joins the whole outputs that `run` gives for each micro-batch's inputs and sizes."""
        rows, count = sizes[self._batch], self.count(sizes)
        bounds = itertools.pairwise(rows * at // count for at in range(count + 1))
        runs = [
            run(self._cut(feeds, slice(start, stop)), {**sizes, self._batch: stop - start})
            for start, stop in bounds
        ]
        return {
            name: np.concatenate([to_host(each[name]) for each in runs], self._dims[name])
            if name in self._dims
            else first
            for name, first in runs[0].items()
        }

    def _cut(self, feeds: Mapping[str, Value], rows: slice) -> dict[str, Value]:
        return dict(feeds) | {
            name: np.ascontiguousarray(feeds[name][(*[slice(None)] * dim, rows)])
            for name, dim in self._dims.items()
            if name in feeds
        }

    def _batch_dim(self, end: Boundary) -> int | None:
        names = list(map(str, end.spec.shape if end.spec else ()))
        return names.index(self._batch) if self._batch in names else None
