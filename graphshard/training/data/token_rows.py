"""Rows of tokens that wait on disk, and are padded into batches in any order."""

import array
import os
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import xxhash

from graphshard.errors import InputError
from graphshard.passes.training.add_loss import IGNORED_LABEL
from graphshard.runtime.values import Array
from graphshard.training.data.batches import LABELS

IDS, MASK, TYPES, POSITIONS = "input_ids", "attention_mask", "token_type_ids", "position_ids"
DECODER_MASK = "decoder_attention_mask"


class TokenRow(msgspec.Struct, array_like=True):
    """One sequence, or several that a contrastive loss compares."""

    ids: list[list[int]]
    types: list[list[int]]
    label: float | list[float] | None = None
    targets: list[int] | None = None  # labels that are tokens

    @property
    def length(self) -> int:
        return max(map(len, self.ids))


@dataclass(frozen=True)
class Collator:
    """Pads rows on the right."""

    inputs: dict[str, str]  # the model's name for each of IDS, MASK and so on that it has
    padding: int
    grouped: bool  # inputs are [rows, sequences, tokens], not [rows, tokens]
    width: int | None  # if the model has fixed it

    def __call__(self, rows: Sequence[TokenRow]) -> dict[str, Array]:
        ids = [each for row in rows for each in row.ids]
        mask = self._padded([[1] * len(each) for each in ids], 0)
        found = {
            IDS: self._padded(ids, self.padding),
            MASK: mask,
            TYPES: self._padded([each for row in rows for each in row.types], 0),
            POSITIONS: np.indices(mask.shape)[1],
        }
        if self.grouped:
            found = {role: a.reshape(len(rows), -1, mask.shape[1]) for role, a in found.items()}
        labels = {}
        if rows[0].targets is not None:
            labels[LABELS] = self._padded([row.targets or [] for row in rows], IGNORED_LABEL)
            found[DECODER_MASK] = (labels[LABELS] != IGNORED_LABEL).astype(np.int64)
        elif rows[0].label is not None:
            if len({np.asarray(row.label).shape for row in rows}) > 1:
                raise InputError("its number of labels differs from that of another row")
            labels[LABELS] = np.array([row.label for row in rows])
        return {name: found[role] for role, name in self.inputs.items()} | labels

    def _padded(self, lists: Sequence[Sequence[int]], filler: int) -> Array:
        padded = np.full((len(lists), self.width or max(map(len, lists))), filler, np.int64)
        for row, each in zip(padded, lists, strict=True):
            row[: len(each)] = each
        return padded


class TokenRows:
    """They lie in a temporary file without a name. Memory holds only where each ends."""

    def __init__(self, collate: Collator) -> None:
        self._collate, self._ends = collate, array.array("q", [0])
        self._checksum, self._decoder = xxhash.xxh3_64(), msgspec.msgpack.Decoder(TokenRow)
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        #: The number of the row with the most tokens.
        self.longest, self._most = 0, 0

    def __len__(self) -> int:
        return len(self._ends) - 1

    @property
    def checksum(self) -> str:
        return self._checksum.hexdigest()

    def extend(self, rows: Iterable[TokenRow]) -> None:
        content = bytearray()
        for row in rows:
            if row.length > self._most:
                self.longest, self._most = len(self), row.length
            content += (packed := msgspec.msgpack.encode(row))
            self._ends.append(self._ends[-1] + len(packed))
        self._checksum.update(content)
        try:
            while content:
                del content[: self._file.write(content)]
        except OSError as error:
            raise InputError(
                f"cannot keep the tokens in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with more room"
            ) from None

    def take(self, numbers: Iterable[int]) -> dict[str, Array]:
        spans = (self._ends[number : number + 2] for number in numbers)
        packed = (os.pread(self._file.fileno(), end - start, start) for start, end in spans)
        return self._collate(list(map(self._decoder.decode, packed)))
