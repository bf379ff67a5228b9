"""Telling training data apart, so that a run is not resumed on other data."""

from collections.abc import Mapping

import numpy as np
import xxhash

from graphshard.training.data.batches import Batches
from graphshard.training.data.stream import Content
from graphshard.training.data.token_rows import TokenRows
from graphshard.training.worker.windows import pieces_of


def data_checksum(content: Content, batches: Batches) -> str | None:
    """Of the arrays that training reads. None for a loader, which may shuffle or augment them."""
    if isinstance(content, TokenRows):
        return content.checksum
    if not isinstance(content, Mapping | list | tuple):
        return None
    checksum = xxhash.xxh3_64()
    for batch in [content] if isinstance(content, Mapping) else content:
        for name, array in sorted(batches.arrays(batch).items()):
            checksum.update(f"{name} {array.shape}".encode())
            # The same numbers count as the same, whatever type they were saved in.
            flat, dtype = array.reshape(-1), np.int64 if array.dtype.kind in "iub" else np.float32
            for piece in pieces_of(flat.size):
                checksum.update(flat[piece].astype(dtype).data)
    return checksum.hexdigest()
