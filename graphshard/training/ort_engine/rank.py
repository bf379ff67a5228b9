"""Data-parallel training on the onnxruntime-training package: each rank's side."""

import math
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from graphshard.errors import InputError
from graphshard.runtime.rank import Rank
from graphshard.runtime.values import Array
from graphshard.training.settings import clip_factor

STATE_FILE = "ort-training.checkpoint"
_BUCKET_ELEMENTS = 1 << 22


class OrtLearner:
    """Holds the whole model, and runs it on this rank's rows of each batch."""

    def __init__(self, rank: Rank, trained: Sequence[str], statistics: Sequence[str]) -> None:
        self._rank, self._everyone = rank, rank.transport.everyone
        self._trained, self._statistics = trained, statistics

    def load(self, files: Mapping[str, Array]) -> None:
        self._graphs = {name: content.tobytes() for name, content in files.items()}
        self._open(self._graphs.pop("checkpoint"))

    def step(
        self,
        feeds: Sequence[Sequence[Array]],
        shares: Array,
        lr: float,
        clip_norm: float | None,
        key: Sequence[int],
    ) -> tuple[float, float, bool]:
        """The loss, the gradient's norm, and whether these were finite. If not, nothing changes."""
        parameters = self._state.parameters
        gradients = [parameters[name].grad for name in self._trained]
        before = {name: self.fetch(name) for name in self._statistics}
        for gradient in gradients:
            gradient.fill(0)
        self._module.train()
        own = 0.0
        for number, feed in enumerate(feeds):
            seeds = np.random.SeedSequence([*key, number, self._rank.number])
            ort.set_seed(int(seeds.generate_state(1)[0]))
            own += self._run(feed, shares)
        loss = sum(self._rank.share(own))
        self._sum(gradients)
        norm = math.sqrt(sum(np.square(g, dtype=np.float64).sum() for g in gradients))
        finite = math.isfinite(loss) and math.isfinite(norm)
        self._settle_statistics(before, self._own_rows(feeds), finite)
        if finite:
            if (factor := clip_factor(clip_norm, norm)) < 1:
                for gradient in gradients:
                    gradient *= factor
            self._optimizer.set_learning_rate(lr)
            self._optimizer.step()
        return loss, norm, finite

    def evaluate(self, feed: Sequence[Array], shares: Array) -> float:
        self._module.eval()
        return float(sum(self._rank.share(self._run(feed, shares))))

    def fetch(self, name: str) -> Array:
        return np.array(self._state.parameters[name].data)

    def wait(self) -> None:
        """Under a launcher, lets rank 0 finish its writing before the others go on."""

    def write_state(self, folder: Path) -> int:
        """All ranks have the same state, so rank 0 writes it. Returns the file's checksum."""
        checksum, path = 0, folder / STATE_FILE
        if self._rank.number == 0:
            self._state.save_checkpoint(self._state, path, include_optimizer_state=True)
            checksum = zlib.crc32(path.read_bytes())
        return int(self._rank.share(checksum)[0])

    def read_state(self, folder: Path, checksum: int) -> None:
        path = folder / STATE_FILE
        if not path.is_file() or zlib.crc32(content := path.read_bytes()) != checksum:
            raise InputError(f"{path} is missing or damaged: resume from an earlier checkpoint")
        self._open(content)

    def _open(self, state: bytes) -> None:
        from onnxruntime.training import api

        options = ort.SessionOptions()
        options.intra_op_num_threads = self._rank.engine.threads
        options.log_severity_level = 3
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for file, content in {**self._graphs, "checkpoint": state}.items():
                (folder / file).write_bytes(content)
            self._state: Any = api.CheckpointState.load_checkpoint(folder / "checkpoint")
            training, evaluation = folder / "training_model.onnx", folder / "eval_model.onnx"
            self._module = api.Module(training, self._state, evaluation, session_options=options)
            self._optimizer = api.Optimizer(folder / "optimizer_model.onnx", self._module)

    def _rows(self, feed: Sequence[Array]) -> range:
        count = max(len(array) for array in feed if array.ndim)
        share = -(-count // self._everyone.size)
        return range(count)[self._rank.number * share :][:share]

    def _own_rows(self, feeds: Sequence[Sequence[Array]]) -> int:
        return sum(len(self._rows(feed)) for feed in feeds)

    def _run(self, feed: Sequence[Array], shares: Array) -> float:
        """The loss's sums, weighted by `shares`. In training, its gradients are added up."""
        if not (rows := self._rows(feed)):
            return 0.0
        own = [array[rows.start : rows.stop] if array.ndim else array for array in feed]
        return float(self._module(*own, shares.astype(np.float32)))

    def _sum(self, arrays: Sequence[Array]) -> None:
        """Add up each array over the ranks, in place. Small ones travel together."""
        bucket: list[Array] = []
        filled = 0
        for at, array in enumerate(arrays if self._everyone.size > 1 else ()):
            bucket.append(array)
            filled += array.size
            if filled < _BUCKET_ELEMENTS and at < len(arrays) - 1:
                continue
            total = np.concatenate(bucket, axis=None)
            self._everyone.sum(total, total)
            ends = np.cumsum([member.size for member in bucket])
            for member, part in zip(bucket, np.split(total, ends[:-1]), strict=True):
                member[...] = part.reshape(member.shape)
            bucket, filled = [], 0

    def _settle_statistics(self, before: Mapping[str, Array], rows: int, keep: bool) -> None:
        """Each rank has moved the running statistics by its own rows. All take the mean."""
        if not before:
            return
        share = np.float32(rows / sum(self._rank.share(rows)))
        means = [self.fetch(name) * share for name in before]
        self._sum(means)
        for (name, old), mean in zip(before.items(), means, strict=True):
            self._state.parameters[name] = mean if keep else old
