"""`EncoderBatcher`: texts from any number of requests share an encoder's runs."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphshard.errors import GraphshardError, InputError, RunError
from graphshard.format.element_types import DTYPES
from graphshard.format.sharded import ShardedModel
from graphshard.generation.decoder import IDS, MASK, mixes_rows
from graphshard.runtime.session import ShardedSession
from graphshard.runtime.values import parse_type
from graphshard.serving.pooling import Vectors

_TYPES, _POSITIONS = "token_type_ids", "position_ids"
_RUN_TOKENS = 4096  # with padding; a longer text runs alone
_CANDIDATES = 8  # batches' worth of waiting texts, among which a run looks for like lengths


class Embedded(NamedTuple):
    id: int
    vector: NDArray[np.float32] | None = None
    error: GraphshardError | None = None
    finish_reason: str = "stop"


class EncoderBatcher:
    """One thread calls `step`; others may `add` and `cancel` meanwhile."""

    def __init__(
        self,
        session: ShardedSession,
        output: str,
        embed: Callable[[Vectors], NDArray[np.float32]],
        max_batch: int,
    ) -> None:
        self._session, self._output, self._embed = session, output, embed
        inputs = {each.name: each for each in session.get_inputs()}
        if IDS not in inputs or inputs.keys() - {IDS, MASK, _TYPES, _POSITIONS}:
            raise InputError(
                f"cannot serve embeddings: the model takes {', '.join(inputs)}, but an encoder "
                f"takes {IDS}, and perhaps {MASK}, {_TYPES} and {_POSITIONS}"
            )
        self._dtypes = {
            name: DTYPES[parse_type(each.type).tensor_type.elem_type]
            for name, each in inputs.items()
        }
        self._rows, self.width = (n if isinstance(n, int) else None for n in inputs[IDS].shape)
        if self.width and MASK not in inputs:
            raise InputError(f"cannot serve embeddings: a model of fixed length needs an {MASK}")
        alone = mixes_rows(ShardedModel.load(session.path).proto.graph)
        self.max_batch = 1 if alone else min(max_batch, self._rows or max_batch)
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._waiting: dict[int, Sequence[int]] = {}

    def add(self, tokens: Sequence[int]) -> int:
        with self._lock:
            self._waiting[number := next(self._ids)] = tokens
        return number

    def cancel(self, id: int) -> None:
        with self._lock:
            self._waiting.pop(id, None)

    def step(self) -> list[Embedded]:
        with self._lock:
            first = itertools.islice(self._waiting.items(), _CANDIDATES * self.max_batch)
            lengths = {number: len(tokens) for number, tokens in first}
            chosen = choose_batch(lengths, self.max_batch, pads=MASK in self._dtypes)
            texts = {number: self._waiting.pop(number) for number in chosen}
        return self._run(texts) if texts else []

    def _run(self, texts: dict[int, Sequence[int]]) -> list[Embedded]:
        rows = list(texts.values())
        rows += rows[:1] * ((self._rows or 0) - len(rows))
        ids = np.zeros((len(rows), self.width or max(map(len, rows))), np.int64)
        mask, places = np.zeros_like(ids), np.indices(ids.shape)[1]
        for at, tokens in enumerate(rows):
            ids[at, : len(tokens)], mask[at, : len(tokens)] = tokens, 1
        known = {IDS: ids, MASK: mask, _TYPES: np.zeros_like(ids), _POSITIONS: places}
        feed = {name: known[name].astype(dtype) for name, dtype in self._dtypes.items()}
        try:
            (outputs,) = self._session.run([self._output], feed)
        except InputError as error:
            if len(texts) == 1:
                return [Embedded(number, error=error) for number in texts]
            return [each for number in texts for each in self._run({number: texts[number]})]
        results = []
        for (number, tokens), output in zip(texts.items(), outputs, strict=False):
            vector = self._embed(output[: len(tokens)] if output.ndim == 2 else output)
            failure = None if np.isfinite(vector).all() else RunError("the embedding is not finite")
            results.append(Embedded(number, vector, failure))
        return results


def choose_batch(lengths: dict[int, int], most: int, *, pads: bool) -> list[int]:
    """The oldest text, with those nearest in length, while at most half of the run is padding.

    >>> choose_batch({0: 10, 1: 500, 2: 12, 3: 7, 4: 10}, 3, pads=True)
    [0, 4, 2]
    >>> choose_batch({0: 10, 1: 500, 2: 12, 3: 7, 4: 10}, 8, pads=False)
    [0, 4]
    """
    oldest = next(iter(lengths.values()), 0)
    chosen: list[int] = []
    real = width = 0
    for number in sorted(lengths, key=lambda number: abs(lengths[number] - oldest))[:most]:
        real, width = real + lengths[number], max(width, lengths[number])
        if chosen and width * (len(chosen) + 1) > min(_RUN_TOKENS, 2 * real if pads else real):
            break
        chosen.append(number)
    return chosen
