"""The tensors that one rank holds between steps: shards of weights and of optimizer state."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphshard.format.stages import Stages, includes, on_stage
from graphshard.runtime.comm.collectives import all_gather
from graphshard.runtime.execute.shards import holders
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Array, Value, to_host
from graphshard.sharding import ShardingSpec
from graphshard.sharding.size import static
from graphshard.training.worker.windows import ShardWindow


class Tensors(dict[str, Value]):
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        # These know of every key, also those that only other pipeline stages hold.
        self.specs: dict[str, ShardingSpec] = {}
        self.stages: dict[str, Stages] = {}
        self.dtypes: dict[str, np.dtype[Any]] = {}

    def add(
        self, key: str, spec: ShardingSpec, stages: Sequence[int], dtype: np.dtype[Any]
    ) -> None:
        """It starts as zeros."""
        self.specs[key], self.stages[key], self.dtypes[key] = spec, tuple(stages), dtype
        if includes(stages, self.rank.stage):
            self[key] = np.zeros(static(spec.local_shape(self.rank.number)), dtype)

    def fill(self, key: str, piece: Array, start: int) -> None:
        """Keep this rank's part of a piece of the whole tensor."""
        if key in self:
            self[key] = to_host(self[key])
            ShardWindow(self.specs[key], self.rank.number).take(piece, start, self[key])

    def writers(self, key: str) -> tuple[int, ...]:
        """The first ranks that hold each shard once between them."""
        first = on_stage(self.rank.mesh, 0, min(self.stages[key], default=0))
        return holders(self.specs[key], first)

    def piece(self, key: str, start: int, stop: int) -> Array:
        """A piece of the whole tensor. All ranks call this together."""
        piece, everyone = np.empty(stop - start, self.dtypes[key]), self.rank.transport.everyone
        windows = {rank: ShardWindow(self.specs[key], rank) for rank in self.writers(key)}
        runs = [
            windows[rank].run(piece, start) if rank in windows else slice(0, 0)
            for rank in range(everyone.size)
        ]
        own = piece[:0]
        if self.rank.number in windows:
            self[key] = to_host(self[key])  # once for all pieces
            own = self[key].reshape(-1)[runs[self.rank.number]]
        counts = [run.stop - run.start for run in runs]
        (gathered,) = all_gather(everyone, own, counts, dim=0)
        parts = np.split(gathered, np.cumsum(counts)[:-1])
        for rank, window in windows.items():
            window.give(parts[rank], piece, start)
        return piece
