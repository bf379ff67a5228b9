"""The data of the contrastive loss: an anchor, its positive and any hard negatives in each row."""

from collections.abc import Mapping

import numpy as np

from graphshard.errors import InputError
from graphshard.passes.training.add_loss import IGNORED_LABEL
from graphshard.runtime.values import Array
from graphshard.sharding.size import Shape


def flatten_pairs(
    arrays: Mapping[str, Array], shapes: Mapping[str, Shape | None]
) -> tuple[dict[str, Array], Array]:
    """The batch that the encoder takes, and the labels: of each anchor, the row of its positive.

    `shapes` are those of the model's inputs.
    """
    batched = {name: array for name, array in arrays.items() if array.ndim}
    leading = next(iter(batched.values())).shape[:2]
    for name, array in batched.items():
        rank = len(shapes.get(name) or ()) + 1 if shapes.get(name) else max(array.ndim, 2)
        if array.ndim != rank or array.shape[:2] != leading or array.shape[1] < 2:
            raise InputError(
                f"{name!r} has shape {list(array.shape)} in a batch, but --loss contrastive takes "
                f"{rank} dimensions, [rows, k, ...] with one k for all inputs: an anchor, its "
                "positive, and any hard negatives"
            )
    rows, k = leading
    labels = np.full(rows * k, IGNORED_LABEL, np.int64)
    labels[::k] = np.arange(rows) * k + 1
    flat = {name: array.reshape(rows * k, *array.shape[2:]) for name, array in batched.items()}
    return {**arrays, **flat}, labels
